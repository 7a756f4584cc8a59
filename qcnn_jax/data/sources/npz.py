"""The `npz` source: inputs, targets and groups as named arrays."""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data import labels
from qcnn_jax.data.dataset import Dataset, Split
from qcnn_jax.data.image_io import convert_to_images
from qcnn_jax.data.input_arrays import InputArrays, check_values, convert_input_arrays
from qcnn_jax.data.labels import Classes
from qcnn_jax.data.layouts import move_channels_last
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.sources.array_files import ArrayReaders, find_array_path, open_arrays
from qcnn_jax.data.sources.split_names import (
    HOLDOUT,
    assign_holdout,
    find_split,
    names_only_split,
    split_words,
)
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info

ROLE_WORDS = {
    **dict.fromkeys(("x", "image", "images"), "images"),
    **dict.fromkeys(("y", "label", "labels"), "labels"),
}
_GROUP_WORDS = {"group", "groups"}

# The keys of each split's "images", "labels" and "groups".
type SplitKeys = dict[str, dict[str, str]]
type _ClassFinder = Callable[[np.ndarray, np.ndarray | None], Classes]


def _find_keys(keys: Collection[str]) -> SplitKeys:
    split_keys: SplitKeys = {}
    other_keys = {}
    for key in keys:
        words = split_words(key)
        roles = [ROLE_WORDS[word] for word in words if word in ROLE_WORDS]
        qualifiers = [word for word in words if word not in ROLE_WORDS]
        split = find_split(qualifiers)
        if len(roles) == 1 and (not qualifiers or (split and names_only_split(qualifiers))):
            previous = split_keys.setdefault(split or "train", {}).setdefault(roles[0], key)
            if previous != key:
                raise ValueError(f"{previous} and {key} both hold the same split's {roles[0]}")
        else:
            other_keys[key] = roles, qualifiers

    for key, (roles, qualifiers) in other_keys.items():
        split = find_split(qualifiers)
        is_images = roles == ["images"]
        has_labels = (["labels"], qualifiers) in other_keys.values()
        is_unread_split = split is not None and split not in split_keys
        if "train" in split_keys and (is_unread_split or (is_images and has_labels)):
            raise ValueError(
                f"{key} looks like part of a split, but would not be used. Name the splits "
                "x_train, y_train, x_val, y_val, x_test and y_test, or remove it"
            )
    return assign_holdout(split_keys, " and ".join(split_keys.get(HOLDOUT, {}).values()))


def read_npz(
    config: ConfigDict,
    request: DataRequest,
    *,
    find_keys: Callable[[Collection[str]], SplitKeys] = _find_keys,
    find_classes: _ClassFinder = labels.find_classes,
) -> Dataset:
    """Reads the arrays of `request`, or else those in `data.dir`."""
    source = find_array_path(config.dir) if request.arrays is None else request.arrays
    if request.quantizes:
        request = dataclasses.replace(request, target_kind=TargetKind.CLASS)
    try:
        readers = open_arrays(source)
        split_keys = find_keys(readers.keys())
        _check_keys(split_keys, readers.keys(), request)
        if not request.quantizes:
            _add_group_keys(split_keys, readers.keys())
        used = {"class_names", *(key for keys in split_keys.values() for key in keys.values())}
        if unused := [key for key in readers if key not in used]:
            log_info(f"Skipped the arrays {', '.join(unused)}.")
        return _read_dataset(readers, split_keys, config, request, find_classes)
    except Exception as error:  # A corrupt file raises any of a dozen exception types.
        name = source if request.arrays is None else "the data"
        raise UserError(f"Cannot use {name}: {error}") from error


def _check_keys(split_keys: SplitKeys, all_keys: Collection[str], request: DataRequest) -> None:
    if "train" not in split_keys:
        raise ValueError(
            "it needs the arrays x and y, or pairs such as x_train and y_train, but has "
            f"{', '.join(all_keys)}"
        )
    for split, keys in split_keys.items():
        if "images" not in keys or (request.is_labeled and "labels" not in keys):
            (key,), missing = keys.values(), "labels" if "images" in keys else "inputs"
            remedy = "Add them"
            if split != "train":
                remedy += f", or remove {key}: a {split} split is then held out from train"
            raise ValueError(
                f"{key} has no matching {missing} among {', '.join(all_keys)}. {remedy}"
            )


def _add_group_keys(split_keys: SplitKeys, all_keys: Collection[str]) -> None:
    """Matches each array of groups with the inputs that have the same split word."""
    splits = {
        find_split(split_words(keys["images"])) or "train": keys for keys in split_keys.values()
    }
    for key in all_keys:
        qualifiers = [word for word in split_words(key) if word not in _GROUP_WORDS]
        if qualifiers == split_words(key) or not names_only_split(qualifiers):
            continue
        keys = splits.get(find_split(qualifiers) or "train")
        if keys is None or keys.setdefault("groups", key) != key:
            raise ValueError(f"{key} does not match exactly one array of inputs")
    if "groups" not in splits["train"] and any("groups" in keys for keys in splits.values()):
        raise ValueError("it has groups for a held-out split, but none for the training split")


