"""Converting a source's images to the shape that the config sets, once, through the cache."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.cache_files import Cache, format_errors
from qcnn_jax.data.dataset import Dataset, Split, compute_digest
from qcnn_jax.data.encoded_dataset import EncodedDataset, Example
from qcnn_jax.data.image_io import DecodedImage, ImageSource, Preprocessing
from qcnn_jax.data.image_resizing import check_crop
from qcnn_jax.data.raster import Raster
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.row_conversion import DigestFunction, RowConverter
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.console import log_info

_NOT_RESIZED = {"data.resize": "every image already has the target size"}
_NOT_IMAGES = dict.fromkeys(
    ("data.image_size", "data.resize", "data.channels"), "the inputs do not have two spatial axes"
)


def _compute_digests(image: DecodedImage) -> Sequence[int]:
    return [compute_digest(image.original)]


def _skip_digests(_: DecodedImage) -> Sequence[int]:
    return [0]


def preprocess_dataset(
    source: Dataset | EncodedDataset,
    config: ConfigDict,
    request: DataRequest,
    compute_digests: DigestFunction = _compute_digests,
) -> tuple[Dataset, np.ndarray]:
    """Converts a source's images and dense targets to the shape that the data section sets.

    Returns:
        The dataset, and the `compute_digests` of each decoded image as the rows of a matrix. The
        images of a `Dataset` keep their digests, and the matrix is then empty.
    """
    if isinstance(source, Dataset):
        return _resize_dataset(source, config, request), np.empty((0, 1), np.uint64)
    return _decode_dataset(source, config, request, compute_digests)


def _resize_dataset(dataset: Dataset, config: ConfigDict, request: DataRequest) -> Dataset:
    if len(dataset.input_shape) != 3:
        return dataclasses.replace(dataset, unused_keys={**dataset.unused_keys, **_NOT_IMAGES})
    if Preprocessing.from_config(config, dataset.input_shape).shape == dataset.input_shape:
        return dataclasses.replace(dataset, unused_keys={**dataset.unused_keys, **_NOT_RESIZED})
    available = dataset.input_shape[2]
    converts_colors = dataset.is_image and available == 3 and config.channels == 4
    converts_gray = available == 1 and config.channels in (3, 3 + dataset.is_image)
    if config.channels > available and not (converts_colors or converts_gray):
        raise UserError(f"data.channels is {config.channels}, but the inputs have {available}.")
    if config.image_size:
        _check_crop(np.array([dataset.input_shape[:2]]), config.image_size, config, request)

    resized, _ = _decode_dataset(
        _wrap_dataset(dataset, config, request), config, request, _skip_digests
    )
    unused_keys = {**dataset.unused_keys, **resized.unused_keys}
    splits = {
        name: dataclasses.replace(
            dataset.splits[name], inputs=split.inputs, rows=split.rows, targets=split.targets
        )
        for name, split in resized.splits.items()
    }
    return dataclasses.replace(dataset, unused_keys=unused_keys).replace_splits(splits)


def _wrap_dataset(dataset: Dataset, config: ConfigDict, request: DataRequest) -> EncodedDataset:
    """Presents arrays as images to decode, so that their resized form may also exceed memory."""
    train, splits = dataset.train, dataset.splits.values()
    is_picture = train.inputs.dtype == np.uint8 and dataset.input_shape[2] in (1, 3, 4)
    has_dense_targets = (
        request.target_kind in (TargetKind.MASK, TargetKind.VALUES, TargetKind.RAW)
        and train.targets is not None
        and train.targets.shape[1:3] == dataset.input_shape[:2]
    )

    def wrap_input(values: np.ndarray) -> ImageSource:
        if dataset.is_image and is_picture:
            return values
        return Raster(values, 255 if dataset.is_image else None)

    def iterate_examples() -> Iterator[Example]:
        for name, split in dataset.splits.items():
            targets = split.targets if has_dense_targets else None
            for row, label in zip(split.rows, split.labels, strict=True):
                target = None if targets is None else targets[row]
                yield Example(f"{name}[{row}]", wrap_input(split.inputs[row]), label, target)

    targets = [
        split.targets[split.rows]
        for split in splits
        if split.targets is not None and not has_dense_targets
    ]
    return EncodedDataset(
        dataset.class_names,
        {name: len(split) for name, split in dataset.splits.items()},
        iterate_examples,
        origin=f"{config.name} {config.dir}",
        iterate_version=lambda: [
            dataset.compute_fingerprint(),
            (dataset.is_image, train.inputs.dtype, has_dense_targets),
        ],
        native_shape=dataset.input_shape,
        targets=np.concatenate(targets) if targets else None,
    )


def _decode_dataset(
    source: EncodedDataset,
    config: ConfigDict,
    request: DataRequest,
    compute_digests: DigestFunction,
) -> tuple[Dataset, np.ndarray]:
    converter = RowConverter(config, request, source.native_shape, compute_digests)
    index, inputs, dense_targets = Cache(source, converter, config).load()
    if index.errors.size:
        log_info(f"Skipped {format_errors(index.errors.tolist())}")
    is_readable = index.original_sizes[:, 0] > 0
    _check_crop(index.original_sizes[is_readable], inputs.shape[1:3], config, request)
    examples = Split(
        inputs,
        np.arange(len(index.labels)),
        index.labels,
        index.digests[:, 0],
        dense_targets or source.targets,
        source.groups,
    )
    splits, start = {}, 0
    for name, size in source.split_sizes.items():
        split = examples.select(slice(start, start + size))
        split = split.select(split.labels >= 0)
        readable = split.select(is_readable[split.rows])
        if name == "train" and source.class_names:
            _check_classes_are_readable(split, readable, source.class_names)
        if not source.is_ordered:
            readable = readable.select(np.lexsort((readable.digests, readable.labels)))
        splits[name] = readable
        start += size
    is_resized = (index.original_sizes[is_readable] != inputs.shape[1:3]).any()
    dataset = Dataset(
        source.class_names,
        splits["train"],
        unused_keys={} if is_resized else _NOT_RESIZED,
        is_image=bool(index.is_image),
        target_max_value=int(index.target_max_value),
    )
    return dataset.replace_splits(splits), index.digests


def _check_crop(
    original_sizes: np.ndarray, size: tuple[int, ...], config: ConfigDict, request: DataRequest
) -> None:
    if config.resize == "crop" and not request.quantizes:
        check_crop(original_sizes, size)


def _check_classes_are_readable(split: Split, readable: Split, names: tuple[str, ...]) -> None:
    if lost := [names[label] for label in np.setdiff1d(split.labels, readable.labels)]:
        raise UserError(
            f"Every training image of {format_truncated_list(lost)} is unreadable. Repair some, or "
            "remove the class."
        )
