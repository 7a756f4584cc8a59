"""Interpreting a user's array as examples of a run: its batch axis, its layout and its scale."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from qcnn_jax.data import DataSpec
from qcnn_jax.data.dataset import iterate_chunks
from qcnn_jax.data.image_io import to_pillow
from qcnn_jax.data.input_arrays import check_values, split_complex_channels
from qcnn_jax.data.layouts import IMAGE_CHANNELS, move_channels_last
from qcnn_jax.data.raster import Raster
from qcnn_jax.data.sources.array_files import open_arrays
from qcnn_jax.errors import UserError

# Floats this far outside 0 to 1 still have that scale, if the run does not round its pixels.
_MAX_OVERSHOOT = 0.5


@dataclasses.dataclass(frozen=True)
class ArrayExamples:
    """The validated examples of one array, which is converted a part at a time.

    Attributes:
        name: The array's name, for errors.
        array: A view (count, *space, channels) of it.
        is_single: Whether it was given without a batch axis.
        pixel_factor: What puts its values on the scale 0 to 255, or None for measurements.
        pixel_dtype: The type of the run's pixels.
    """

    name: str
    array: np.ndarray
    is_single: bool
    pixel_factor: float | None
    pixel_dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one converted example."""
        *space, channel_count = self.array.shape[1:]
        return (*space, channel_count * (2 if self.array.dtype.kind == "c" else 1))

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Image.Image | Raster]:
        """Yields each example in the form in which training resizes it."""
        for chunk in self.iterate_chunks():
            for values in chunk:
                if not self.pixel_factor:
                    yield Raster(values)
                elif values.dtype == np.uint8 and values.shape[-1] in IMAGE_CHANNELS:
                    yield to_pillow(values)
                else:
                    yield Raster(values, 255)

    def iterate_chunks(self) -> Iterator[np.ndarray]:
        """Yields consecutive batches of real values, with pixels on the scale 0 to 255."""
        for chunk in map(np.asarray, iterate_chunks(self.array)):
            if chunk.dtype.kind == "c":
                yield split_complex_channels(chunk)
            elif not self.pixel_factor or (
                self.pixel_factor == 1 and chunk.dtype == self.pixel_dtype
            ):
                yield chunk
            else:
                pixels = chunk * np.float32(self.pixel_factor)
                is_rounded = self.pixel_dtype == "uint8"
                yield (np.rint(pixels) if is_rounded else pixels).astype(self.pixel_dtype)


def parse_array(values: Any, name: str, spec: DataSpec, config: ConfigDict) -> ArrayExamples:
    """Validates one example or a batch, for a run with this `spec` and this data section."""
    try:
        array = open_arrays({name: values})[name]()
    except ValueError as error:
        raise UserError(
            f"{name} must hold examples of one shape, {describe_shape(spec)}."
        ) from error
    if array.shape[:1] == (0,):
        return ArrayExamples(name, np.empty((0, *spec.input_shape)), False, None, spec.input_dtype)
    check_values(np.atleast_1d(array), name)
    found = _match_shape(array, spec) or _match_other_size(array, spec, config)
    if not found:
        hint = ", counting a complex channel as two" if array.dtype.kind == "c" else ""
        raise UserError(
            f"{name} has shape {array.shape}, but the model takes {describe_shape(spec)}{hint}."
        )
    layout, is_single = found
    factor = _find_pixel_factor(array, name, spec) if spec.is_image else None
    batch = move_channels_last(array[None] if is_single else array, layout)
    return ArrayExamples(name, batch, is_single, factor, spec.input_dtype)


def get_layout(spec: DataSpec) -> str:
    """Returns the layout of the run's arrays, unless they gained channels in preprocessing."""
    has_gained_channels = spec.layout == "no_channels" and spec.input_shape[-1] > 1
    return "channels_last" if has_gained_channels else spec.layout


def arrange_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """Returns an example's `shape` (*space, channels) in `layout`."""
    if layout == "channels_first":
        return (shape[-1], *shape[:-1])
    return shape[:-1] if layout == "no_channels" else shape


