"""Deriving a dataset's `DataSpec`, with the statistics of its training split."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Dataset, Split, iterate_chunks
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.spec import DataSpec, Scaling
from qcnn_jax.data.targets import get_target_shape, has_dense_targets
from qcnn_jax.errors import UserError

# A standard deviation below this fraction of the mean is the rounding error of a constant.
_CONSTANT_TOLERANCE = 1e-14


def attach_spec(dataset: Dataset, config: ConfigDict, request: DataRequest) -> Dataset:
    """Returns `dataset` with the spec by which each of its splits prepares a batch."""
    train, kind = dataset.train, request.target_kind
    is_8_bit = dataset.is_image and train.inputs.dtype == np.uint8
    spec = DataSpec(
        dataset.input_shape,
        dataset.class_names,
        input_dtype="uint8" if is_8_bit else "float32",
        is_image=dataset.is_image,
        is_binary=dataset.is_binary,
        layout=dataset.layout,
        input_scaling=_find_input_scaling(dataset, config, request, is_8_bit=is_8_bit),
        target_shape=get_target_shape(train),
        target_dtype=_get_target_dtype(train, kind),
        has_dense_targets=has_dense_targets(train, kind),
        target_max_value=dataset.target_max_value,
        mask_values=dataset.mask_values,
    )
    if kind is TargetKind.VALUES and train.targets is not None:
        has_channels = spec.target_shape and not (
            spec.has_dense_targets and spec.target_shape == spec.spatial_shape
        )
        channel_count = spec.target_shape[-1] if has_channels else 1
        moments = _compute_moments(iterate_chunks(train.targets, train.rows), channel_count)
        spec = dataclasses.replace(spec, target_scaling=_create_scaling(*moments))
    elif spec.class_names:
        spec = dataclasses.replace(spec, class_frequencies=_compute_frequencies(train, spec, kind))

    unused_keys = dict(dataset.unused_keys)
    if spec.input_scaling:
        unused_keys["data.pixel_range"] = "the inputs are not mapped to it (see data.scaling)"
    splits = {name: dataclasses.replace(x, spec=spec) for name, x in dataset.splits.items()}
    return dataclasses.replace(dataset.replace_splits(splits), unused_keys=unused_keys)


def _find_input_scaling(
    dataset: Dataset, config: ConfigDict, request: DataRequest, *, is_8_bit: bool
) -> Scaling | None:
    channel_count, method = dataset.input_shape[-1], config.scaling
    if config.vectors and channel_count % 3:
        raise UserError(
            f"data.vectors needs a multiple of 3 channels, but the inputs have {channel_count}."
        )
    if method == "auto":
        has_own_range = dataset.is_image and config.pixel_range != (-1, 1)
        keeps_pixels = (is_8_bit or has_own_range) and not config.vectors
        method = "pixel_range" if keeps_pixels or request.needs_pixels else "standardize"
    elif request.needs_pixels and method != "pixel_range":
        raise UserError(
            f"data.scaling={method} does not suit a task or a model that relies on "
            "data.pixel_range. Remove the setting."
        )
    if method == "pixel_range":
        if not dataset.is_image or config.vectors:
            raise UserError(
                "The task, model.weights, model.standardize or data.scaling needs pixels, but the "
                f"inputs are {'vectors' if config.vectors else 'other values'}. Rescale arrays to "
                "uint8 or to floats from 0 to 1, with 1, 3 or 4 channels, or choose another preset."
            )
        return None
    if method == "none":
        return Scaling((0.0,), (255.0 if dataset.is_image else 1.0,))
    train = dataset.train
    mean, variance = _compute_moments(iterate_chunks(train.inputs, train.rows), channel_count)
    if config.vectors:
        # An offset, or a scale for each component, would not commute with rotations.
        mean_square = (variance + mean**2).reshape(-1, 3).mean(1).repeat(3)
        return _create_scaling(np.zeros(channel_count), mean_square)
    return _create_scaling(mean, variance)


def _compute_moments(
    chunks: Iterator[np.ndarray], channel_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each channel's mean and variance without its NaNs, merged by Chan's formula."""
    count, mean, squares = np.zeros((3, channel_count))
    for chunk in chunks:
        values = np.ascontiguousarray(chunk.reshape(-1, channel_count).T, np.float64)
        chunk_count = (~np.isnan(values)).sum(1)
        chunk_mean = np.nansum(values, 1) / np.maximum(chunk_count, 1)
        delta, weight = chunk_mean - mean, chunk_count / np.maximum(count + chunk_count, 1)
        squares = squares + np.nansum((values - chunk_mean[:, None]) ** 2, 1)
        squares += delta**2 * count * weight
        count, mean = count + chunk_count, mean + delta * weight
    return mean, squares / np.maximum(count, 1)


def _create_scaling(mean: np.ndarray, variance: np.ndarray) -> Scaling:
    deviation = np.sqrt(variance)
    if not np.isfinite(deviation).all():
        raise UserError("The training data is too large to standardize. Rescale it below 1e150.")
    is_constant = deviation <= _CONSTANT_TOLERANCE * abs(mean)
    scale = np.where(is_constant, np.where(mean == 0, 1, abs(mean)), deviation)
    return Scaling(tuple(mean.tolist()), tuple(scale.tolist()))


def _get_target_dtype(train: Split, kind: TargetKind) -> str:
    if train.targets is None or kind is TargetKind.MASK:
        return "int32"
    return "int32" if kind is TargetKind.RAW and train.targets.dtype.kind in "iu" else "float32"


def _compute_frequencies(train: Split, spec: DataSpec, kind: TargetKind) -> tuple[float, ...]:
    class_count = len(spec.class_names)
    if train.targets is None:
        return tuple((np.bincount(train.labels, minlength=class_count) / len(train)).tolist())
    chunks = iterate_chunks(train.targets, train.rows)
    if kind is TargetKind.INDICATORS:
        return tuple(_compute_moments(chunks, class_count)[0].tolist())
    if kind is not TargetKind.MASK:
        return ()
    counts = np.zeros(class_count, np.int64)
    for labels in map(spec.prepare_targets, chunks):
        counts += np.bincount(labels[labels >= 0], minlength=class_count)
    return tuple((counts / counts.sum()).tolist())
