"""Converting images with an ICC profile to sRGB."""

import dataclasses
import functools
import io
from typing import Any

import numpy as np
from PIL import Image

from qcnn_jax.data.raster import Raster


def convert_to_srgb(image: Image.Image | Raster, profile: bytes) -> Image.Image | Raster:
    """Applies an ICC profile, unless it is empty, corrupt, for other bands or equal to sRGB."""
    if not profile:
        return image
    if isinstance(image, Raster):
        return _convert_raster(image, profile)
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not (transform := _build_transform(profile, mode)):
        return image
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    converted = transform.apply((rgba or image).convert(mode))
    if rgba:
        converted.putalpha(rgba.getchannel("A"))
    return converted.convert("LA" if rgba else "L") if mode == "L" else converted


def _convert_raster(raster: Raster, profile: bytes) -> Raster:
    mode, color_space = ("L", "gray") if raster.band_count == 1 else ("RGB", "rgb")
    if not (raster.max_value and raster.is_gray_or_rgb and _build_transform(profile, mode)):
        return raster
    import imagecodecs

    values = raster.values.astype(np.float32)
    colors = values[..., : raster.band_count]
    converted = imagecodecs.cms_transform(
        (colors[..., 0] if mode == "L" else colors) / raster.max_value,
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace=color_space,
        outcolorspace="rgb",
    )
    colors[...] = converted[..., : raster.band_count].clip(0, 1) * raster.max_value
    return dataclasses.replace(raster, values=values)


@functools.lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str) -> Any:
    """Returns the transform from `mode` to sRGB, or None if it is invalid or the identity."""
    from PIL import ImageCms

    try:
        # NOCACHE lets the decoding threads share the transform.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:
        return None
    # The many sRGB profiles differ in name and rounding, so they are recognized by their effect.
    grid = np.moveaxis(np.mgrid[:256:17, :256:17, :256:17], 0, -1).astype(np.uint8)
    probe = Image.fromarray(grid.reshape(64, 64, 3)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
