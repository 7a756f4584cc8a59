"""A directory of images: DIR/<class>/*, DIR/<split>/<class>/*, or either without classes."""

import collections
import unicodedata
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from qcnn_jax.data.encoded_dataset import EncodedDataset, Example
from qcnn_jax.data.file_discovery import Scanner
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.sources.image_files import create_file_dataset
from qcnn_jax.data.sources.image_pairs import find_image_pairs
from qcnn_jax.data.sources.split_names import (
    HOLDOUT,
    assign_holdout,
    find_split,
    names_only_split,
    split_words,
)
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.files import expand_path

_LAYOUT_REMEDY = (
    "If these are splits, arrange them as DIR/train, DIR/val and DIR/test, and set data.dir to "
    "DIR. If they are classes, or all for training, move them into DIR/train."
)
# Split words that are also plausible class names, as in "valid" and "invalid".
_PLAUSIBLE_CLASS_NAMES = {"train", "training", "valid", "dev"}

# The image paths of each class in each split.
type _Files = dict[str, dict[str, list[str]]]


def is_nested(directory: str, scanner: Scanner) -> bool:
    """Returns whether most of the images under `directory` are in its subdirectories."""
    images, subdirectories = scanner.list_directory(directory)
    return len(images) < sum(1 for path in subdirectories for _ in scanner.walk_images(path))


def _parse_name(directory: str) -> list[str]:
    return [word for word in split_words(Path(directory).name) if not word.isdigit()]


def _find_split_like(directories: list[str]) -> dict[str, str]:
    """Returns the split of each directory whose name contains a split word."""
    return {path: split for path in directories if (split := find_split(_parse_name(path)))}


def _has_split_name(directories: list[str]) -> bool:
    """Returns whether the names alone show that one of `directories` is a split."""
    splits = {
        Path(path).name.lower(): split
        for path, split in _find_split_like(directories).items()
        if names_only_split(_parse_name(path))
    }
    return len(set(splits.values())) > 1 or not _PLAUSIBLE_CLASS_NAMES.issuperset(splits)


def _find_split_directories(root: str, scanner: Scanner, *, labeled: bool) -> dict[str, str]:
    """Returns the directory of each split. Raises `UserError` if splits could get mixed."""
    subdirectories = scanner.list_image_subdirectories(root)
    splits = _find_split_like(subdirectories)
    held_out = set(splits.values()) - {"train"}
    # A directory "train" or "test_tube" that directly contains images can be a class.
    has_splits = (
        _has_split_name(subdirectories)
        or (len(set(splits.values())) > 1 and len(splits) == len(subdirectories))
        or any(is_nested(directory, scanner) for directory in splits)
        or (not labeled and held_out)
        or (not labeled and any(names_only_split(_parse_name(path)) for path in splits))
    )
    if not has_splits:
        _check_not_parallel(subdirectories, scanner)
        _check_no_nested_splits(root, scanner)
        return {"train": root}

    names = format_truncated_list([Path(path).name for path in splits])
    if others := [Path(path).name for path in subdirectories if path not in splits]:
        raise UserError(
            f"{root} has directories named like splits, {names}, but also images in "
            f"{format_truncated_list(others)}. {_LAYOUT_REMEDY}"
        )
    directories = {split: path for path, split in splits.items()}
    if len(directories) < len(splits) or "train" not in directories:
        raise UserError(
            f"{root} needs one train directory and at most one for each other split, but has "
            f"{names}. {_LAYOUT_REMEDY}"
        )
    if labeled:
        for directory in directories.values():
            _check_no_nested_splits(directory, scanner)
    listing = scanner.list_directory(root)
    scanner.skipped.update(listing.images, set(listing.subdirectories) - set(splits))
    try:
        return assign_holdout(directories, directories.get(HOLDOUT, ""))
    except ValueError as error:
        raise UserError(f"{error}. Move one of them out of data.dir.") from error


def _check_not_parallel(directories: list[str], scanner: Scanner) -> None:
    """Rejects siblings with mostly the same subdirectories, which are splits under other names."""
    children = {
        directory: {Path(path).name for path in scanner.list_image_subdirectories(directory)}
        for directory in directories
    }
    counts = collections.Counter(name for names in children.values() for name in names)
    parallel = []
    for directory, names in children.items():
        shared_count = sum(counts[name] > 1 for name in names)
        if shared_count >= 2 and shared_count > len(names) / 2:
            parallel.append(directory)
    if parallel:
        shared = sorted(name for name in children[parallel[0]] if counts[name] > 1)
        siblings = [Path(path).name for path in directories if children[path].intersection(shared)]
        raise UserError(
            f"In {Path(parallel[0]).parent}, {format_truncated_list(siblings)} have the same "
            f"subdirectories, {format_truncated_list(shared)}, so they look like splits. "
            f"{_LAYOUT_REMEDY}"
        )


