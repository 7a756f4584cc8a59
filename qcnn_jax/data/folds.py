"""Cross-validation: dividing the training split into folds, of which one is the test split."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Dataset, Split
from qcnn_jax.data.groups import count_group_classes
from qcnn_jax.data.splits import drop_examples
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info

# The fold of an example that is in every fold's training split.
_NEVER_TESTED = -1


def select_fold(source: Dataset, config: ConfigDict, pretrained_digests: np.ndarray) -> Dataset:
    """Returns `source` with fold `data.fold` of its training split as the test split.

    Supplied validation and test splits are omitted, so they stay unseen for a final evaluation.
    """
    if config.fold >= max(config.folds, 1):
        raise UserError(
            f"data.fold={config.fold} must be below data.folds={config.folds}. It counts from 0."
        )
    if not config.folds:
        unused_keys = {**source.unused_keys, "data.fold": "data.folds is 0"}
        return dataclasses.replace(source, unused_keys=unused_keys)
    if omitted := [name for name in source.splits if name != "train"]:
        log_info(
            f"The folds divide the training split, and omit the supplied {' and '.join(omitted)} "
            "examples."
        )
    folds = assign_folds(source.train, config.folds, config.split_seed, pretrained_digests)
    test = source.train.select(folds == config.fold)
    train = source.train.select(folds != config.fold)
    return dataclasses.replace(
        source,
        train=drop_examples(train, "training", test.digests, "a tested group has the same ones"),
        validation=train.select(slice(0)),
        test=test,
        unused_keys={"data.test_fraction": "data.folds is set", **source.unused_keys},
    )


def assign_folds(
    split: Split, fold_count: int, seed: int, excluded_digests: np.ndarray
) -> np.ndarray:
    """Returns the fold of each example, with the classes spread as evenly as the groups allow.

    Without groups, the duplicates of an example form one. A group is in no fold if it is the only
    one of some class, or if it has an example in `excluded_digests`.
    """
    keys = split.digests if split.groups is None else split.groups
    _, group_indices, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    group_classes, class_sizes = count_group_classes(group_indices, split.labels)
    group_counts = np.bincount(np.concatenate(group_classes))
    is_excluded = (group_counts[split.labels] == 1) | np.isin(split.digests, excluded_digests)
    groups = np.random.RandomState(seed).permutation(len(sizes))
    groups = groups[~np.isin(groups, group_indices[is_excluded])]
    if len(groups) < fold_count:
        unit = "distinct example(s)" if split.groups is None else "group(s)"
        raise UserError(
            f"{fold_count} folds are too many for the {len(groups):,} {unit} of the training split "
            "that can be tested on. Lower --folds or data.folds."
        )

    # Largest first, each group joins the fold that has the smallest share of its classes.
    totals = np.bincount(split.labels).astype(float)
    counts, fold_sizes = np.zeros((fold_count, len(totals))), np.zeros(fold_count, np.int64)
    group_folds = np.full(len(sizes), _NEVER_TESTED)
    for group in groups[np.argsort(-sizes[groups], kind="stable")]:
        classes = group_classes[group]
        costs = (counts[:, classes] * class_sizes[group] / totals[classes] ** 2).sum(1)
        fold = group_folds[group] = np.lexsort((fold_sizes, costs))[0]
        counts[fold, classes] += class_sizes[group]
        fold_sizes[fold] += sizes[group]
    folds = group_folds[group_indices]
    if untested_count := len(split) - fold_sizes.sum():
        log_info(
            f"{untested_count:,} examples are never tested on: training needs them for a class, "
            "or they trained the weights of train.init_from."
        )
    if (counts == totals)[:, totals > 0].any():
        raise UserError(
            f"With {fold_count} folds, one has every group of a class, which leaves none to train "
            "on. Raise --folds or data.folds, or change data.split_seed."
        )
    return folds
