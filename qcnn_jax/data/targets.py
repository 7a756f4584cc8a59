"""Checking a source's targets against the task, and leaving out the missing ones."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Dataset, Split, iterate_chunks
from qcnn_jax.data.request import TargetKind
from qcnn_jax.data.spec import IGNORED_LABEL
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.console import log_info

_MAX_MASK_CLASSES = 1000
_UNIT_NORM_TOLERANCE = 0.02


def validate_targets(source: Dataset, config: ConfigDict, kind: TargetKind) -> Dataset:
    """Returns `source` with its classes named, and without the examples that have no target."""
    if kind is TargetKind.NONE:
        return source
    if source.train.targets is None and kind not in (TargetKind.CLASS, TargetKind.RAW):
        raise UserError(
            f"data.name={config.name} has one class for each example, but the task needs "
            f"{kind.value}. Choose another task, or other data."
        )
    for name, split in source.splits.items():
        _check_shape(split, name, kind, source)
        _check_values(split, name, kind)
    if kind is TargetKind.MASK:
        source = _find_mask_classes(source, config.ignore_label)
    elif kind is TargetKind.INDICATORS:
        source = _name_indicators(source)
    elif kind in (TargetKind.VALUES, TargetKind.ROTATION):
        source = dataclasses.replace(source, class_names=())
    return source if kind is TargetKind.RAW else _drop_missing_targets(source, kind)


def get_target_shape(split: Split) -> tuple[int, ...]:
    """Returns the shape of one example's target."""
    return () if split.targets is None else split.targets.shape[1:]


def has_dense_targets(split: Split, kind: TargetKind) -> bool:
    """Returns whether there is a target at each position. Values of shape (N, K) are vectors."""
    space, shape = split.inputs.shape[1:-1], get_target_shape(split)
    if kind is TargetKind.MASK:
        return shape == space != ()
    return len(shape) > 1 and space in (shape, shape[:-1])


def _check_shape(split: Split, name: str, kind: TargetKind, source: Dataset) -> None:
    shape = get_target_shape(split)
    space = "".join(f", {size}" for size in split.inputs.shape[1:-1])
    is_dense = has_dense_targets(split, kind)
    is_valid, expected = {
        TargetKind.INDICATORS: (len(shape) == 1, "(count, classes)"),
        TargetKind.VALUES: (
            len(shape) < 2 or is_dense,
            f"(count,), (count, K) or (count{space}, K)",
        ),
        TargetKind.ROTATION: (shape == (4,), "(count, 4)"),
        TargetKind.MASK: (is_dense, f"(count{space}), the inputs' shape without channels"),
    }.get(kind, (True, ""))
    if is_valid and shape != get_target_shape(source.train):
        is_valid, expected = False, "that of the training targets"
    if not is_valid:
        raise UserError(
            f"The {name} targets y have shape {(len(split), *shape)}, but for this task the shape "
            f"must be {expected}."
        )


def _check_values(split: Split, name: str, kind: TargetKind) -> None:
    if split.targets is None or kind in (TargetKind.VALUES, TargetKind.RAW):
        return
    first_row = 0
    for chunk in iterate_chunks(split.targets, split.rows):
        # Each comparison is false for a NaN.
        if kind is TargetKind.ROTATION:
            is_invalid = abs(np.linalg.norm(chunk.astype(float), axis=1) - 1) > _UNIT_NORM_TOLERANCE
            expected = "a unit quaternion (r, i, j, k)"
        elif kind is TargetKind.INDICATORS:
            is_invalid, expected = abs(abs(chunk - 0.5) - 0.5) > 0, "0 or 1"
        else:
            is_invalid = chunk % 1 > 0 if chunk.dtype.kind == "f" else np.False_
            expected = "an integer label"
        if is_invalid.any():
            row, *others = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            index = ", ".join(map(str, (first_row + row, *others)))
            raise UserError(
                f"The {name} target y[{index}] is {chunk[row, *others]}, but must be {expected}."
            )
        first_row += len(chunk)


def _name_indicators(source: Dataset) -> Dataset:
    (count,) = get_target_shape(source.train)
    names = source.class_names or tuple(map(str, range(count)))
    if len(names) != count:
        raise UserError(f"class_names has {len(names):,} names, but y has {count:,} columns.")
    return dataclasses.replace(source, class_names=names)


def _find_mask_classes(source: Dataset, ignore_label: int) -> Dataset:
    """Makes a class of each label value that occurs, or of each index of the class names."""
    found: set[int] = set()
    for split in source.splits.values():
        assert split.targets is not None
        for chunk in iterate_chunks(split.targets, split.rows):
            found.update(int(x) for x in np.unique(chunk).tolist() if not np.isnan(x))
    unused_keys = dict(source.unused_keys)
    if ignore_label not in found:
        unused_keys["data.ignore_label"] = f"no mask has the label {ignore_label}"
    found.discard(ignore_label)

    if source.class_names:
        classes = {value: x for value, x in enumerate(source.class_names) if value != ignore_label}
        stray = sorted(found - classes.keys())
    else:
        classes = {value: str(value) for value in sorted(found)}
        # 255 beside 0 alone is a binary mask. Beside 0, 1, ... it usually marks unlabeled pixels.
        is_void = {1, 255} <= found and 254 not in found
        stray = [value for value in classes if value < 0 or (value == 255 and is_void)]
    if stray:
        raise UserError(
            f"The masks have the label {stray[0]} beside the classes "
            f"{format_truncated_list([x for x in classes if x not in stray])}. If it marks "
            f"unlabeled positions, set data.ignore_label={stray[0]}. Otherwise renumber it."
        )
    if not 2 <= len(classes) <= _MAX_MASK_CLASSES:
        raise UserError(
            f"The masks have {len(classes):,} distinct label(s) besides data.ignore_label="
            f"{ignore_label}, but segmentation takes 2 to {_MAX_MASK_CLASSES:,} classes. For "
            "target images, set task=regression."
        )
    return dataclasses.replace(
        source,
        class_names=tuple(classes.values()),
        mask_values=tuple(classes),
        unused_keys=unused_keys,
    )


def _drop_missing_targets(source: Dataset, kind: TargetKind) -> Dataset:
    """Drops examples with no usable target. Tasks leave out the NaNs of the other examples."""
    splits, total = {}, 0
    for name, split in source.splits.items():
        if split.targets is None:
            is_usable = split.labels != IGNORED_LABEL
            missing_count = int((~is_usable).sum())
        else:
            usable_chunks, missing_count = [], 0
            for chunk in iterate_chunks(split.targets, split.rows):
                values = chunk.reshape(len(chunk), -1)
                is_missing = np.isnan(values)
                if kind is TargetKind.ROTATION:
                    is_missing = is_missing.any(1, keepdims=True)
                missing_count += int(is_missing.sum())
                if kind is TargetKind.MASK:
                    is_missing = ~np.isin(values, source.mask_values)
                usable_chunks.append(~is_missing.all(1))
            is_usable = np.concatenate(usable_chunks)
        if not is_usable.any():
            raise UserError(f"Every {name} target is NaN or ignored.")
        if missing_count:
            log_info(f"Left out {missing_count:,} NaN values of the {name} targets.")
        if not is_usable.all():
            log_info(f"Dropped {(~is_usable).sum():,} {name} examples that have no target.")
        splits[name], total = split.select(is_usable), total + missing_count
    return dataclasses.replace(source.replace_splits(splits), missing_target_count=total)
