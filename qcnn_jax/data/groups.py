"""Holding out whole groups, such as subjects or recordings."""

import itertools

import numpy as np

from qcnn_jax.data.dataset import Dataset, Split, hash_content
from qcnn_jax.errors import format_truncated_list
from qcnn_jax.runtime.console import log_info


def compute_group_digests(split: Split) -> np.ndarray:
    """Returns a digest of each example's group, which a run records with its examples'."""
    names, indices = np.unique([] if split.groups is None else split.groups, return_inverse=True)
    return np.array([hash_content(ascii(x).encode(), b"group") for x in names.tolist()], "<u8")[
        indices
    ]


def log_pretrained_groups(name: str, split: Split, pretrained_digests: np.ndarray) -> None:
    """Reports the groups of a held-out split whose names the initial weights were trained on."""
    is_seen = np.isin(compute_group_digests(split), pretrained_digests)
    if split.groups is not None and is_seen.any():
        log_info(
            f"train.init_from was trained on groups with the names of these {name} groups. If they "
            f"are the same, the {name} metrics may be optimistic: "
            f"{format_truncated_list(np.unique(split.groups[is_seen]).tolist())}."
        )


def log_shared_groups(source: Dataset) -> None:
    """Reports the groups that occur in two of the supplied splits."""
    groups = {name: x.groups for name, x in source.splits.items() if x.groups is not None}
    for first, second in itertools.combinations(groups, 2):
        if shared := np.intersect1d(groups[first], groups[second]).tolist():
            log_info(
                f"The {first} and {second} splits share {len(shared):,} group(s), so the {second} "
                f"metrics may be optimistic: {format_truncated_list(shared)}."
            )


def count_group_classes(
    group_indices: np.ndarray, labels: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the classes of each group, and its number of examples in each of them."""
    pairs, counts = np.unique(np.stack([group_indices, labels], 1), axis=0, return_counts=True)
    starts = np.flatnonzero(np.diff(pairs[:, 0])) + 1
    return np.split(pairs[:, 1], starts), np.split(counts, starts)


def select_holdout_groups(
    train: Split, fraction: float, seed: int, excluded_digests: np.ndarray, kept_count: int
) -> np.ndarray:
    """Returns a mask of the examples in randomly chosen groups, about `fraction` of all.

    It includes every class that it can. Each class keeps a training group, or `kept_count` of them
    if it has more. No group with an example in `excluded_digests` is chosen, and one whose own
    digest is there only if a class needs it or no other group is left.
    """
    assert train.groups is not None
    _, group_indices, sizes = np.unique(train.groups, return_inverse=True, return_counts=True)
    group_classes, _ = count_group_classes(group_indices, train.labels)
    group_counts = np.bincount(np.concatenate(group_classes))
    max_counts = group_counts - np.where(group_counts > kept_count, kept_count, 1)

    candidates = np.random.RandomState(seed).permutation(len(sizes))
    excluded = group_indices[np.isin(train.digests, excluded_digests)]
    candidates = candidates[~np.isin(candidates, excluded)]
    # Another dataset may reuse a name, so a match only makes a group the last choice.
    is_seen = np.isin(
        candidates, group_indices[np.isin(compute_group_digests(train), excluded_digests)]
    )
    unseen, seen = candidates[~is_seen], candidates[is_seen]
    is_selected, counts = np.zeros(len(sizes), bool), np.zeros_like(group_counts)
    missing_size = fraction * len(train)
    # The first pass covers the classes. The second adds any group that brings the size nearer.
    for covers_classes, group in itertools.chain(
        itertools.product([True], [*unseen, *seen]),
        itertools.product([False], unseen if unseen.size else seen),
    ):
        classes = group_classes[group]
        is_useful = not counts[classes].all() if covers_classes else sizes[group] < 2 * missing_size
        if is_useful and not is_selected[group] and (counts[classes] < max_counts[classes]).all():
            is_selected[group] = True
            counts[classes] += 1
            missing_size -= sizes[group]
    return is_selected[group_indices]
