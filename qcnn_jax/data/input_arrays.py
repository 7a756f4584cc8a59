"""Turning a user's arrays into channels-last inputs, for training and for prediction alike."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Rows, iterate_chunks
from qcnn_jax.data.layouts import (
    IMAGE_CHANNELS,
    check_spatial_rank,
    infer_layout,
    move_channels_last,
)
from qcnn_jax.errors import UserError


class InputArrays(NamedTuple):
    """Converted arrays by name, with the fields of `Dataset` that describe them."""

    arrays: dict[str, Rows]
    layout: str
    is_image: bool = False
    is_binary: bool = False


class _PixelFormat(NamedTuple):
    """The factor that puts values on the scale 0 to 255, and the type that then holds them."""

    factor: int
    dtype: str


@dataclasses.dataclass(frozen=True)
class _ConvertedRows:
    """Converts each part of `source` when it is read, as the whole may not fit in memory."""

    source: np.ndarray
    convert: Callable[[np.ndarray], np.ndarray]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return (len(self.source), *self[:1].shape[1:])

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return self[:1].dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.convert(self.source[rows])


def check_values(array: np.ndarray, name: str, *, allow_nan: bool = False) -> None:
    """Raises `UserError` unless `array` holds finite numbers, with the index of the first other."""
    if array.dtype.kind not in "biufc":
        raise UserError(f"{name} must hold numbers, not {array.dtype} values.")
    if not array.ndim or not array.size:
        raise UserError(f"{name} holds no examples: its shape is {array.shape}.")
    if array.dtype.kind in "biu":
        return
    first_row = 0
    for chunk in iterate_chunks(array):
        is_invalid = np.isinf(chunk) if allow_nan else ~np.isfinite(chunk)
        if is_invalid.any():
            row, *others = np.unravel_index(is_invalid.argmax(), chunk.shape)
            index = (first_row + row, *others)
            raise UserError(
                f"{name}[{', '.join(map(str, index))}] is {array[index]}. Replace or remove the "
                "non-finite values."
            )
        first_row += len(chunk)


def split_complex_channels(values: np.ndarray) -> np.ndarray:
    """Replaces each complex channel with its real and imaginary parts."""
    return np.stack([values.real, values.imag], -1).reshape(*values.shape[:-1], -1)


def convert_input_arrays(
    arrays: Mapping[str, np.ndarray],
    config: ConfigDict,
    spatial_ranks: tuple[int, ...],
    mask_shape: tuple[int, ...] | None = None,
) -> InputArrays:
    """Validates the inputs of all splits, the training inputs first, and makes them channels-last.

    Images with values in the range of pixels are put on the scale 0 to 255. Nothing is rounded.
    """
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        check_values(array, name)
        if array.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{name} has examples of shape {array.shape[1:]}, and {first_name} of "
                f"{first.shape[1:]}."
            )
    may_be_image = first.ndim in (3, 4) and 2 in spatial_ranks and not config.vectors
    formats = _find_pixel_formats(arrays.values()) if may_be_image else None
    pixel_dtype = np.result_type(*(x.dtype for x in formats.values())).name if formats else None
    layout = config.layout
    if layout == "auto":
        layout = infer_layout(
            first_name, first.shape, spatial_ranks, pixel_dtype=pixel_dtype, mask_shape=mask_shape
        )
    check_spatial_rank(first_name, first.shape, layout, spatial_ranks)
    arrays = {name: move_channels_last(array, layout) for name, array in arrays.items()}

    shape = arrays[first_name].shape
    if not formats or len(shape) != 4 or shape[-1] not in IMAGE_CHANNELS:
        if any(array.dtype.kind == "c" for array in arrays.values()):
            converted = {n: _convert_rows(x, split_complex_channels) for n, x in arrays.items()}
            return InputArrays(converted, layout)
        return InputArrays(dict(arrays), layout)
    images: dict[str, Rows] = {}
    for name, array in arrays.items():
        factor = formats[array.dtype].factor
        is_ready = factor == 1 and array.dtype == pixel_dtype
        scale_pixels = functools.partial(_scale_pixels, factor=factor, dtype=pixel_dtype)
        images[name] = array if is_ready else _convert_rows(array, scale_pixels)
    is_binary = first.dtype.kind in "iu" and formats[first.dtype].factor == 255
    return InputArrays(images, layout, is_image=True, is_binary=is_binary)


def _convert_rows(array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> Rows:
    rows = _ConvertedRows(array, convert)
    return rows if isinstance(array, np.memmap) else np.concatenate([*iterate_chunks(rows)])


def _scale_pixels(values: np.ndarray, factor: int, dtype: str | None) -> np.ndarray:
    scaled = values * np.float32(factor)
    return (np.rint(scaled) if dtype == "uint8" else scaled).astype(dtype)


def _find_pixel_formats(arrays: Iterable[np.ndarray]) -> dict[np.dtype, _PixelFormat] | None:
    """Returns one format for each type of `arrays`, or None if any has values that no pixel has."""
    by_dtype: dict[np.dtype, list[np.ndarray]] = {}
    for array in arrays:
        by_dtype.setdefault(array.dtype, []).append(array)
    formats = {}
    for dtype, group in by_dtype.items():
        # uint16 values up to 255 could be a very dark 16-bit image.
        if dtype.kind == "c" or dtype == np.uint16 or min(array.min() for array in group) < 0:
            return None
        maximum = max(array.max() for array in group)
        if maximum <= 1:
            is_8_bit = all(_has_integer_values(array, 255) for array in group)
            formats[dtype] = _PixelFormat(255, "uint8" if is_8_bit and maximum else "float32")
        elif maximum <= 255 and all(_has_integer_values(array, 1) for array in group):
            formats[dtype] = _PixelFormat(1, "uint8")
        else:
            return None
    return formats


def _has_integer_values(array: np.ndarray, factor: int) -> bool:
    """Returns whether `factor * array` holds integers, up to the rounding of its type."""
    if array.dtype.kind != "f":
        return True
    tolerance = 2 * max(np.finfo(array.dtype).eps, np.finfo(np.float32).eps) if factor > 1 else 0
    scaled_chunks = (chunk * np.float32(factor) for chunk in iterate_chunks(array))
    return all(np.allclose(x, np.rint(x), rtol=tolerance, atol=0) for x in scaled_chunks)
