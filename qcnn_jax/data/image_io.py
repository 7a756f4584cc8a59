"""Image preprocessing and array conversion, shared by training and prediction."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import DTypeLike
from PIL import Image

from qcnn_jax.data.color_profiles import convert_to_srgb
from qcnn_jax.data.image_decoding import FORMATS, OpenedImage, decode_image, decode_quantized
from qcnn_jax.data.image_resizing import (
    RESIZE_METHODS,
    resize_image,
    resize_measurements,
    resize_values,
)
from qcnn_jax.data.raster import Raster
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.runtime.files import PathLike

# A path, the content of a file, a decoded image, or pixels as (height, width[, channels]).
type ImageSource = PathLike | bytes | Image.Image | Raster | np.ndarray

# The Pillow mode for each channel count of an 8-bit image.
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# The shape for a source whose images differ in size, unless the config sets one.
DEFAULT_SHAPE = (32, 32, 3)
_THREAD_COUNT = min(os.cpu_count() or 1, 16)


def convert_to_images(array: np.ndarray, name: str = "images") -> np.ndarray:
    """Converts grayscale, channels-last or channels-first images to channels-last uint8.

    Errors refer to `array` as `name`.
    """
    images = array[..., None] if array.ndim == 3 else array
    if (
        images.ndim == 4
        and images.shape[3] not in _PILLOW_MODES
        and images.shape[1] in _PILLOW_MODES
    ):
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] not in _PILLOW_MODES or not images.size:
        raise UserError(
            f"{name} must have shape (count, height, width[, 1, 3 or 4]), not {array.shape}."
        )
    check_finite(array, name)
    return np.ascontiguousarray(_convert_to_uint8(images, name))


def check_finite(array: np.ndarray, name: str) -> None:
    """Raises `UserError` with the index of the first NaN or infinity in `array`."""
    if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
        index = np.unravel_index(is_finite.argmin(), array.shape)
        raise UserError(
            f"{name}[{', '.join(map(str, index))}] is {array[index]}. Replace or remove its "
            f"{array.size - is_finite.sum():,} non-finite value(s)."
        )


def _convert_to_uint8(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind in "biuf" and pixels.min() >= 0:
        if pixels.dtype.kind in "bf" and pixels.max() <= 1:
            return np.rint(pixels * np.float32(255)).astype(np.uint8)
        # uint16 values up to 255 are ambiguous: they could be a very dark 16-bit image.
        if pixels.dtype != np.uint16 and pixels.max() <= 255 and not (pixels % 1).any():
            return pixels.astype(np.uint8)
    raise UserError(
        f"{name} must hold uint8 values, integers from 0 to 255 or floats from 0 to 1, but has "
        f"other {pixels.dtype} values. Rescale them."
    )


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """Converts uint8 pixels of shape (height, width[, 1, 3 or 4]) to a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def to_array(image: Image.Image, channels: int) -> np.ndarray:
    """Converts a Pillow image to uint8 pixels of shape (height, width, `channels`)."""
    mode = _PILLOW_MODES[channels]
    # `convert` would copy an image that already has the mode.
    converted = image if image.mode == mode else image.convert(mode)
    return np.asarray(converted).reshape(image.height, image.width, channels)


def open_image(
    source: ImageSource, draft_size: int | None = None, *, quantizes: bool = False
) -> OpenedImage:
    """Decodes `source` with `decode_image`, or with `decode_quantized` if `quantizes`."""
    if isinstance(source, Raster):
        return OpenedImage(source)
    if isinstance(source, np.ndarray):
        return OpenedImage(to_pillow(convert_to_images(source[None])[0]))
    if not isinstance(source, bytes | Image.Image):
        with open(source, "rb") as file:
            source = file.read()
    return (decode_quantized if quantizes else decode_image)(source, draft_size)


def get_original_pixels(opened: OpenedImage) -> np.ndarray:
    """Returns the full-size stored values that identify an image: RGB or RGBA if it is 8-bit."""
    image = decode_image(opened.jpeg_content).image if opened.is_downscaled else opened.image
    if isinstance(image, Raster):
        return image.values
    return to_array(image, 4 if image.has_transparency_data else 3)