def describe_shape(spec: DataSpec) -> str:
    """Describes the arrays that a run takes, for a message."""
    shape = arrange_shape(spec.input_shape, get_layout(spec))
    batch_shape = str((0, *shape)).replace("0", "count", 1)
    return f"{shape} for one example or {batch_shape} for several ({get_layout(spec)})"


def _match_shape(array: np.ndarray, spec: DataSpec) -> tuple[str, bool] | None:
    """Returns the layout and `is_single` with which `array` has exactly the model's input shape."""
    channel_count, remainder = divmod(spec.input_shape[-1], 2 if array.dtype.kind == "c" else 1)
    if remainder:
        return None
    layouts = [spec.layout, "no_channels"] if channel_count == 1 else [get_layout(spec)]
    if spec.layout == "no_channels":
        layouts.append("channels_last")
    for layout in layouts:
        shape = arrange_shape((*spec.spatial_shape, channel_count), layout)
        if shape in (array.shape, array.shape[1:]):
            return layout, shape == array.shape
    return None


def _match_other_size(
    array: np.ndarray, spec: DataSpec, config: ConfigDict
) -> tuple[str, bool] | None:
    """Returns the layout and `is_single` of images that the run's preprocessing can convert."""
    if len(spec.spatial_shape) != 2 or array.ndim not in (2, 3, 4):
        return None
    channel_count = spec.input_shape[-1]
    is_picture = spec.is_image and channel_count in IMAGE_CHANNELS
    if is_picture and (found := _match_picture(array.shape, spec)):
        return found
    layout = "channels_last" if (array.ndim, spec.layout) == (4, "no_channels") else spec.layout
    is_single = array.ndim == 2 or (array.ndim == 3 and layout != "no_channels")
    layout = "no_channels" if array.ndim == 2 else layout
    *size, band_count = move_channels_last(array[None] if is_single else array, layout).shape[1:]
    band_count *= 2 if array.dtype.kind == "c" else 1
    # Measurements are resampled only if training did so, since that changes their meaning.
    resizes = spec.is_image or config.image_size or config.name != "npz"
    has_valid_size = resizes or tuple(size) == spec.spatial_shape
    has_valid_bands = band_count == channel_count or (config.channels and not is_picture)
    return (layout, is_single) if has_valid_size and has_valid_bands else None


def _match_picture(shape: tuple[int, ...], spec: DataSpec) -> tuple[str, bool] | None:
    """Recognizes gray, RGB and RGBA images in any layout, preferring that of the run."""
    prefers_first, channel_count = spec.layout == "channels_first", spec.input_shape[-1]
    if len(shape) == 2:
        return "no_channels", True
    is_single = len(shape) == 3
    is_first, is_last = shape[-3] in IMAGE_CHANNELS, shape[-1] in IMAGE_CHANNELS
    if is_single and not prefers_first:
        # Three planes are three images to a gray model, and one image to an RGB one.
        is_first = shape[0] == channel_count > 1
    if is_first and (prefers_first or not is_last):
        return "channels_first", is_single
    if is_last:
        return "channels_last", is_single
    return ("no_channels", False) if is_single else None


def _find_pixel_factor(array: np.ndarray, name: str, spec: DataSpec) -> float:
    """Returns one factor for all of `array`, so that a dark image has the scale of the others."""
    kind, is_8_bit = array.dtype.kind, spec.input_dtype == "uint8"
    if array.dtype == np.uint8 and not spec.is_binary:
        return 1
    if array.dtype == np.uint16 and not is_8_bit:
        return 255 / 65535
    low, high = array.min(), array.max()
    margin = 0 if is_8_bit else _MAX_OVERSHOOT
    if (kind in "bf" or (spec.is_binary and kind != "c")) and -margin <= low <= high <= 1 + margin:
        return 255
    # uint16 values up to 255 could be a very dark 16-bit image.
    is_in_range = kind != "c" and array.dtype != np.uint16 and 0 <= low <= high <= 255
    if is_in_range and not (kind == "f" and any((x % 1).any() for x in iterate_chunks(array))):
        return 1
    raise UserError(
        f"{name} must hold uint8 values, integers from 0 to 255 or floats from 0 to 1, as the "
        f"model was trained on pixels. It has {array.dtype} values from {low:g} to {high:g}. "
        "Rescale or clip them."
    )
