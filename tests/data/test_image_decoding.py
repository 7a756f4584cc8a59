import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps

from qcnn_jax.data.image_decoding import decode_image
from qcnn_jax.data.image_io import Preprocessing
from qcnn_jax.errors import UserError
from tests.data.images import create_image, encode_image, encode_tiff

COLOR = create_image(0)
DEEP = np.random.default_rng(0).integers(2**16, size=(24, 36, 13), dtype=np.uint16)
ADOBE_RGB = imagecodecs.cms_profile("adobergb")


def decode(content, channels=3, dtype=np.float32, **options):
    return Preprocessing((4, 5, channels), "crop", dtype, **options).decode_full_size(content)


def encode_heic(values, mode, **options):
    buffer = io.BytesIO()
    heif = pillow_heif.from_bytes(mode, values.shape[1::-1], values.tobytes())
    heif.save(buffer, quality=-1, chroma=444, matrix_coefficients=0, **options)
    return buffer.getvalue()


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def convert_adobe_rgb(values):
    """Returns sRGB from 0 to 255 for Adobe RGB (1998) from 0 to 1, by their definitions."""
    matrix = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]])
    linear = (values ** (563 / 256) @ matrix.T).clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("encode", "channels", "bit_depth"),
    [
        (imagecodecs.png_encode, 1, 16),
        (imagecodecs.png_encode, 3, 16),
        (imagecodecs.png_encode, 4, 16),
        (lambda x: encode_tiff(x, photometric="rgb", compression="lzw"), 3, 16),
        (lambda x: encode_tiff(x, photometric="rgb", byteorder=">", bigtiff=True), 3, 16),
        (lambda x: encode_tiff(x, photometric="rgb"), 4, 16),
        (lambda x: encode_tiff(x[..., 0], bitspersample=12), 1, 12),
        (lambda x: encode_tiff(~x[..., 0], photometric="miniswhite"), 1, 16),
        (lambda x: b"P5 36 24 65535\n" + x.astype(">u2").tobytes(), 1, 16),
        (lambda x: b"P6 36 24 1023\n" + x.astype(">u2").tobytes(), 3, 10),
        (lambda x: b"P3 36 24 1023\n" + b" ".join(x.astype("S").flat), 3, 10),
        (lambda x: encode_tiff(x.astype("u1"), compression="lerc"), 3, 8),
        (lambda x: imagecodecs.avif_encode(x, level=100, bitspersample=10), 3, 10),
        (lambda x: encode_heic(x << 6, "RGB;16"), 3, 10),
    ],
)
def test_unsigned_values_are_scaled_by_their_bit_depth(encode, channels, bit_depth):
    values = DEEP[..., :channels] >> (16 - bit_depth)
    expected = values / (2**bit_depth - 1) * 255
    np.testing.assert_allclose(decode(encode(values), channels), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize(
    ("is_planar", "options"),
    [
        (False, {"planarconfig": "contig", "metadata": None}),
        (True, {"planarconfig": "separate", "metadata": None, "tile": (16, 16)}),
        (True, {"ome": True, "metadata": {"axes": "CYX"}}),
        (False, {}),
        (True, {}),
    ],
)
def test_multiband_tiff_keeps_every_band(dtype, is_planar, options):
    is_image = dtype[0] == "u"
    values = (DEEP % 256 if is_image else DEEP % 2048 - 1024.0).astype(dtype)
    content = encode_tiff(np.moveaxis(values, 2, 0) if is_planar else values, **options)
    expected = values / 257 if dtype == "u2" else values
    np.testing.assert_allclose(decode(content, 13, is_image=is_image), expected, rtol=1e-6)


def test_fourth_band_is_not_alpha():
    values = DEEP[..., :4].astype(np.uint8)
    content = encode_tiff(values, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(decode(content, 4, np.uint8), values)
    np.testing.assert_array_equal(decode(content, 3, np.uint8, selects_bands=True), values[..., :3])
    with pytest.raises(UserError, match="4 bands, but the model takes 3"):
        decode(content, 3, np.uint8)
    with pytest.raises(UserError, match=r"4 band\(s\), but 5 are required"):
        decode(content, 5)


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX"])
def test_hyperstack_gives_every_channel_of_its_first_frame(axes):
    bands = np.moveaxis(DEEP[..., :5], 2, 0)
    stack = np.stack([bands, ~bands], axes.index("Z"))
    content = encode_tiff(stack, ome=True, metadata={"axes": axes})
    np.testing.assert_allclose(decode(content, 5), DEEP[..., :5] / 257, rtol=1e-6)


def test_multipage_tiff_gives_its_first_page():
    content = encode_image(
        DEEP[..., 0], "TIFF", save_all=True, append_images=[Image.fromarray(DEEP[..., 1])]
    )
    np.testing.assert_allclose(decode(content, 1), DEEP[..., :1] / 257, rtol=1e-6)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
def test_16_bit_png_matches_its_8_bit_equivalent(band_count, channels):
    values = DEEP[..., :band_count].astype(np.uint8)
    expected = decode(imagecodecs.png_encode(values), channels, np.uint8)
    actual = decode(imagecodecs.png_encode(values * np.uint16(257)), channels)
    np.testing.assert_allclose(actual, expected, atol=1.01)


def test_16_bit_cmyk_tiff_matches_its_8_bit_equivalent():
    values = DEEP[..., :4].astype(np.uint8)
    expected, actual = (
        decode(encode_tiff(x, photometric="separated")) for x in (values, values * np.uint16(257))
    )
    np.testing.assert_allclose(actual, expected, atol=1)


def test_units_are_never_mixed():
    with pytest.raises(UserError, match="int16 values have no fixed range"):
        decode(encode_tiff(DEEP[..., 0].astype(np.int16)))
    content = imagecodecs.png_encode(DEEP[..., 0].copy())
    with pytest.raises(UserError, match="unsigned integer pixels, but the model takes signed"):
        decode(content, 1, is_image=False)
    np.testing.assert_array_equal(decode(content, 1, np.uint16, is_image=False), DEEP[..., :1])


@pytest.mark.parametrize("value", [np.nan, -9999])
def test_missing_measurement_is_named_by_index(value):
    values = DEEP[..., 0].astype(np.float32)
    values[2, 3] = value
    content = encode_tiff(values, extratags=[("GDAL_NODATA", "s", 0, str(value))])
    with pytest.raises(UserError, match=r"pixel\[2, 3, 0\] is nan"):
        decode(content, 1, is_image=False)


def test_oversized_tiff_is_refused_before_decoding():
    buffer = io.BytesIO(encode_tiff(DEEP[..., 0], metadata=None))
    with tifffile.TiffFile(buffer) as tiff:
        for name in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[name].overwrite(60_000)
    with pytest.raises(UserError, match="too large, at 3,600,000,000 values"):
        decode(buffer.getvalue())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_made_upright(orientation):
    gray, exif = COLOR[..., 0], create_exif(orientation)
    png = encode_image(gray, "PNG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(png))))
    deep = gray * np.uint16(257)
    for content in (
        png,
        Image.open(io.BytesIO(png)),
        encode_image(gray, "TIFF", exif=exif),
        encode_image(deep, "PNG", exif=exif),
        encode_tiff(deep, extratags=[("Orientation", "H", 1, orientation)]),
        encode_heic(np.dstack([gray] * 3), "RGB", exif=exif.tobytes()),
    ):
        np.testing.assert_allclose(decode(content, 1)[..., 0], expected, atol=1e-3)


def test_corrupt_metadata_leaves_pixels_readable():
    # Orientation 6, and an XResolution stored as text.
    entries = struct.pack("<HHIIHHI", 274, 3, 1, 6, 282, 2, 3) + b"72\0\0"
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    for quantizes in (False, True):
        content = encode_image(COLOR, "JPEG", exif=exif)
        assert decode(content, 3, np.uint8, quantizes=quantizes).shape == (36, 24, 3)
    for metadata in (
        {"exif": b"Exif\0\0not a directory"},
        {"icc_profile": b"not a profile"},
        {"icc_profile": imagecodecs.cms_profile("gray", gamma=1.0)},
    ):
        np.testing.assert_array_equal(decode(encode_image(COLOR, "PNG", **metadata)), COLOR)


@pytest.mark.parametrize(
    ("content", "tolerance"),
    [
        (encode_image(COLOR, "PNG", icc_profile=ADOBE_RGB), 2),
        (encode_image(Image.fromarray(COLOR).convert("RGBA"), "TIFF", icc_profile=ADOBE_RGB), 2),
        (encode_heic(COLOR, "RGB", icc_profile=ADOBE_RGB), 2),
        (encode_tiff(COLOR * np.uint16(257), iccprofile=ADOBE_RGB), 0.3),
    ],
    ids=["png", "rgba", "heic", "16-bit"],
)
def test_color_profile_is_converted_to_srgb(content, tolerance):
    np.testing.assert_allclose(decode(content), convert_adobe_rgb(COLOR / 255), atol=tolerance)


def test_gray_profile_is_converted_to_srgb():
    gray, profile = COLOR[..., :1], imagecodecs.cms_profile("gray", gamma=563 / 256)
    expected = convert_adobe_rgb(gray.repeat(3, 2) / 255)[..., :1]
    for values in (gray[..., 0], gray[..., 0] * np.uint16(257)):
        content = encode_image(values, "PNG", icc_profile=profile)
        np.testing.assert_allclose(decode(content, 1), expected, atol=2.5)


def test_srgb_profile_changes_nothing():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    np.testing.assert_array_equal(decode(encode_image(COLOR, "PNG", icc_profile=profile)), COLOR)
    actual = decode(encode_tiff(DEEP[..., :3], photometric="rgb", iccprofile=profile))
    np.testing.assert_allclose(actual, DEEP[..., :3] / 257, rtol=1e-6)


def test_old_formats_keep_the_high_byte_and_ignore_profiles():
    for content, expected in (
        (imagecodecs.png_encode(DEEP[..., :3].copy()), DEEP[..., :3] >> 8),
        (encode_image(COLOR, "PNG", icc_profile=ADOBE_RGB), COLOR),
    ):
        np.testing.assert_array_equal(decode(content, 3, np.uint8, quantizes=True), expected)


@pytest.mark.parametrize("suffix", ["JPEG", "PNG", "TIFF", "AVIF"])
def test_8_bit_pictures_stay_in_pillow(suffix):
    assert isinstance(decode_image(encode_image(COLOR, suffix)).image, Image.Image)


def test_arrays_are_converted_for_a_high_precision_model():
    for values in (COLOR, COLOR / 255, COLOR * np.uint16(257), COLOR.astype(np.float32)):
        np.testing.assert_allclose(decode(values), COLOR, atol=1e-4)
    np.testing.assert_array_equal(decode(COLOR - 300.0, is_image=False), COLOR - 300.0)
    with pytest.raises(UserError, match="float64 values from -300"):
        decode(COLOR - 300.0)
