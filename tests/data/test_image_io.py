import numpy as np
import pytest
from PIL import ExifTags, Image

from qcnn_jax.data.image_io import Preprocessing, convert_to_images, get_original_pixels, open_image
from qcnn_jax.errors import UserError
from tests.data.images import create_image, save_image

SAME_SIZE = Preprocessing((24, 36, 3), "crop")
COLOR = create_image(0)
GRAY = COLOR[..., 0]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.BMP", "RGB"), ("a.webp", "RGB"), ("a.png", "RGBA"), ("a.tif", "CMYK")],
)
def test_color_files_decode_exactly(tmp_path, name, mode):
    path = save_image(tmp_path / name, Image.fromarray(COLOR).convert(mode), lossless=True)
    np.testing.assert_array_equal(SAME_SIZE(path), COLOR)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("8.png", Image.fromarray(GRAY)),
        ("alpha.png", Image.fromarray(GRAY).convert("LA")),
        ("palette.gif", Image.fromarray(GRAY).convert("P")),
        *((f"16.{suffix}", GRAY * np.uint16(257)) for suffix in ("png", "tif", "pgm")),
        ("big-endian.tif", (GRAY * np.uint16(257)).astype(">u2")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grayscale_files_decode_exactly(tmp_path, name, image):
    np.testing.assert_array_equal(
        SAME_SIZE(save_image(tmp_path / name, image)), np.dstack([GRAY] * 3)
    )


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    path = save_image(tmp_path / "a.jpg", Image.new("RGB", (36, 24), (200, 30, 90)).convert("CMYK"))
    np.testing.assert_allclose(SAME_SIZE(path)[5, 5], (200, 30, 90), atol=3)


def test_transparency_is_composited_on_white(tmp_path):
    opaque = GRAY > 100
    path = save_image(tmp_path / "a.png", np.dstack([COLOR, opaque * np.uint8(255)]))
    np.testing.assert_array_equal(SAME_SIZE(path), np.where(opaque[..., None], COLOR, 255))
    palette = save_image(tmp_path / "b.png", Image.new("P", (36, 24), 0), transparency=0)
    assert (SAME_SIZE(palette) == 255).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"a.{suffix}", np.rot90(COLOR, turns), exif=exif, lossless=True)
    np.testing.assert_array_equal(SAME_SIZE(path), COLOR)


def test_large_rotated_jpeg_matches_upright_image(tmp_path):
    large = np.asarray(Image.fromarray(COLOR).resize((1440, 960)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = save_image(tmp_path / "a.jpg", np.rot90(large), exif=exif, quality=98)
    assert np.abs(SAME_SIZE(path) - SAME_SIZE(large).astype(int)).mean() < 2
    opened = open_image(path, SAME_SIZE.draft_size)
    assert opened.is_downscaled
    assert get_original_pixels(opened).shape == large.shape


def test_crop_keeps_center_and_squash_keeps_edges():
    bands = np.repeat(np.uint8([[0, 100, 100, 200]]), 10, axis=1).repeat(10, axis=0)
    assert (Preprocessing((5, 5, 1), "crop")(bands) == 100).all()
    squashed = Preprocessing((5, 12, 1), "squash")(bands)
    assert (squashed.shape, squashed[0, 0, 0], squashed[0, -1, 0]) == ((5, 12, 1), 0, 200)


def test_known_pixel_ranges_convert_and_others_raise(tmp_path):
    for pixels in (COLOR / 255, COLOR.astype(np.int64), COLOR.astype(np.float32)):
        np.testing.assert_array_equal(convert_to_images(pixels[None])[0], COLOR)
    for pixels in (COLOR / 127.5 - 1, COLOR / 2.5, COLOR * 257.0):
        with pytest.raises(UserError, match="Rescale"):
            convert_to_images(pixels[None])
    with pytest.raises(UserError, match="float32 values have no fixed range"):
        SAME_SIZE(save_image(tmp_path / "a.tif", np.float32(GRAY / 255)))


def test_center_resize_never_interpolates():
    pixels, preprocess = create_image(0, 7, 9), Preprocessing((5, 5, 3), "centre")
    np.testing.assert_array_equal(preprocess(pixels), pixels[1:6, 2:7])
    np.testing.assert_array_equal(preprocess(pixels.repeat(2, 0).repeat(2, 1)), pixels[1:6, 2:7])
    np.testing.assert_array_equal(preprocess(pixels[:3, :5]), pixels[[0, 1, 2, 2, 1], :5])
