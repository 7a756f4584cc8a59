"""Making a source's splits disjoint, holding out the missing ones, and limiting their sizes."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import NO_DIGESTS, Dataset, Split
from qcnn_jax.data.groups import log_pretrained_groups, log_shared_groups, select_holdout_groups
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.console import log_info

# A class with this many distinct examples has one for each of train, validation and test.
_SPLIT_COUNT = 3


def apply_splits(
    source: Dataset, config: ConfigDict, pretrained_digests: np.ndarray = NO_DIGESTS
) -> Dataset:
    """Returns disjoint splits, stratified by class, as the config's data section specifies.

    Validation and test contain no example whose digest is in `pretrained_digests`.
    """
    log_shared_groups(source)
    train, validation, test = _remove_overlaps(source, pretrained_digests)
    seed = config.split_seed
    unused_keys = dict(source.unused_keys)
    for name, split in (("validation", validation), ("test", test)):
        if split:
            unused_keys.setdefault(f"data.{name}_fraction", f"the data supplies a {name} split")
    needs_test, needs_validation = not test, not validation and config.validation_fraction > 0

    # Only a task with one class for each example is stratified.
    class_names = source.class_names if train.targets is None else ()
    class_count = max(len(class_names), 1)
    class_sizes = sum(
        np.bincount(select_distinct(split).labels, minlength=class_count)
        for split in (train, validation, test)
    )
    is_required = np.asarray(class_sizes) >= _SPLIT_COUNT
    if needs_validation and not class_names and not is_required.all():
        raise UserError("Too few examples: training, validation and test each need a distinct one.")
    # Test is held out first, so that it does not depend on data.validation_fraction.
    if needs_test:
        train, test = _split_holdout(
            train,
            config.test_fraction,
            seed,
            pretrained_digests,
            is_required,
            reserve_for_validation=not validation,
        )
    if needs_validation:
        train, validation = _split_holdout(
            train, config.validation_fraction, seed, pretrained_digests, is_required
        )
    if not validation and (needs_validation or source.validation):
        log_info("No unseen example is left to validate on, so the last checkpoint is the best.")
    _check_splits(source.train, class_names, train, test)

    is_sampled = needs_test or needs_validation or config.folds > 0
    splits = {"train": train, "validation": validation, "test": test}
    for name, split in splits.items():
        limit = config.train_limit if name == "train" else config.test_limit
        if 0 < limit < len(split):
            splits[name], is_sampled = _limit_split(split, limit, seed), True
    if not is_sampled:
        unused_keys["data.split_seed"] = "no split is sampled at random"
    for name, is_held_out in (("validation", needs_validation), ("test", needs_test)):
        log_pretrained_groups(name, splits[name], pretrained_digests)
        if is_held_out and (groups := splits[name].groups) is not None and groups.size:
            names = format_truncated_list(np.unique(groups).tolist(), 50)
            log_info(f"Held out these groups as the {name} split: {names}.")
    for name in ("train", "test"):
        if absent := _find_absent_classes(class_names, splits[name]):
            log_info(
                f"The {name} split has no example of {len(absent):,} of the {class_count:,} "
                f"classes: {format_truncated_list(absent, 20)}."
            )
    return dataclasses.replace(source.replace_splits(splits), unused_keys=unused_keys)


def _remove_overlaps(source: Dataset, pretrained_digests: np.ndarray) -> tuple[Split, Split, Split]:
    """Returns the supplied train, validation and test splits, made disjoint."""
    pretrained = "the weights of train.init_from were trained on them"
    in_test = "they are also test examples"
    # Published figures depend on the test split, so it changes only where training cannot.
    test = drop_examples(source.test, "test", pretrained_digests, pretrained)
    train = drop_examples(source.train, "training", test.digests, in_test)
    validation = drop_examples(source.validation, "validation", pretrained_digests, pretrained)
    validation = drop_examples(validation, "validation", test.digests, in_test)
    validation = drop_examples(
        validation, "validation", train.digests, "they are also training examples"
    )
    return train, validation, test


def drop_examples(split: Split, name: str, digests: np.ndarray, reason: str) -> Split:
    """Returns `split` without the examples in `digests`, and logs their count with `reason`."""
    mask = np.isin(split.digests, digests)
    if mask.any():
        log_info(f"Dropped {mask.sum():,} of the {len(split):,} {name} examples: {reason}.")
    return split.select(~mask)


def select_distinct(split: Split) -> Split:
    """Returns the first example with each digest, in the original order."""
    return split.select(np.sort(np.unique(split.digests, return_index=True)[1]))


def _rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Returns, for each label, the number of equal labels before it."""
    counts = np.bincount(labels)
    class_starts = np.repeat(np.cumsum(counts) - counts, counts)
    ranks = np.empty(len(labels), np.int64)
    ranks[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - class_starts
    return ranks


def shuffle_stratified(split: Split, seed: int) -> Split:
    """Shuffles `split` so that every prefix has the class proportions of the whole."""
    # Unlike NumPy's newer generators, RandomState has the same stream in every release.
    shuffled = split.select(np.random.RandomState(seed).permutation(len(split)))
    class_sizes = np.bincount(shuffled.labels)[shuffled.labels]
    quantiles = (_rank_within_class(shuffled.labels) + 0.5) / class_sizes
    return shuffled.select(np.argsort(quantiles, kind="stable"))


def partition_split(split: Split, holdout_digests: np.ndarray, seed: int) -> tuple[Split, Split]:
    """Shuffles `split`, and returns its examples outside and inside `holdout_digests`."""
    shuffled = shuffle_stratified(split, seed)
    holdout_mask = np.isin(shuffled.digests, holdout_digests)
    return shuffled.select(~holdout_mask), shuffled.select(holdout_mask)


def _split_holdout(
    train: Split,
    fraction: float,
    seed: int,
    excluded_digests: np.ndarray,
    is_required: np.ndarray,
    *,
    reserve_for_validation: bool = False,
) -> tuple[Split, Split]:
    """Returns the remaining training examples, and a holdout of `fraction` of the distinct ones.

    Every class keeps a training example. No example in `excluded_digests` is held out. Each class
    for which `is_required` is true gets a holdout example if it has one to spare, and with
    `reserve_for_validation` it keeps another for a later holdout. No group is divided.
    """
    if train.groups is not None:
        kept_count = 2 if reserve_for_validation else 1
        mask = select_holdout_groups(train, fraction, seed, excluded_digests, kept_count)
        holdout = train.select(mask)
        reason = "a held-out group has the same ones"
        return drop_examples(train.select(~mask), "training", holdout.digests, reason), holdout
    distinct = shuffle_stratified(select_distinct(train), seed)
    candidates = distinct.select(~np.isin(distinct.digests, excluded_digests))
    max_counts = np.minimum(
        np.bincount(distinct.labels, minlength=len(is_required)) - 1,
        np.bincount(candidates.labels, minlength=len(is_required)),
    )
    if reserve_for_validation:
        max_counts[max_counts > 1] -= 1
    candidates = candidates.select(
        _rank_within_class(candidates.labels) < max_counts[candidates.labels]
    )
    is_selected = is_required[candidates.labels] & (_rank_within_class(candidates.labels) == 0)
    is_selected[: max(1, round(fraction * len(distinct)))] = True
    return partition_split(train, candidates.digests[is_selected], seed)


def _limit_split(split: Split, limit: int, seed: int) -> Split:
    """Returns a stratified sample of `limit` examples, with every class if `limit` allows."""
    shuffled = shuffle_stratified(split, seed)
    by_priority = np.argsort(_rank_within_class(shuffled.labels) > 0, kind="stable")
    return shuffled.select(np.sort(by_priority[:limit]))


def _find_absent_classes(class_names: tuple[str, ...], split: Split) -> list[str]:
    return [class_names[label] for label in np.setdiff1d(np.arange(len(class_names)), split.labels)]


def _check_splits(supplied: Split, class_names: tuple[str, ...], train: Split, test: Split) -> None:
    lost_labels = np.setdiff1d(supplied.labels, train.labels)
    if not train or lost_labels.size:
        names = [class_names[label] for label in lost_labels if class_names]
        subject = f"example of {format_truncated_list(names)}" if names else "example"
        raise UserError(
            f"No {subject} is left to train on: each is unusable or a duplicate of a held-out "
            "example. Add distinct training examples."
        )
    if not test and train.groups is not None:
        raise UserError(
            f"None of the {len(np.unique(train.groups)):,} group(s) can be held out for testing: "
            "each is the only one of some class, or trained the weights of train.init_from. Add "
            "groups, or supply a test split."
        )
    if not test:
        raise UserError(
            "No example is left to test on: each is needed for training, or the weights of "
            "train.init_from were trained on it. Add distinct examples."
        )