def _read_dataset(
    readers: ArrayReaders,
    split_keys: SplitKeys,
    config: ConfigDict,
    request: DataRequest,
    find_classes: _ClassFinder,
) -> Dataset:
    split_keys = {"train": split_keys["train"], **split_keys}
    arrays = {key: readers[key]() for keys in split_keys.values() for key in keys.values()}
    for keys in split_keys.values():
        if len({arrays[key].shape[:1] for key in keys.values()}) > 1:
            shapes = " and ".join(f"{key} {arrays[key].shape}" for key in keys.values())
            raise ValueError(f"{shapes} differ in length")
    inputs = _convert_inputs(arrays, split_keys, config, request)
    splits = {
        split: Split.from_arrays(
            inputs.arrays[keys["images"]], groups=_convert_groups(arrays, keys)
        )
        for split, keys in split_keys.items()
    }

    class_names = readers["class_names"]().astype(str).ravel() if "class_names" in readers else None
    target_keys = {split: keys["labels"] for split, keys in split_keys.items() if "labels" in keys}
    kind = request.target_kind
    if kind is TargetKind.RAW and arrays[target_keys["train"]].dtype.kind in "SU":
        kind = TargetKind.CLASS
    if kind is TargetKind.CLASS:
        values = {split: labels.convert_labels(arrays[k], k) for split, k in target_keys.items()}
        classes = find_classes(values["train"].compressed(), class_names)
        class_names = classes.names
        for split, key in target_keys.items():
            indices = labels.index_labels(values[split], classes, key).astype(np.int32)
            splits[split] = dataclasses.replace(splits[split], labels=indices)
        labels.check_class_count(len(class_names), len(splits["train"]))
    elif kind is not TargetKind.NONE:
        if class_names is not None:
            labels.check_distinct_names(class_names)
        for split, key in target_keys.items():
            targets = _convert_targets(arrays[key], key, kind, inputs.layout, splits[split])
            splits[split] = dataclasses.replace(splits[split], targets=targets)
    names = () if class_names is None or kind is TargetKind.NONE else tuple(class_names.tolist())
    return Dataset(
        names,
        splits["train"],
        is_image=inputs.is_image,
        is_binary=inputs.is_binary,
        layout=inputs.layout,
    ).replace_splits(splits)


def _convert_inputs(
    arrays: dict[str, np.ndarray], split_keys: SplitKeys, config: ConfigDict, request: DataRequest
) -> InputArrays:
    inputs = {keys["images"]: arrays[keys["images"]] for keys in split_keys.values()}
    if request.quantizes:
        images = {key: convert_to_images(array, key) for key, array in inputs.items()}
        return InputArrays(dict(images), "channels_last", is_image=True)
    mask_shape = None
    if request.target_kind is TargetKind.MASK:
        mask_shape = _squeeze_mask(arrays[split_keys["train"]["labels"]]).shape[1:]
    return convert_input_arrays(inputs, config, request.spatial_ranks, mask_shape)


def _squeeze_mask(masks: np.ndarray) -> np.ndarray:
    return masks[..., 0] if masks.ndim > 2 and masks.shape[-1] == 1 else masks


def _convert_targets(
    targets: np.ndarray, key: str, kind: TargetKind, layout: str, split: Split
) -> np.ndarray:
    check_values(targets, key, allow_nan=True)
    if targets.dtype.kind == "c":
        raise ValueError(f"{key} is complex. Stack its real and imaginary parts on its last axis")
    has_channels = targets.ndim == len(split.inputs.shape) > 2
    if layout == "channels_first" and has_channels and kind is not TargetKind.RAW:
        targets = move_channels_last(targets, layout)
    return _squeeze_mask(targets) if kind is TargetKind.MASK else targets


def _convert_groups(arrays: dict[str, np.ndarray], keys: dict[str, str]) -> np.ndarray | None:
    """Returns the groups as strings, in which 1 and 1.0 are the same."""
    if "groups" not in keys:
        return None
    key = keys["groups"]
    groups = arrays[key].reshape(len(arrays[key]), -1)
    if groups.shape[1] != 1:
        raise ValueError(f"{key} must have one value for each example, not {arrays[key].shape}")
    if groups.dtype.kind == "f":
        check_values(groups[:, 0], key)
        return np.array([repr(value).removesuffix(".0") for value in groups[:, 0].tolist()])
    return groups[:, 0].astype(str)
