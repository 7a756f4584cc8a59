"""A CSV file that lists image files, with their labels and any groups and splits."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.encoded_dataset import EncodedDataset, Example
from qcnn_jax.data.file_discovery import has_image_suffix
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.sources.image_files import create_file_dataset
from qcnn_jax.data.sources.split_names import (
    assign_holdout,
    find_split,
    names_only_split,
    split_words,
)
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import expand_path, read_bytes

_DELIMITERS = ",;\t"
_COLUMNS = ("path", "label", "group", "split")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null")


class _Record(NamedTuple):
    """A row of the manifest. `location` names its line, and an absent column is None."""

    location: str
    path: str
    label: str = ""
    group: str | None = None
    split: str | None = None


def read_manifest(config: ConfigDict, request: DataRequest) -> EncodedDataset:
    """Lists the images of the manifest `data.dir`, with the targets that `request` needs."""
    manifest = expand_path(config.dir)
    if not config.dir or not manifest.is_file():
        raise UserError(f"Set data.dir to a CSV manifest: {config.dir!r} is not a file.")
    kind = request.target_kind
    if kind is TargetKind.ROTATION:
        raise UserError("A manifest cannot hold rotation targets. Use arrays, with data.name=npz.")
    required_columns = _COLUMNS[: 1 + request.is_labeled]
    splits = _group_by_split(list(_read_records(manifest, required_columns)), manifest)
    records = [record for split_records in splits.values() for record in split_records]

    class_names: tuple[str, ...] = ()
    target_paths: Sequence[str | None] = [None] * len(records)
    labels, targets = [0] * len(records), None
    if kind is TargetKind.CLASS:
        class_names = _find_classes(splits, manifest)
        indices = {name: index for index, name in enumerate(class_names)}
        labels = [indices[_normalize_name(record.label)] for record in records]
    elif kind is TargetKind.INDICATORS:
        class_names, targets = _parse_indicators(records, manifest)
    elif kind is TargetKind.MASK or (request.is_labeled and has_image_suffix(records[0].label)):
        target_paths = _resolve_paths(records, "label", manifest)
    elif request.is_labeled:
        targets = _parse_numbers(records)

    paths = _resolve_paths(records, "path", manifest)
    examples = map(Example, paths, paths, labels, target_paths)
    return create_file_dataset(
        {split: [next(examples) for _ in splits[split]] for split in splits},
        config,
        str(manifest.resolve()),
        class_names,
        targets,
        _get_groups(records),
    )


def _read_records(manifest: Path, required_columns: Sequence[str]) -> Iterator[_Record]:
    try:
        text = read_bytes(manifest).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{manifest} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from error
    # The delimiter is the one that yields a header, so the labels' own semicolons do not matter.
    for delimiter in _DELIMITERS:
        rows = _read_rows(text, delimiter, manifest)
        for _, cells in rows:
            header = [cell.lower() for cell in cells]
            if set(required_columns) <= set(header):
                yield from _parse_rows(rows, header, manifest)
                return
            if any(map(has_image_suffix, cells)):
                break
    raise UserError(
        f"{manifest} needs a header with {' and '.join(map(repr, required_columns))}, separated by "
        f"commas, semicolons or tabs, but begins with {text.lstrip()[:80].splitlines()[:1]}."
    )


def _read_rows(text: str, delimiter: str, manifest: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the stripped cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.rstrip("\0").strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{manifest}, line {reader.line_num}: {error}.") from error


def _parse_rows(
    rows: Iterator[tuple[int, list[str]]], header: list[str], manifest: Path
) -> Iterator[_Record]:
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UserError(f"{manifest} has several columns named {repeated[0]!r}. Keep one.")
    # Ignoring "groups" or "splits" would mix examples that the user meant to keep apart.
    if misnamed := [name for name in _COLUMNS if name + "s" in header and name not in header]:
        raise UserError(f"Rename the column '{misnamed[0]}s' of {manifest} to {misnamed[0]!r}.")
    if unused := [name for name in header if name and name not in _COLUMNS]:
        log_info(f"Skipped the column(s) {format_truncated_list(unused, 10)} of {manifest}.")
    column_count = max(index for index, name in enumerate(header) if name) + 1
    for line_number, cells in rows:
        location = f"{manifest}, line {line_number}"
        if any(cells[column_count:]):
            raise UserError(
                f"{location} has more cells than the header: {cells}. Quote a cell that contains "
                "the delimiter."
            )
        if any("\n" in cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS):
            raise UserError(f"{location} ends a cell with a line break in it. Check its quotes.")
        cells += [""] * (len(header) - len(cells))
        fields = {name: cells[header.index(name)] for name in _COLUMNS if name in header}
        yield _Record(location, **fields)


def _group_by_split(records: list[_Record], manifest: Path) -> dict[str, list[_Record]]:
    splits: dict[str, list[_Record]] = {}
    for record in records:
        words = split_words("train" if record.split is None else record.split)
        if not (split := find_split(words)) or not names_only_split(words):
            raise UserError(
                f"{record.location}: split is {record.split!r}, but must be train, val or test."
            )
        splits.setdefault(split, []).append(record)
    if "train" not in splits:
        raise UserError(f"{manifest} lists no training image.")
    try:
        return assign_holdout(splits, f"the held-out split of {manifest}")
    except ValueError as error:
        raise UserError(f"{error}. Merge it with one of them.") from error


def _resolve_paths(records: list[_Record], column: str, manifest: Path) -> list[str]:
    """Returns the files that a column names. Decoding reports those that are missing."""
    paths = []
    for record in records:
        cell = getattr(record, column)
        # A manifest written on Windows separates directories with backslashes.
        path = manifest.parent / expand_path(cell.replace("\\", "/"))
        if "\0" in cell or not (has_image_suffix(cell) or os.path.isfile(path)):
            raise UserError(f"{record.location}: {column} is {cell!r}, but must be an image file.")
        paths.append(os.fspath(path))
    return paths


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def _log_similar_names(names: Sequence[str], manifest: Path) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            log_info(f"{manifest} has both {first!r} and {name!r}, which are two classes.")


def _find_classes(splits: dict[str, list[_Record]], manifest: Path) -> tuple[str, ...]:
    names = sorted({_normalize_name(record.label) for record in splits["train"]})
    known_names = set(names) - {""}
    for record in (record for records in splits.values() for record in records):
        if _normalize_name(record.label) not in known_names:
            problem = f"no training image has the label {record.label!r}"
            raise UserError(f"{record.location}: {problem if record.label else 'label is empty'}.")
    if len(names) < 2:
        raise UserError(f"{manifest} needs two or more classes, but has only {names[0]!r}.")
    _log_similar_names(names, manifest)
    return tuple(names)


def _parse_indicators(records: list[_Record], manifest: Path) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the class names, and 0 or 1 for each record and class."""
    label_sets = [
        {_normalize_name(name) for name in re.split("[;|]", record.label)} - {""}
        for record in records
    ]
    names = sorted(set().union(*label_sets))
    if not names:
        raise UserError(f"Every label in {manifest} is empty.")
    if max(map(len, label_sets)) == 1 and (lists := [name for name in names if "," in name]):
        raise UserError(f"{manifest} has the label {lists[0]!r}. Separate names with ; or |.")
    _log_similar_names(names, manifest)
    indices = {name: index for index, name in enumerate(names)}
    indicators = np.zeros((len(records), len(names)), np.uint8)
    for row, labels in zip(indicators, label_sets, strict=True):
        row[[indices[name] for name in labels]] = 1
    return tuple(names), indicators


def _parse_numbers(records: list[_Record]) -> np.ndarray:
    """Reads decimal commas only if no label has a point, and some comma cannot group thousands."""
    labels = [record.label.replace("\N{MINUS SIGN}", "-") for record in records]
    if not any("." in label for label in labels) and any(
        "," in label and not _THOUSANDS.fullmatch(label) for label in labels
    ):
        labels = [label.replace(",", ".") for label in labels]
    values = np.full(len(records), np.nan)
    for index, (record, label) in enumerate(zip(records, labels, strict=True)):
        if _NUMBER.fullmatch(label):
            values[index] = float(label)
        elif label.lower() not in _MISSING_VALUES:
            raise UserError(
                f"{record.location}: label is {record.label!r}, but must be a number such as "
                "-1234.5, with no thousands separator or unit, or empty if it is missing."
            )
    return values


def _get_groups(records: list[_Record]) -> np.ndarray | None:
    if records[0].group is None:
        return None
    if ungrouped := [record for record in records if not record.group]:
        raise UserError(
            f"{ungrouped[0].location}: group is empty. Fill it in, or remove the column."
        )
    return np.array([_normalize_name(record.group or "") for record in records])
