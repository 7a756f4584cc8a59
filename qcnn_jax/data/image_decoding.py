"""Decoding image files. Pillow reads 8-bit pictures, and other decoders are imported on demand."""

import dataclasses
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qcnn_jax.data.raster import Raster
from qcnn_jax.data.tiff_decoding import decode_tiff
from qcnn_jax.errors import UserError

# Pillow supports more formats, but runs external programs for some of them.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
FORMATS = (*_PILLOW_FORMATS, "HEIC")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNG_BIT_DEPTH_OFFSET = 24
# The transposition that makes an image upright, for each EXIF orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class OpenedImage(NamedTuple):
    """An upright image with its stored values.

    Attributes:
        image: A Pillow image if it is an 8-bit picture, otherwise a raster.
        icc_profile: The color profile, which has not been applied.
        is_downscaled: Whether a JPEG was decoded at a reduced scale.
        jpeg_content: The content of the file if it is a JPEG, otherwise empty.
    """

    image: Image.Image | Raster
    icc_profile: bytes = b""
    is_downscaled: bool = False
    jpeg_content: bytes = b""


def decode_image(source: bytes | Image.Image, draft_size: int | None = None) -> OpenedImage:
    """Decodes the content of a file, or loads a Pillow image, at full precision.

    A large JPEG is decoded faster at a reduced scale, with sides of at least `draft_size`.
    """
    if isinstance(source, Image.Image):
        return _orient_image(_load_pixels(source), source)
    if source.startswith(_TIFF_SIGNATURES) and (tiff := decode_tiff(source)):
        raster, orientation, icc_profile = tiff
        return OpenedImage(_transpose_image(raster, orientation), icc_profile)
    if source[4:8] == b"ftyp" and any(brand in source[8:40] for brand in _HEIC_BRANDS):
        return _decode_heic(source)
    image, is_downscaled, jpeg_content = _open_with_pillow(source, draft_size)
    opened = _orient_image(_decode_high_precision(image, source) or _load_pixels(image), image)
    return opened._replace(is_downscaled=is_downscaled, jpeg_content=jpeg_content)


def decode_quantized(source: bytes | Image.Image, draft_size: int | None = None) -> OpenedImage:
    """Decodes as runs of format 1 and 2 do: to the high 8 bits, and without a color profile."""
    if isinstance(source, Image.Image):
        image, is_downscaled, jpeg_content = ImageOps.exif_transpose(source), False, b""
        image.format = source.format
    else:
        image, is_downscaled, jpeg_content = _open_with_pillow(source, draft_size)
        ImageOps.exif_transpose(image, in_place=True)
    if _has_16_bits(image):
        # `convert` would clip at 255 instead of scaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise UserError("its signed or 32-bit values have no fixed range")
    return OpenedImage(image, b"", is_downscaled, jpeg_content)


def _open_with_pillow(content: bytes, draft_size: int | None) -> tuple[Any, bool, bytes]:
    """Returns the image with only its header read, `is_downscaled` and `jpeg_content`."""
    image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    full_size = image.size
    if draft_size:
        image.draft(None, (draft_size, draft_size))
    return image, image.size != full_size, content if image.format in ("JPEG", "MPO") else b""


def _has_16_bits(image: Image.Image) -> bool:
    # Pillow opens 16-bit PNM files in its 32-bit mode.
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _load_pixels(image: Image.Image) -> Image.Image | Raster:
    image.load()
    if image.mode[0] not in "IF":
        return image
    values = np.atleast_3d(np.asarray(image))
    return Raster(values.astype(np.uint16), 2**16 - 1) if _has_16_bits(image) else Raster(values)


def _decode_high_precision(image: Any, content: bytes) -> Raster | None:
    """Decodes a file that Pillow has opened, if Pillow would reduce it to 8 bits."""
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16:
        import imagecodecs

        return _create_raster(imagecodecs.png_decode(content), 16)
    if image.format == "AVIF":
        import imagecodecs

        if (bit_depth := imagecodecs.avif_info(content)["bitspersample"]) > 8:
            return _create_raster(imagecodecs.avif_decode(content, 0, numthreads=1), bit_depth)
    if image.format == "PPM" and image.mode == "RGB":
        codec, _, offset, arguments = image.tile[0]
        if codec != "raw" and (max_value := arguments[-1]) > 255:
            is_binary, count = codec == "ppm", 3 * image.height * image.width
            data = (
                np.frombuffer(content, ">u2", count, offset)
                if is_binary
                else content[offset:].split()
            )
            return Raster(
                np.array(data, np.uint16).reshape(image.height, image.width, 3), max_value
            )
    return None


def _decode_heic(content: bytes) -> OpenedImage:
    import pillow_heif

    # libheif makes the image upright, and limits its size.
    heif = pillow_heif.open_heif(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    values, bit_depth = np.array(heif), heif.info["bit_depth"]
    image = _create_raster(values, bit_depth) if bit_depth > 8 else Image.fromarray(values)
    return OpenedImage(image, heif.info.get("icc_profile") or b"")


def _create_raster(values: np.ndarray, bit_depth: int) -> Raster:
    values = np.atleast_3d(values)
    return Raster(values, 2**bit_depth - 1, has_alpha=values.shape[2] in (2, 4))


def _orient_image(image: Image.Image | Raster, header: Image.Image) -> OpenedImage:
    """Makes `image` upright, and attaches its color profile, by the metadata of `header`."""
    try:
        orientation = header.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Corrupt metadata raises many types, and does not affect the pixels.
        orientation = None
    profile = header.info.get("icc_profile")
    return OpenedImage(
        _transpose_image(image, orientation), profile if isinstance(profile, bytes) else b""
    )


def _transpose_image(image: Image.Image | Raster, orientation: Any) -> Image.Image | Raster:
    # `ImageOps.exif_transpose` serializes every tag again, and fails on one of the wrong type.
    if orientation not in _TRANSPOSITIONS:
        return image
    if isinstance(image, Image.Image):
        return image.transpose(_TRANSPOSITIONS[orientation])
    values = image.values.swapaxes(0, 1) if orientation > 4 else image.values
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return dataclasses.replace(image, values=values[::row_step, ::column_step])
