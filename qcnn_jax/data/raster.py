"""Pixels that Pillow cannot represent: more than 8 bits, signed or float values, or extra bands."""

import dataclasses
from typing import Self

import numpy as np
from PIL import Image

from qcnn_jax.errors import UserError

# ITU-R BT.601, as in Pillow's conversion to grayscale.
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)


@dataclasses.dataclass(frozen=True)
class Raster:
    """An image of any numeric type and band count.

    Attributes:
        values: The stored values, (height, width, bands).
        max_value: The value of white, or None for measurements in their own unit.
        has_alpha: Whether the last band is opacity.
        missing_value: The value that marks a missing measurement, if any.
    """

    values: np.ndarray
    max_value: int | None = None
    has_alpha: bool = False
    missing_value: float | None = None

    @classmethod
    def from_image(cls, image: Image.Image | Self) -> Self:
        """Converts an 8-bit Pillow image to gray, RGB or RGBA bands. A raster is unchanged."""
        if not isinstance(image, Image.Image):
            return image
        mode = "L" if image.mode in ("1", "L") else "RGB"
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else mode))
        return cls(np.atleast_3d(pixels), 255, image.has_transparency_data)

    @property
    def band_count(self) -> int:
        """The number of bands other than alpha."""
        return self.values.shape[2] - self.has_alpha

    @property
    def is_gray_or_rgb(self) -> bool:
        """Whether the bands are those of an ordinary picture."""
        return self.max_value is not None and self.band_count in (1, 3)

    def convert_channels(self, channels: int) -> np.ndarray:
        """Returns float32 values with `channels` bands, on the scale of the stored ones.

        Gray, RGB and RGBA convert to each other. Otherwise, the first bands are selected.
        """
        values = self.values.astype(np.float32)
        if self.missing_value is not None:
            values[self.values == self.missing_value] = np.nan
        bands, alpha = np.split(values, [self.band_count], axis=2)
        if self.max_value and self.is_gray_or_rgb and channels == 4:
            rgba = np.full((*values.shape[:2], 4), self.max_value, np.float32)
            rgba[..., :3] = bands
            if self.has_alpha:
                rgba[..., 3:] = alpha
            return rgba
        if self.max_value and self.has_alpha:
            bands = bands + (self.max_value - bands) * (1 - alpha / self.max_value)
        if self.max_value and self.band_count in (3, 4) and channels == 1:
            return bands[..., :3] @ _LUMA_WEIGHTS
        if self.band_count == 1 and channels == 3:
            return bands.repeat(3, axis=2)
        if self.band_count < channels:
            raise UserError(f"it has {self.band_count} band(s), but {channels} are required")
        return bands[..., :channels]