def _check_no_nested_splits(parent: str, scanner: Scanner) -> None:
    """Rejects a split at any depth inside the subdirectories of `parent`."""
    for child in scanner.list_directory(parent).subdirectories:
        for directory in scanner.walk_directories(child):
            subdirectories = scanner.list_image_subdirectories(directory)
            splits = _find_split_like(subdirectories)
            if _has_split_name(subdirectories) or len(set(splits.values())) > 1:
                names = format_truncated_list([Path(path).name for path in splits])
                raise UserError(
                    f"{directory} contains split directories, {names}, which would be mixed with "
                    "the other images. Put the splits directly under data.dir, as "
                    "DIR/{train,val,test}/<class>/*, or rename them if they are not splits."
                )


def read_image_directory(
    config: ConfigDict,
    request: DataRequest,
    *,
    find_splits: Callable[..., dict[str, str]] = _find_split_directories,
) -> EncodedDataset:
    """Lists the images in `data.dir`, with the classes, masks or targets that `request` needs."""
    kind, root = request.target_kind, expand_path(config.dir)
    labeled = kind is TargetKind.CLASS
    if not config.dir or not root.is_dir():
        raise UserError(
            f"Set data.dir to a directory of {'class directories' if labeled else 'images'}: "
            f"{config.dir!r} is not a directory. For arrays, set data.name=npz, and for a "
            "manifest, data.name=csv."
        )
    scanner, origin = Scanner(), str(root.resolve())
    if kind in (TargetKind.MASK, TargetKind.VALUES):
        pairs = find_image_pairs(str(root), scanner, kind)
        scanner.log_skipped()
        return create_file_dataset(pairs, config, origin)
    if request.is_labeled and not labeled:
        raise UserError(
            f"The image directory {root} cannot supply the targets of this task. List the images "
            "and their labels in a manifest, with data.name=csv, or use arrays."
        )
    directories = find_splits(str(root), scanner, labeled=labeled)
    if labeled:
        files = {split: _list_classes(path, split, scanner) for split, path in directories.items()}
    else:
        files = {
            split: {"": list(scanner.walk_images(path))} for split, path in directories.items()
        }
    scanner.log_skipped()
    if not labeled and not files["train"][""]:
        raise UserError(f"{directories['train']} holds no images.")
    class_names = _get_class_names(files, directories["train"]) if labeled else ()
    examples = {
        split: [
            Example(path, path, label)
            for label, name in enumerate(class_names or [""])
            for path in classes.get(name, ())
        ]
        for split, classes in files.items()
    }
    return create_file_dataset(examples, config, origin, class_names)


def _list_classes(directory: str, split: str, scanner: Scanner) -> dict[str, list[str]]:
    """Returns the images of each class directory in the directory of `split`."""
    images, subdirectories = scanner.list_directory(directory)
    if images and not subdirectories:
        remedy = "Put them in a directory for each class"
        if split != "train":
            remedy += (
                f", or move {Path(directory).name} out of data.dir: a {split} split is then held "
                "out from the training images, and `qcnn predict` can classify these"
            )
        raise UserError(f"The images in {directory} have no class. {remedy}.")
    scanner.skipped.update(images)
    classes: dict[str, list[str]] = {}
    for subdirectory in subdirectories:
        # macOS stores file names in decomposed form.
        name = unicodedata.normalize("NFC", Path(subdirectory).name)
        classes.setdefault(name, []).extend(scanner.walk_images(subdirectory))
    return classes


def _get_class_names(files: _Files, train_directory: str) -> tuple[str, ...]:
    """Returns the sorted classes of all splits, each of which must have training images."""
    names = sorted({name for classes in files.values() for name in classes})
    if empty := [name for name in names if not files["train"].get(name)]:
        raise UserError(
            f"{train_directory} has no images of the class {format_truncated_list(empty)}. Add "
            "some, or remove or rename the class's directories. If they hold unlabeled images, "
            "move them out of data.dir."
        )
    if len(names) < 2:
        found = f"only {format_truncated_list(names)}" if names else "none"
        raise UserError(
            f"{train_directory} needs a directory for each of two or more classes, and has {found}."
        )
    return tuple(names)
