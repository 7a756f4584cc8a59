"""Pairing the images in a directory tree with their masks or target images."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qcnn_jax.data.encoded_dataset import Example
from qcnn_jax.data.file_discovery import Scanner
from qcnn_jax.data.request import TargetKind
from qcnn_jax.data.sources.split_names import (
    assign_holdout,
    find_split,
    names_only_split,
    split_words,
)
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.console import log_info

_INPUT_WORDS = {"image", "img", "input", "x", "rgb", "photo", "frame", "source", "noisy"}
_LABEL_WORDS = {"label", "target", "y", "gt", "groundtruth", "truth", "annotation", "annot", "ann"}
_TARGET_WORDS = {
    TargetKind.MASK: {*_LABEL_WORDS, "mask", "seg", "segmentation", "trimap"},
    TargetKind.VALUES: {*_LABEL_WORDS, "output", "clean", "sharp", "depth"},
}
_LAYOUTS = {
    TargetKind.MASK: "DIR/images/NAME.jpg with DIR/masks/NAME.png",
    TargetKind.VALUES: "DIR/inputs/NAME.png with DIR/targets/NAME.png",
}
# Matches CamVid's "trainannot".
_JOINED_SPLIT = re.compile(r"^(train|val|test)(?=ann|mask|gt|seg|input|target)", re.IGNORECASE)


class _File(NamedTuple):
    """An image, with its split or "", and its subdirectories below the input or target root."""

    path: str
    split: str
    parents: tuple[str, ...] = ()


def find_image_pairs(root: str, scanner: Scanner, kind: TargetKind) -> dict[str, list[Example]]:
    """Returns the examples of each split. `kind` is `TargetKind.MASK` or `TargetKind.VALUES`."""
    finder = _PairFinder(scanner, kind)
    groups = list(finder.find_groups(root, ""))
    if not any(targets for _, targets in groups):
        raise UserError(
            f"Found no {finder.noun} in {root}. Arrange the files as {_LAYOUTS[kind]}, or list "
            "each image with its label in a manifest and set data.name=csv."
        )
    examples = collections.defaultdict(list)
    for inputs, targets in groups:
        for file, target in _pair_files(inputs, targets, finder.noun):
            examples[file.split].append(Example(file.path, file.path, target=target.path))
    splits = _assign_splits(examples, root)
    first = splits["train"][0]
    log_info(f"Paired images with {finder.noun}s, such as {first.name} with {first.target!s}")
    return splits


def _assign_splits(examples: dict[str, list[Example]], root: str) -> dict[str, list[Example]]:
    if "" in examples and len(examples) > 1:
        in_split = next(files[0] for split, files in examples.items() if split)
        raise UserError(
            f"{in_split.name} is in a split directory, but {examples[''][0].name} is not. Put "
            "every image under a train, val or test directory, or none."
        )
    splits = {split or "train": files for split, files in examples.items()}
    if "train" not in splits:
        raise UserError(f"{root} has no train directory, only {format_truncated_list([*splits])}.")
    try:
        return assign_holdout(splits, f"the held-out directory of {root}")
    except ValueError as error:
        raise UserError(f"{error}. Move one of them out of data.dir.") from error


def _parse_name(name: str) -> list[str]:
    return [word for word in split_words(_JOINED_SPLIT.sub(r"\1 ", name)) if not word.isdigit()]


def _contains_word(words: Sequence[str], vocabulary: set[str]) -> bool:
    return any(word.removesuffix("s") in vocabulary for word in words)


class _PairFinder:
    """Tells inputs from targets, and finds their splits, by directory and file names."""

    def __init__(self, scanner: Scanner, kind: TargetKind) -> None:
        self.noun = "mask" if kind is TargetKind.MASK else "target"
        self._scanner, self._target_words = scanner, _TARGET_WORDS[kind]

    def find_groups(self, directory: str, split: str) -> Iterator[tuple[list[_File], list[_File]]]:
        """Yields each list of inputs under `directory` with the list that has their targets."""
        children = self._list_children(directory, split)
        names = {path: _parse_name(Path(path).name) for path in children}
        targets = [path for path in children if _contains_word(names[path], self._target_words)]
        others = [path for path in children if path not in targets]
        images = self._scanner.list_directory(directory).images
        if targets and others:
            inputs = [path for path in others if _contains_word(names[path], _INPUT_WORDS)]
            yield (
                [file for path in inputs or others for file in self._walk(path, children[path])],
                [file for path in targets for file in self._walk(path, children[path])],
            )
            unpaired = [path for path in others if inputs and path not in inputs]
            # A split is never skipped silently: it has its own pairs, or it is an error.
            remaining = [path for path in unpaired if children[path] != split]
            self._scanner.skipped.update(images, set(unpaired) - set(remaining))
        else:
            files = [_File(path, split) for path in images]
            target_files = [file for file in files if self._is_target_name(Path(file.path).stem)]
            if target_files or not children:
                yield sorted(set(files) - set(target_files)), target_files
            else:
                self._scanner.skipped.update(images)
            remaining = list(children)
        for path in remaining:
            yield from self.find_groups(path, children[path])

    def _is_target_name(self, stem: str) -> bool:
        words = _parse_name(stem)
        return _contains_word(words[:1] + words[-1:], self._target_words)

    def _walk(self, directory: str, split: str, parents: tuple[str, ...] = ()) -> Iterator[_File]:
        for path in self._scanner.list_directory(directory).images:
            yield _File(path, split, parents)
        for path, child_split in self._list_children(directory, split).items():
            name = () if child_split != split else (unicodedata.normalize("NFC", Path(path).name),)
            yield from self._walk(path, child_split, parents + name)

    def _list_children(self, directory: str, split: str) -> dict[str, str]:
        """Returns the split of each subdirectory with images, by default `split`."""
        names = {
            path: _parse_name(Path(path).name)
            for path in self._scanner.list_image_subdirectories(directory)
        }
        splits = {path: find_split(words) for path, words in names.items()}
        has_several = len(set(splits.values()) - {None}) > 1
        vocabulary = _INPUT_WORDS | self._target_words
        children = {}
        for path, words in names.items():
            # "test_masks" is a split. "test_tube" is one only beside another, such as "train_tube".
            other_words = [word for word in words if not _contains_word([word], vocabulary)]
            own_split = splits[path] if has_several or names_only_split(other_words) else None
            if split and own_split not in (None, split):
                raise UserError(
                    f"{path} is a {own_split} directory inside the {split} split. Move it."
                )
            children[path] = own_split or split
        return children


def _pair_files(inputs: list[_File], targets: list[_File], noun: str) -> list[tuple[_File, _File]]:
    """Pairs files by split and relative path, with or without the affixes of each side's names."""
    # One directory of targets may serve the inputs of all splits.
    by_split = any(file.split for file in targets)
    input_index, target_index = max(
        (
            [_index_files(files, by_split, strips_affixes) for files in (inputs, targets)]
            for strips_affixes in (False, True)
        ),
        key=lambda indices: len(indices[0].keys() & indices[1].keys()),
    )
    for index in (input_index, target_index):
        if duplicates := next((files for files in index.values() if len(files) > 1), None):
            raise UserError(
                f"{duplicates[0].path} and {duplicates[1].path} have the same name, so pairs of "
                f"image and {noun} are ambiguous. Rename one, or move it out of data.dir."
            )
    for index, partners, subject, partner in (
        (input_index, target_index, "image", noun),
        (target_index, input_index, noun, "image"),
    ):
        if unpaired := [files[0].path for key, files in index.items() if key not in partners]:
            raise UserError(
                f"{len(unpaired):,} {subject}(s) have no {partner} with the same relative path and "
                f"name: {format_truncated_list(unpaired)}. Add the missing files, or move these "
                "out of data.dir."
            )
    return [(files[0], target_index[key][0]) for key, files in input_index.items()]


def _index_files(
    files: list[_File], by_split: bool, strips_affixes: bool
) -> dict[tuple[str, ...], list[_File]]:
    splits = collections.defaultdict(list)
    for file in files:
        splits[file.split if by_split else ""].append(file)
    index = collections.defaultdict(list)
    for split, split_files in splits.items():
        stems = [unicodedata.normalize("NFC", Path(file.path).stem) for file in split_files]
        keys = _strip_affixes(stems) if strips_affixes else stems
        for file, key in zip(split_files, keys, strict=True):
            index[split, *file.parents, key].append(file)
    return index


def _strip_affixes(stems: list[str]) -> list[str]:
    """Removes the words that end or begin every one of `stems`, such as "_mask" or "img"."""
    common_end = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    if suffix := re.search(r"([\W_]+\d*[^\W\d_][^\W_]*)+$", common_end):
        stems = [stem.removesuffix(suffix[0]) for stem in stems]
    # The prefix ends at a separator, or before a number.
    prefixes = [re.match(r"(\D*(?=\d)|\D*[\W_])?", stem) for stem in stems]
    prefix = os.path.commonprefix([match[0] for match in prefixes if match])  # noqa: RUF071
    return [stem.removeprefix(prefix) for stem in stems]
