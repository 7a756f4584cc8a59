"""The `data.resize` methods, with one geometry for 8-bit images, float values and masks."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from qcnn_jax.errors import UserError

# (height, width).
type Size = tuple[int, ...]


def pad_symmetric(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Pads an image by reflection at the bottom and right, to at least `size`."""
    widths = [(0, max(new - old, 0)) for new, old in zip(size[:2], pixels.shape, strict=False)]
    return np.pad(pixels, widths + [(0, 0)] * (pixels.ndim - 2), mode="symmetric")


def _crop_center(image: Image.Image, size: Size, resampling: Image.Resampling) -> Image.Image:
    """Downscales only by an integer factor, because interpolation would blur fine detail."""
    width, height = size
    factor = max(1, min(image.width // width, image.height // height))
    if resampling == Image.Resampling.NEAREST:
        # The center of each block that `reduce` averages. The last block may be partial.
        rows, columns = (
            np.minimum(np.arange(0, side, factor) + factor // 2, side - 1)
            for side in (image.height, image.width)
        )
        reduced = np.asarray(image)[np.ix_(rows, columns)]
    else:
        reduced = np.asarray(image.reduce(factor))
    pixels = pad_symmetric(reduced, (height, width))
    top, left = (len(pixels) - height) // 2, (pixels.shape[1] - width) // 2
    return Image.fromarray(pixels[top : top + height, left : left + width])


# Each takes an image, Pillow's (width, height) and a resampling filter.
RESIZE_METHODS: dict[str, Callable[..., Image.Image]] = {
    "crop": ImageOps.fit,
    "squash": Image.Image.resize,
    "centre": _crop_center,
}


def resize_image(
    image: Image.Image,
    size: Size,
    method: str,
    resampling: Image.Resampling = Image.Resampling.BICUBIC,
) -> Image.Image:
    """Resizes a Pillow image by one of `RESIZE_METHODS`."""
    return RESIZE_METHODS[method](image, (size[1], size[0]), resampling)


def resize_nearest(values: np.ndarray, size: Size, method: str) -> np.ndarray:
    """Resizes (height, width, ...) values of any type by nearest neighbor."""
    height, width, *trailing_shape = values.shape
    indices = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    indices = resize_image(indices, size, method, Image.Resampling.NEAREST)
    return values.reshape(-1, *trailing_shape)[np.asarray(indices)]


def resize_values(values: np.ndarray, size: Size, method: str) -> np.ndarray:
    """Interpolates float32 (height, width, bands). A result is NaN if its nearest neighbor is."""
    if values.shape[:2] == tuple(size[:2]):
        return values
    bands = (Image.fromarray(band) for band in np.moveaxis(values, 2, 0))
    resized = np.stack([np.asarray(resize_image(band, size, method)) for band in bands], axis=2)
    if (is_missing := ~np.isfinite(resized)).any():
        resized[is_missing] = resize_nearest(values, size, method)[is_missing]
    return resized


def resize_measurements(values: np.ndarray, size: Size, method: str) -> np.ndarray:
    """Applies `resize_values`, and clips its overshoot to the range of each band."""
    low, high = np.fmin.reduce(values, axis=(0, 1)), np.fmax.reduce(values, axis=(0, 1))
    return resize_values(values, size, method).clip(low, high)


def check_crop(original_sizes: np.ndarray, size: Size) -> None:
    """Raises `UserError` if cropping to `size` discards most of each of the (count, 2) sizes."""
    ratios = original_sizes[:, 0] * size[1] / (original_sizes[:, 1] * size[0])
    kept_fractions = np.minimum(ratios, 1 / ratios)
    if kept_fractions.max() < 0.5:
        height, width = original_sizes[kept_fractions.argmax()]
        raise UserError(
            f"data.resize=crop would discard {1 - kept_fractions.max():.0%} or more of every "
            f"example, to fit {height}x{width} to {size[0]}x{size[1]}. Set data.image_size to a "
            "(height,width) of their aspect ratio, or set data.resize=squash. For signals, use "
            "the signals preset."
        )
