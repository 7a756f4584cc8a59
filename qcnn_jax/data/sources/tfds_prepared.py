"""Image classification datasets that tensorflow-datasets has already prepared.

TFDS is imported on first use, because its import takes a second that other sources can avoid.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from qcnn_jax.data.encoded_dataset import EncodedDataset, Example
from qcnn_jax.data.image_io import DEFAULT_SHAPE
from qcnn_jax.data.sources.binary_formats import read_tfrecords
from qcnn_jax.data.sources.split_names import SPLIT_WORDS
from qcnn_jax.errors import UserError, format_suggestion, format_truncated_list
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import expand_path, read_json


def get_tfds_root(configured_path: str) -> Path:
    """Returns `configured_path`, or the default data directory of TFDS if it is empty."""
    return expand_path(
        configured_path or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    )


def read_prepared(config: ConfigDict, built_in_names: Collection[str]) -> EncodedDataset:
    """Reads the prepared dataset "[tfds:]NAME[/CONFIG][:VERSION]". Nothing is downloaded."""
    directory = _find_version_directory(config, built_in_names)
    import tensorflow_datasets as tfds

    builder = open_builder(directory)
    info = builder.info
    image_key = _find_feature(info, tfds.features.Image, "image")
    label_key = _find_feature(info, tfds.features.ClassLabel, "label")
    splits = {SPLIT_WORDS[name]: name for name in info.splits if name in SPLIT_WORDS}
    if "train" not in splits:
        raise UserError(f"{directory} has no train split, only {', '.join(info.splits)}.")
    if unused := [name for name in info.splits if name not in splits.values()]:
        log_info(f"Skipped the splits {', '.join(unused)}.")
    parser = tfds.core.example_parser.ExampleParserNp(info.features.get_serialized_info())

    def iterate_examples() -> Iterator[Example]:
        for name in splits.values():
            for index, record in enumerate(read_records(builder, name)):
                fields = parser.parse_example(record)
                # A withheld label is -1, which excludes the example.
                yield Example(f"{name}[{index}]", bytes(fields[image_key]), int(fields[label_key]))

    def iterate_version() -> Iterator[object]:
        for path in sorted(directory.iterdir()):
            stat = path.stat()
            yield path.name, stat.st_size, stat.st_ctime_ns

    *size, channels = info.features[image_key].shape
    return EncodedDataset(
        tuple(info.features[label_key].names),
        {split: info.splits[name].num_examples for split, name in splits.items()},
        iterate_examples,
        origin=str(directory.resolve()),
        iterate_version=iterate_version,
        native_shape=(*(size if all(size) else DEFAULT_SHAPE[:2]), 1 if channels == 1 else 3),
    )


def _find_version_directory(config: ConfigDict, built_in_names: Collection[str]) -> Path:
    """Returns the directory of the requested version, by default the newest."""
    name, _, version = config.name.removeprefix("tfds:").partition(":")
    root = get_tfds_root(config.dir)
    version_pattern = re.escape(version) or r"\d+\.\d+\.\d+"
    directories = []
    if re.fullmatch(r"\w[\w./-]*", name):
        candidates = (path.parent for path in (root / name).glob("**/dataset_info.json"))
        directories = [path for path in candidates if re.fullmatch(version_pattern, path.name)]
    if not directories:
        suggestion = format_suggestion(config.name, [n for n in built_in_names if n != "tfds"])
        raise UserError(
            f"Unknown data.name {config.name!r}: it is not built in, and tensorflow-datasets has "
            f"not prepared it in {root}. {suggestion}"
        )
    configs = sorted({path.parent.relative_to(root).as_posix() for path in directories})
    if len(configs) > 1:
        raise UserError(
            f"{name} is prepared with several configs. Set data.name to one of "
            f"{format_truncated_list(configs)}."
        )
    return max(directories, key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)])


def open_builder(directory: Path) -> Any:
    """Returns the read-only TFDS builder of a version directory."""
    import tensorflow_datasets as tfds

    # TFDS imports any module that this file names, and a run's config can point to any directory.
    types = re.findall(
        r'"(?:pythonClassName|python_class_name|type)": "([^"]*)"',
        json.dumps(read_json(directory / "features.json")),
    )
    if foreign := [name for name in types if not name.startswith("tensorflow_datasets.")]:
        raise UserError(
            f"{directory} has a feature of type {foreign[0]}, which TFDS does not define."
        )
    return tfds.builder_from_directory(directory)


def _find_feature(info: Any, feature_type: type, default_key: str) -> str:
    """Returns the key of the `feature_type` that is supervised, has `default_key` or is unique."""
    keys = [key for key, feature in info.features.items() if isinstance(feature, feature_type)]
    preferred = [key for key in (*(info.supervised_keys or ()), default_key) if key in keys]
    if not preferred and len(keys) != 1:
        raise UserError(
            f"{info.name} is not an image classification dataset: it has no unique {default_key}."
        )
    return (preferred or keys)[0]


def read_records(builder: Any, split: str) -> Iterator[bytes]:
    """Yields the serialized examples of a split."""
    import tensorflow_datasets as tfds

    # TFDS reads TFRecord only through TensorFlow, and ArrayRecord only from UTF-8 paths.
    readers = {
        tfds.core.FileFormat.TFRECORD: read_tfrecords,
        tfds.core.FileFormat.ARRAY_RECORD: _read_array_records,
    }
    if read_shard := readers.get(builder.info.file_format or tfds.core.FileFormat.TFRECORD):
        info = builder.info.splits[split]
        for path, count in zip(info.filepaths, info.shard_lengths, strict=True):
            yield from read_shard(Path(path), count)
    else:
        method = tfds.decode.DeserializeMethod.RAW_BYTES
        yield from builder.as_data_source(split, deserialize_method=method)


def _read_array_records(path: Path, count: int) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise UserError(
            f"Reading {path} needs the array_record package, which has no Windows build. Install "
            "it, or prepare the dataset as TFRecord files."
        ) from error
    try:
        with contextlib.closing(ArrayRecordReader(os.fsencode(path))) as reader:
            for _ in range(count):
                yield reader.read()
    except (RuntimeError, IndexError) as error:
        raise UserError(f"Cannot read {path}: {error}. Prepare the dataset again.") from error
