"""The data rules of format version 1, with which released runs resume and evaluate.

Format 1 hashed an array's bytes, a JPEG's file content, and any other file's RGBA pixels. It
recognized fewer split names, and left overlaps between supplied splits in place. The results of
this module must not change.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Dataset, Split, compute_digest, hash_content
from qcnn_jax.data.encoded_dataset import EncodedDataset
from qcnn_jax.data.file_discovery import Scanner
from qcnn_jax.data.image_cache import preprocess_dataset
from qcnn_jax.data.image_io import (
    DecodedImage,
    get_original_pixels,
    open_image,
    to_array,
    to_pillow,
)
from qcnn_jax.data.raster import Raster
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.sources import SOURCES, get_source, image_directory, npz, read_source
from qcnn_jax.data.sources.split_names import SPLIT_WORDS
from qcnn_jax.data.splits import partition_split, select_distinct, shuffle_stratified
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info


def load_dataset(
    config: ConfigDict, request: DataRequest, pretrained_digests: np.ndarray
) -> Dataset:
    """Returns the dataset that a format-1 run with this data section was trained on."""
    source = _read_source(config, request)
    if isinstance(source, Dataset):
        source = source.replace_splits({n: _rehash_arrays(s) for n, s in source.splits.items()})
    dataset, _ = preprocess_dataset(source, config, request, _compute_format1_digest)

    seed, train, validation, test = (
        config.split_seed,
        dataset.train,
        dataset.validation,
        dataset.test,
    )
    if not test:
        excluded = np.concatenate([validation.digests, pretrained_digests])
        train, test = _split_holdout(train, config.test_fraction, seed, excluded)
    if not validation and config.validation_fraction:
        excluded = np.concatenate([test.digests, pretrained_digests])
        train, validation = _split_holdout(train, config.validation_fraction, seed, excluded)
    if not train or not test:
        raise UserError(f"{config.dir} has too few images to be the data that the run began with.")

    def limit_split(split: Split, limit: int) -> Split:
        is_too_large = 0 < limit < len(split)
        return shuffle_stratified(split, seed).select(slice(limit)) if is_too_large else split

    return Dataset(
        dataset.class_names,
        train=limit_split(train, config.train_limit),
        validation=limit_split(validation, config.test_limit),
        test=limit_split(test, config.test_limit),
    )


def preprocess_and_match(
    source: Dataset | EncodedDataset,
    config: ConfigDict,
    digests: np.ndarray,
    request: DataRequest,
) -> tuple[Dataset, np.ndarray]:
    """Preprocesses `source`, and matches its images against `digests` of any format.

    Returns:
        The dataset, and `digests` plus the current digest of each image that matches one of them.
    """
    dataset, digest_matrix = preprocess_dataset(source, config, request, _compute_file_digests)
    if isinstance(source, Dataset):
        # Older formats had no arrays but 8-bit pictures.
        is_picture = source.input_shape[2:] in ((1,), (3,), (4,))
        if not is_picture or source.train.inputs.dtype != np.uint8:
            return dataset, digests
        # Rehashing takes seconds, and is unnecessary if every digest already identifies an image.
        if np.isin(digests, np.concatenate([s.digests for s in source.splits.values()])).all():
            return dataset, digests
        rows = (split.inputs[row] for split in source.splits.values() for row in split.rows)
        digest_matrix = np.array([_compute_pixel_digests(pixels) for pixels in rows], np.uint64)
    is_match = np.isin(digest_matrix, digests).any(axis=1)
    return dataset, np.union1d(digests, digest_matrix[is_match, 0])


def migrate_digests(config: ConfigDict, digests: np.ndarray, *, labeled: bool) -> np.ndarray:
    """Adds the current digests of the images that a format-1 run was trained on.

    A format-1 JPEG digest matches only an identical file, so this decodes the run's own files to
    recognize their pixels in other containers. If they are gone, it logs that limitation.

    Args:
        config: The run's data section.
        digests: The run's digests of its training images.
        labeled: Whether the run's task needs labels.
    """
    if get_source(config.name) not in (SOURCES["folder"], SOURCES["tfds"]):
        return digests
    request = DataRequest(TargetKind.CLASS if labeled else TargetKind.NONE, format_version=1)
    try:
        return preprocess_and_match(_read_source(config, request), config, digests, request)[1]
    except (UserError, OSError) as error:
        log_info(
            "The images of train.init_from cannot be read, so a JPEG that it was trained on is "
            f"recognized only as an identical file. {error}"
        )
        return digests


def _rehash_arrays(split: Split) -> Split:
    digests = np.array([hash_content(split.inputs[row]) for row in split.rows], np.uint64)
    return dataclasses.replace(split, digests=digests)


def _compute_format1_digest(image: DecodedImage) -> Sequence[int]:
    return [hash_content(image.opened.jpeg_content or to_array(to_pillow(image.original), 4))]


def _compute_file_digests(image: DecodedImage) -> Sequence[int]:
    """Returns the current digest, followed by those that formats 1 and 2 give the same file."""
    if not isinstance(image.opened.image, Raster):
        digests, content = _compute_pixel_digests(image.original), image.opened.jpeg_content
        return [*digests, hash_content(content) if content else digests[0]]
    digest = compute_digest(image.original)
    with contextlib.suppress(Exception):  # Those formats could not read the file.
        quantized = get_original_pixels(open_image(image.source, quantizes=True))
        return [digest, *_compute_pixel_digests(quantized)]
    return [digest] * 5


def _compute_pixel_digests(pixels: np.ndarray) -> list[int]:
    """Returns the current digest, and the format-1 digests of the RGBA, RGB and grayscale forms.

    The current digest stands in for a form that cannot represent the image.
    """
    digest, rgba = compute_digest(pixels), to_array(to_pillow(pixels), 4)
    is_opaque = pixels.shape[2] < 4 or pixels[..., 3].min() == 255
    red, green, blue, _ = np.moveaxis(rgba, 2, 0)
    is_gray = is_opaque and np.array_equal(red, green) and np.array_equal(red, blue)
    rgb = pixels if pixels.shape[2] == 3 else rgba[..., :3]
    return [
        digest,
        hash_content(rgba),
        hash_content(rgb) if is_opaque else digest,
        hash_content(red) if is_gray else digest,
    ]


def _split_holdout(
    train: Split, fraction: float, seed: int, excluded_digests: np.ndarray
) -> tuple[Split, Split]:
    distinct = shuffle_stratified(select_distinct(train), seed).digests
    candidates = distinct[~np.isin(distinct, excluded_digests)]
    return partition_split(train, candidates[: max(1, round(fraction * len(distinct)))], seed)


def _read_source(config: ConfigDict, request: DataRequest) -> Dataset | EncodedDataset:
    if config.name == "folder":
        return image_directory.read_image_directory(
            config, request, find_splits=_find_split_directories
        )
    if config.name == "npz":
        return npz.read_npz(config, request, find_keys=_find_array_keys, find_classes=_find_classes)
    return read_source(config, request)


def _find_split_directories(root: str, scanner: Scanner, *, labeled: bool) -> dict[str, str]:
    subdirectories = scanner.list_directory(root).subdirectories
    splits = {}
    for directory in subdirectories:
        words = re.split(r"[\W\d_]+", Path(directory).name.lower())
        if names := [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]:
            splits[directory] = names[0]
    has_several = len(set(splits.values())) > 1 and (
        len(splits) == len(subdirectories) or not labeled
    )
    has_nested = any(image_directory.is_nested(directory, scanner) for directory in splits)
    if (has_several or has_nested) and "train" in splits.values():
        return {split: directory for directory, split in splits.items()}
    return {"train": root}


def _find_array_keys(keys: Iterable[str]) -> npz.SplitKeys:
    split_keys: npz.SplitKeys = {}
    for key in keys:
        words = key.lower().split("_")
        roles = [npz.ROLE_WORDS[word] for word in words if word in npz.ROLE_WORDS]
        splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
        if len(roles) == 1 and len(words) == 1 + len(splits):
            split_keys.setdefault(splits[0] if splits else "train", {})[roles[0]] = key
    return split_keys


def _find_classes(labels: np.ndarray, class_names: np.ndarray | None) -> npz.Classes:
    if class_names is None or labels.dtype.kind == "U":
        return npz.Classes(np.unique(labels), np.unique(labels).astype(str))
    return npz.Classes(np.arange(len(class_names)), class_names)
