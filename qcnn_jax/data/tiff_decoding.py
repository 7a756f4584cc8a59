"""Decoding the TIFF files whose precision or bands Pillow would lose."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from qcnn_jax.data.raster import Raster
from qcnn_jax.errors import UserError

# Values of the tags PhotometricInterpretation, ExtraSamples and SampleFormat.
_WHITE_IS_ZERO, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 3, 5, 6, 8
_ALPHA_SAMPLES = ((1,), (2,))
_UNSIGNED = 1
# Pillow lists WebP, which its builds of libtiff lack.
_PILLOW_COMPRESSIONS = {
    code for code, name in TiffImagePlugin.COMPRESSION_INFO.items() if name != "webp"
}
_MAX_VALUE_COUNT = 2**30


def decode_tiff(content: bytes) -> tuple[Raster, Any, bytes] | None:
    """Returns the first image, its orientation and its ICC profile, or None if it suits Pillow."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        if not tiff.pages:
            raise Image.UnidentifiedImageError
        page = tiff.pages.first
        is_stack = tiff.pages.is_multipage and _has_band_pages(tiff.series[0])
        if not is_stack and _is_ordinary(page):
            return None
        values = _read_bands(tiff.series[0] if is_stack else page)
        return _interpret_values(values, page), page.tags.valueof(274), page.iccprofile or b""


def _has_band_pages(series: Any) -> bool:
    """Returns whether the pages divide the channels, C, or the axes of a saved array, Q."""
    has_bands = series.axes in ("QYX", "YXQ") or ("C" in series.axes and "S" not in series.axes)
    return has_bands and min(series.shape) > 1


def _read_bands(source: Any) -> np.ndarray:
    """Returns the first time point and depth of a page or a series, as (height, width, bands)."""
    if (count := math.prod(source.shape)) > _MAX_VALUE_COUNT:
        raise UserError(f"too large, at {count:,} values; the limit is {_MAX_VALUE_COUNT:,}")
    first_frame = tuple(slice(None) if axis in "YXCSQ" else 0 for axis in source.axes)
    values = np.atleast_3d(source.asarray(maxworkers=1)[first_frame])
    if values.ndim != 3 or values.dtype.kind not in "biuf":
        raise UserError(f"it holds {values.dtype} values of shape {values.shape}, not an image")
    first_axis = next(axis for axis in source.axes if axis in "YXCSQ")
    # A saved array does not record which axis has the bands, so it is the shorter one.
    if first_axis in "CS" or (first_axis == "Q" and len(values) < values.shape[2]):
        return np.moveaxis(values, 0, 2)
    return values


def _is_ordinary(page: Any) -> bool:
    """Returns whether `page` is an 8-bit picture with no band other than color and alpha."""
    if page.sampleformat != _UNSIGNED or np.max(page.bitspersample) > 8:
        return False
    if page.compression not in _PILLOW_COMPRESSIONS:
        return False
    if page.extrasamples:
        return page.extrasamples in _ALPHA_SAMPLES
    return page.samplesperpixel == 1 or (page.photometric > 1 and page.samplesperpixel <= 4)


def _interpret_values(values: np.ndarray, page: Any) -> Raster:
    if page.sampleformat != _UNSIGNED:
        return Raster(values, missing_value=page.nodata or None)
    max_value = 2**page.bitspersample - 1
    if page.photometric in (_YCBCR, _LAB):
        raise UserError(f"its color space is {page.photometric.name}; convert it to RGB")
    if page.photometric == _PALETTE:
        return Raster(page.colormap.T[values[..., 0]], 2**16 - 1)
    if page.photometric == _WHITE_IS_ZERO:
        values[..., 0] = max_value - values[..., 0]
    elif page.photometric == _CMYK:
        values = (max_value - values[..., :3]) * (1 - values[..., 3:4] / np.float32(max_value))
    # Writers mark any fourth band as alpha by default, so it is dropped only if it is opaque.
    elif page.extrasamples in _ALPHA_SAMPLES and values[..., -1].min() == max_value:
        values = values[..., :-1]
    return Raster(values, max_value)
