"""Converting examples to the rows of arrays, whose type and band count depend on all examples."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.encoded_dataset import Example
from qcnn_jax.data.image_io import (
    DecodedImage,
    Preprocessing,
    format_decode_error,
    get_original_pixels,
    open_image,
)
from qcnn_jax.data.image_resizing import resize_measurements, resize_nearest
from qcnn_jax.data.raster import Raster
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.target_images import PaletteIndices, TargetImage, read_mask, read_target_values
from qcnn_jax.errors import UserError

# Returns an image's digest, followed by a fixed number of any alternative digests.
type DigestFunction = Callable[[DecodedImage], Sequence[int]]


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """What the rows must represent, for one example or for several.

    Attributes:
        name: The first example, for error messages.
        band_count: The bands of the inputs, or 0 if they convert to the channels of a picture.
        is_image: Whether the inputs are unsigned integer pixels.
        is_8_bit: Whether they are stored in 8 bits.
        target_dtype: The type of the targets' rows, or "" without dense targets.
        target_bands: The shape of the targets after their spatial axes.
        target_max_value: The value of white in the target images.
    """

    name: str = dataclasses.field(compare=False)
    band_count: int = 0
    is_image: bool = True
    is_8_bit: bool = True
    target_dtype: str = ""
    target_bands: tuple[int, ...] = ()
    target_max_value: int | None = None

    def merge(self, other: Self) -> Self:
        """Returns the format that holds both. Raises `UserError` if they cannot be compared."""
        if self == other:
            return self
        self._check_compatible(other)
        return dataclasses.replace(
            self,
            is_8_bit=self.is_8_bit and other.is_8_bit,
            target_dtype=self.target_dtype
            and np.promote_types(self.target_dtype, other.target_dtype).name,
            target_bands=max(self.target_bands, other.target_bands),
        )

    def _check_compatible(self, other: Self) -> None:
        if (self.is_image, self.band_count) != (other.is_image, other.band_count):
            remedy = ", or set data.channels to the number of leading bands to use"
            raise UserError(
                f"{self.name} has {self._describe_input()}, but {other.name} has "
                f"{other._describe_input()}. Convert the images to one kind"
                f"{remedy if self.is_image == other.is_image else ''}."
            )
        is_gray_and_rgb = {self.target_bands, other.target_bands} == {(1,), (3,)}
        if self.target_max_value != other.target_max_value or (
            self.target_bands != other.target_bands
            and not (self.target_max_value and is_gray_and_rgb)
        ):
            raise UserError(
                f"The target of {self.name} has {self._describe_target()}, but that of "
                f"{other.name} has {other._describe_target()}. Convert the targets to one kind."
            )

    def _describe_input(self) -> str:
        values = "unsigned integer pixels" if self.is_image else "signed or float values"
        return f"{self.band_count} band(s) of {values}" if self.band_count else values

    def _describe_target(self) -> str:
        max_value = self.target_max_value
        values = f"{max_value.bit_length()}-bit" if max_value else "signed or float"
        return f"{self.target_bands[0]} band(s) of {values} values"


class Row(NamedTuple):
    """A converted example.

    Attributes:
        format: What the example needs.
        arrays: The input and any dense target, or none if the requested format cannot hold them.
        digests: The result of the digest function.
        original_size: The (height, width) before resizing.
        is_composited: Whether the input lost an alpha channel that was not opaque.
        palette_indices: Those of the mask, if it has a palette.
    """

    format: RowFormat
    arrays: tuple[np.ndarray, ...] = ()
    digests: Sequence[int] = ()
    original_size: tuple[int, ...] = ()
    is_composited: bool = False
    palette_indices: PaletteIndices | None = None


class RowConverter:
    """Decodes and resizes the examples of one source, as the config's data section specifies."""

    def __init__(
        self,
        config: ConfigDict,
        request: DataRequest,
        native_shape: tuple[int, ...],
        compute_digests: DigestFunction,
    ) -> None:
        self._target_kind, self._compute_digests = request.target_kind, compute_digests
        self._preprocessing = Preprocessing.from_config(
            config, native_shape, quantizes=request.quantizes
        )

    @property
    def settings(self) -> list[object]:
        """All that the rows depend on, besides the examples."""
        is_mask = self._target_kind is TargetKind.MASK
        is_raw = self._target_kind is TargetKind.RAW
        return [self._preprocessing, self._compute_digests.__name__, is_mask, is_raw]

    def convert_example(self, example: Example, row_format: RowFormat | None) -> Row:
        """Converts `example` to `row_format`, by default to its own format."""
        preprocessing = self._preprocessing
        opened = open_image(
            example.source, preprocessing.draft_size, quantizes=preprocessing.quantizes
        )
        original = get_original_pixels(opened)
        target = self._read_target(example, original.shape[:2])
        own_format = self._find_format(example.name, opened.image, target)
        row_format = row_format or own_format
        if not _can_hold(row_format, own_format):
            return Row(own_format)
        preprocessing = self._specialize_preprocessing(row_format)
        arrays = [preprocessing.convert_image(opened, preprocessing.shape)]
        if target:
            arrays.append(self._resize_target(target.values, row_format))
        has_alpha = not isinstance(opened.image, Raster) and original.shape[2] == 4
        drops_alpha = not preprocessing.selects_bands and preprocessing.shape[2] != 4
        return Row(
            own_format,
            tuple(arrays),
            self._compute_digests(DecodedImage(example.source, opened, original)),
            original.shape[:2],
            has_alpha and drops_alpha and original[..., 3].min() < 255,
            target.palette_indices if target else None,
        )

    def _specialize_preprocessing(self, row_format: RowFormat) -> Preprocessing:
        *size, channels = self._preprocessing.shape
        shape = (*size, row_format.band_count or channels)
        is_uint8 = row_format.is_8_bit and shape[2] in (1, 3, 4)
        return dataclasses.replace(
            self._preprocessing,
            shape=shape,
            dtype=np.uint8 if is_uint8 else np.float32,
            is_image=row_format.is_image,
        )

    def _find_format(self, name: str, image: object, target: TargetImage | None) -> RowFormat:
        row_format = RowFormat(name)
        if isinstance(image, Raster):
            band_count = 0 if image.is_gray_or_rgb else image.band_count
            if self._preprocessing.selects_bands:
                # Only with 4 channels would one image's alpha stand for another's fourth band.
                is_fourth_band = image.max_value and self._preprocessing.shape[2] == 4
                band_count = 4 if band_count and is_fourth_band else 0
            is_image = image.max_value is not None
            is_8_bit = image.max_value == 255 and image.values.dtype == np.uint8
            row_format = RowFormat(name, band_count, is_image, is_8_bit)
        if not target:
            return row_format
        return dataclasses.replace(
            row_format,
            target_dtype=target.values.dtype.name,
            target_bands=target.values.shape[2:],
            target_max_value=target.max_value,
        )

    def _read_target(self, example: Example, size: tuple[int, ...]) -> TargetImage | None:
        if example.target is None:
            return None
        if isinstance(example.target, np.ndarray):
            is_interpolated = self._is_interpolated(example.target.dtype)
            return TargetImage(example.target.astype("f4") if is_interpolated else example.target)
        is_mask = self._target_kind is TargetKind.MASK
        name = f"its {'mask' if is_mask else 'target'} {example.target!s}"
        try:
            target = (read_mask if is_mask else read_target_values)(open_image(example.target))
        except Exception as error:  # Decoders raise many types on a corrupt file.
            raise UserError(format_decode_error(name, error)) from error
        if (target_size := target.values.shape[:2]) != size:
            raise UserError(
                f"it is {size[0]}x{size[1]}, but {name} is {target_size[0]}x{target_size[1]}"
            )
        return target

    def _is_interpolated(self, dtype: np.dtype) -> bool:
        if self._target_kind is TargetKind.RAW:
            return dtype.kind == "f"
        return self._target_kind is TargetKind.VALUES

    def _resize_target(self, values: np.ndarray, row_format: RowFormat) -> np.ndarray:
        size, method = self._preprocessing.shape[:2], self._preprocessing.resize
        if self._is_interpolated(values.dtype):
            bands = values.reshape(*values.shape[:2], -1)
            resized = resize_measurements(bands, size, method).reshape(*size, *values.shape[2:])
        else:
            resized = resize_nearest(values, size, method)
        shape = (*size, *row_format.target_bands)
        return np.broadcast_to(resized, shape).astype(row_format.target_dtype)


def _can_hold(row_format: RowFormat, other: RowFormat) -> bool:
    try:
        return row_format.merge(other) == row_format
    except UserError:
        return False
