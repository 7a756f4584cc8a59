"""An image's digest depends on its upright full-size pixels, and on nothing else."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from qcnn_jax.data.dataset import compute_digest
from tests.data.images import create_image, load_path, save_image, write_image_directory


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_copies_of_a_jpeg_have_one_digest(tmp_path, mode):
    write_image_directory(tmp_path, {"train": 3})
    # Large enough to be decoded at a reduced scale for training.
    image = Image.fromarray(create_image(0, 200, 300)).convert(mode)
    with Image.open(save_image(tmp_path / "test/plain.jpg", image)) as file:
        decoded = file.copy()
    save_image(tmp_path / "test/tagged.jpg", image, comment="tagged", dpi=(300, 300))
    save_image(tmp_path / "test/progressive.jpg", image, progressive=True)
    save_image(tmp_path / "test/optimized.jpg", image, optimize=True)
    save_image(tmp_path / "test/decoded.png", decoded)
    save_image(tmp_path / "test/opaque.png", decoded.convert("RGBA"))
    save_image(tmp_path / "test/rgb.bmp", decoded.convert("RGB"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "test/rotated.tif", np.rot90(decoded), exif=exif)

    expected = compute_digest(np.atleast_3d(decoded))
    assert load_path(tmp_path, labeled=False).test.digests.tolist() == [expected] * 8


def test_pixel_values_shape_and_alpha_change_digest():
    image = create_image(0, 4, 6)
    altered = image.copy()
    altered[3, 5, 2] ^= 1
    translucent = [np.dstack([image, np.full((4, 6), alpha, np.uint8)]) for alpha in (0, 254)]
    assert (
        len(set(map(compute_digest, [image, altered, image.reshape(6, 4, 3), *translucent]))) == 5
    )