class DecodedImage(NamedTuple):
    """What a digest is computed from.

    Attributes:
        source: The image before decoding.
        opened: The result of `open_image`.
        original: The result of `get_original_pixels`.
    """

    source: ImageSource
    opened: OpenedImage
    original: np.ndarray


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The conversion of an image to a model's input.

    Attributes:
        shape: The (height, width, channels) of the result.
        resize: The `data.resize` method.
        dtype: The type of the training inputs. A result is uint8 if they are uint8 pixels, and
            otherwise float32.
        is_image: Whether results are pixels from 0 to 255, or measurements in their own unit.
        quantizes: Whether files are decoded as in runs of format 1 and 2.
        selects_bands: Whether `data.channels` is set, which permits an image with more bands.
    """

    shape: tuple[int, ...]
    resize: str
    dtype: DTypeLike = np.uint8
    is_image: bool = True
    quantizes: bool = False
    selects_bands: bool = False

    @classmethod
    def from_config(
        cls,
        config: ConfigDict,
        native_shape: tuple[int, ...] = DEFAULT_SHAPE,
        *,
        dtype: DTypeLike = np.uint8,
        is_image: bool = True,
        quantizes: bool = False,
    ) -> Self:
        """Reads the data section. An unset size or channel count is taken from `native_shape`."""
        get_choice(RESIZE_METHODS, config.resize, "data.resize")
        shape = (*(config.image_size or native_shape[:2]), config.channels or native_shape[2])
        return cls(shape, config.resize, dtype, is_image, quantizes, bool(config.channels))

    @property
    def output_dtype(self) -> np.dtype:
        """The type of the results."""
        return np.dtype(np.uint8 if self.is_image and self.dtype == np.dtype("u1") else np.float32)

    @property
    def draft_size(self) -> int:
        """The smallest side at which to decode a large JPEG. The margin keeps the result sharp."""
        return 3 * max(self.shape[:2])

    def __call__(self, source: ImageSource) -> np.ndarray:
        """Returns values of `shape`: upright, sRGB, and composited on white unless RGBA."""
        return self.convert_image(self._open_source(source, self.draft_size), self.shape)

    def decode_full_size(self, source: ImageSource) -> np.ndarray:
        """Preprocesses `source` without resizing it."""
        return self.convert_image(self._open_source(source, None), None)

    def is_ready(self, source: ImageSource) -> bool:
        """Returns whether preprocessing would leave `source` unchanged."""
        if not isinstance(source, np.ndarray):
            return False
        return source.shape == self.shape and source.dtype == self.output_dtype == np.uint8

    def convert_image(self, opened: OpenedImage, size: tuple[int, ...] | None) -> np.ndarray:
        """Converts the colors, channels and type of an image, and resizes it to any `size`."""
        image = convert_to_srgb(opened.image, opened.icc_profile)
        if isinstance(image, Image.Image) and self._is_8_bit_picture:
            return self._convert_picture(image, size)
        return self._convert_raster(Raster.from_image(image), size)

    @property
    def _is_8_bit_picture(self) -> bool:
        return self.output_dtype == np.uint8 and self.shape[2] in _PILLOW_MODES

    def _open_source(self, source: ImageSource, draft_size: int | None) -> OpenedImage:
        if isinstance(source, np.ndarray) and not self._is_8_bit_picture:
            return OpenedImage(self._wrap_array(source))
        if self.quantizes:
            # An old run also predicts for the files that it could not have been trained on.
            with contextlib.suppress(Exception):
                return open_image(source, draft_size, quantizes=True)
        return open_image(source, draft_size)

    def _wrap_array(self, array: np.ndarray) -> Raster:
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            raise UserError(
                f"it must be numbers of shape (height, width[, channels]), not {array.dtype} of "
                f"shape {array.shape}"
            )
        if not self.is_image:
            return Raster(np.atleast_3d(array))
        is_unit_range = array.dtype.kind in "bf" and array.max() <= 1
        max_value = 1 if is_unit_range else 2**16 - 1 if array.dtype == np.uint16 else 255
        if array.min() < 0 or array.max() > max_value:
            raise UserError(
                "it must hold uint8 or uint16 pixels, or values from 0 to 1 or 0 to 255, but has "
                f"{array.dtype} values from {array.min()} to {array.max()}"
            )
        return Raster(np.atleast_3d(array), max_value)

    def _convert_picture(self, image: Image.Image, size: tuple[int, ...] | None) -> np.ndarray:
        channels = self.shape[2]
        if image.has_transparency_data and channels != 4:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(_PILLOW_MODES[channels])
        return to_array(resize_image(image, size, self.resize) if size else image, channels)

    def _convert_raster(self, raster: Raster, size: tuple[int, ...] | None) -> np.ndarray:
        self._check_raster(raster)
        values = raster.convert_channels(self.shape[2])
        check_finite(values, "pixel")
        size = size or values.shape
        if not (self.is_image and raster.max_value):
            return resize_measurements(values, size, self.resize)
        # Dividing by 257 maps the 16-bit form of an 8-bit value to that value exactly.
        pixels = resize_values(values / (raster.max_value / 255), size, self.resize).clip(0, 255)
        return np.rint(pixels).astype(np.uint8) if self.output_dtype == np.uint8 else pixels

    def _check_raster(self, raster: Raster) -> None:
        if self.is_image and raster.max_value is None:
            raise UserError(
                f"its {raster.values.dtype} values have no fixed range, but the model takes "
                "unsigned integer pixels"
            )
        if not self.is_image and raster.max_value and np.dtype(self.dtype).kind == "f":
            raise UserError(
                "it has unsigned integer pixels, but the model takes signed or float values in "
                "the unit of its training data"
            )
        channels = self.shape[2]
        if raster.band_count > channels and not (raster.is_gray_or_rgb or self.selects_bands):
            raise UserError(f"it has {raster.band_count} bands, but the model takes {channels}")


def decode_in_threads[S, T](
    decode: Callable[[S], T],
    sources: Iterable[S],
    ahead: int = 32 * _THREAD_COUNT,
) -> Iterator[T | Exception]:
    """Yields each source's `decode` result or exception, decoding up to `ahead` in advance."""

    def try_decode(source: S) -> T | Exception:
        try:
            return decode(source)
        except Exception as error:  # Decoders raise many types on a corrupt file.
            return error.with_traceback(None)

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for batch in itertools.batched(sources, ahead):
            yield from pool.map(try_decode, batch)


def format_decode_error(name: object, error: Exception) -> str:
    """Returns the message for an image called `name` that failed to decode with `error`."""
    if isinstance(error, Image.UnidentifiedImageError):
        return f"{name}: corrupt, or none of {', '.join(FORMATS)}"
    if isinstance(error, Image.DecompressionBombError):
        return f"{name}: too large, at over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    return f"{name}: {getattr(error, 'strerror', None) or error}"
