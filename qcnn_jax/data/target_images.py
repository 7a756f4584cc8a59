"""Reading masks and target images."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from qcnn_jax.data.color_profiles import convert_to_srgb
from qcnn_jax.data.image_decoding import OpenedImage
from qcnn_jax.data.raster import Raster
from qcnn_jax.errors import UserError

# The index of each color that a palette image uses.
type PaletteIndices = Mapping[tuple[int, ...], int]


class TargetImage(NamedTuple):
    """A target at full size.

    Attributes:
        values: (height, width) label values, or (height, width, bands) values in the stored unit.
        max_value: The value of white in a target image, or None if it has none.
        palette_indices: The meaning of a mask's values, if they are palette indices.
    """

    values: np.ndarray
    max_value: int | None = None
    palette_indices: PaletteIndices | None = None


def read_target_values(opened: OpenedImage) -> TargetImage:
    """Returns float32 values, with NaN for missing ones. They are not scaled by the bit depth."""
    raster = Raster.from_image(convert_to_srgb(opened.image, opened.icc_profile))
    return TargetImage(raster.convert_channels(raster.band_count), raster.max_value)


def read_mask(opened: OpenedImage) -> TargetImage:
    """Returns uint8 or int32 label values: palette indices, or the values of the only band."""
    image = opened.image
    if opened.jpeg_content:
        raise UserError("JPEG compression alters label values; use lossless masks, such as PNG")
    if isinstance(image, Image.Image) and image.mode == "P":
        return TargetImage(np.asarray(image), palette_indices=_find_palette_indices(image))
    if isinstance(image, Image.Image) and image.mode in ("1", "L"):
        return TargetImage(np.asarray(image).astype(np.uint8))
    raster = Raster.from_image(image)
    values = raster.values[..., 0]
    if raster.has_alpha and not values.any() and np.ptp(raster.values[..., -1]):
        raise UserError("its labels are in the alpha channel; save that as a grayscale image")
    bands = raster.values[..., : raster.band_count]
    if raster.band_count > 1 and (is_colored := (bands != values[..., None]).any(axis=2)).any():
        raise UserError(
            f"it is color-coded, with {bands[is_colored][0].tolist()} among its colors; map each "
            "color to a class number, and save those as a grayscale or palette image"
        )
    if values.dtype == np.uint8:
        return TargetImage(values)
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int32)
    if (is_invalid := labels != values).any():
        raise UserError(f"its value {values[is_invalid][0]} is not a 32-bit integer label")
    return TargetImage(labels)


def _find_palette_indices(image: Image.Image) -> PaletteIndices:
    """Omits a color that the palette repeats, because it identifies no index."""
    colors = [tuple(color) for color in np.reshape(image.getpalette() or [], (-1, 3)).tolist()]
    used_indices = np.flatnonzero(image.histogram()[: len(colors)]).tolist()
    return {colors[index]: index for index in used_indices if colors.count(colors[index]) == 1}


class PaletteChecker:
    """Detects masks that were each saved with their own palette, whose indices do not compare."""

    def __init__(self) -> None:
        self._first_uses: dict[tuple[int, ...], tuple[int, object]] = {}

    def check_mask(self, name: object, palette_indices: PaletteIndices) -> None:
        """Raises `UserError` if an earlier mask has another index for one of the colors."""
        for color, index in palette_indices.items():
            first_index, first_name = self._first_uses.setdefault(color, (index, name))
            if index != first_index:
                raise UserError(
                    f"The color {color} is palette index {first_index} in {first_name}, but "
                    f"{index} in {name}. Labels are palette indices, so save every mask with the "
                    "same palette, or as a grayscale image."
                )
