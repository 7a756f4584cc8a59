import errno
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

from qcnn_jax.data import TargetKind
from qcnn_jax.errors import UserError
from tests.data.images import (
    create_image,
    decode_path,
    encode_tiff,
    load_path,
    save_image,
    write_image_directory,
)
from tests.data.official_files import read_all


@pytest.fixture
def root(tmp_path):
    return write_image_directory(tmp_path / "data", {"a": 5, "b": 5})


def test_cache_is_reused_until_directory_changes(root, tmp_path, capsys):
    path = save_image(root / "a/x.bmp", create_image(1))

    def load_and_check(*, expect_decoding):
        dataset = load_path(root, cache_dir=tmp_path / "cache")
        assert ("Decoding" in capsys.readouterr().err) == expect_decoding
        return dataset

    first = load_and_check(expect_decoding=True)
    fingerprint, images = first.compute_fingerprint(), read_all(first.train)["inputs"]
    assert load_and_check(expect_decoding=False).compute_fingerprint() == fingerprint
    stat = path.stat()
    os.utime(save_image(path, create_image(2)), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load_and_check(expect_decoding=True).compute_fingerprint() != fingerprint
    path.rename(root / "b/x.bmp")
    load_and_check(expect_decoding=True)
    # An open dataset keeps its pixels, although the cache keeps only the newest version.
    np.testing.assert_array_equal(read_all(first.train)["inputs"], images)
    (pixel_path,) = tmp_path.glob("cache/**/*.pixels")
    pixel_path.write_bytes(b"truncated")
    load_and_check(expect_decoding=True)


def test_unreadable_images_are_named_and_can_be_skipped(root, capsys):
    expected = load_path(root)
    truncated = save_image(root / "a/bad.jpg", create_image(0, 200, 200))
    truncated.write_bytes(truncated.read_bytes()[:3000])
    (root / "b/empty.png").touch()
    (root / "b/huge.ppm").write_bytes(b"P6 50000 50000 255 ")
    (root / "b/link.png").symlink_to("missing.png")
    (root / "b/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    # The second load reads the cache.
    for _ in range(2):
        dataset = load_path(root, skip_unreadable=True)
        assert dataset.compute_fingerprint() == expected.compute_fingerprint()
        np.testing.assert_equal(read_all(dataset.train), read_all(expected.train))
        assert f"Skipped 5 unreadable image(s):\n  {truncated}" in capsys.readouterr().err
    message = (
        "(?s)5 unreadable.*bad.jpg: .*truncated.*empty.png: corrupt.*huge.ppm: too large"
        ".*link.png: No such file.*phone.HEIC.*data.skip_unreadable"
    )
    with pytest.raises(UserError, match=message):
        load_path(root)


def test_source_that_begins_with_many_errors_fails_early(root):
    for index in range(120):
        (root / f"a/-{index}.png").touch()
    with pytest.raises(UserError, match="begins with 100 unreadable"):
        load_path(root)
    assert len(decode_path(root, skip_unreadable=True).train) == 10


def test_class_without_readable_images_raises(root):
    for path in root.glob("b/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="Every training image of 'b' is unreadable"):
        load_path(root, skip_unreadable=True)


def test_read_only_cache_is_usable_only_when_complete(root, monkeypatch):
    fingerprint = load_path(root).compute_fingerprint()

    # File permissions would not restrict a root user.
    def deny_mkdir(path, *args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", deny_mkdir)
    assert load_path(root).compute_fingerprint() == fingerprint
    with pytest.raises(UserError, match="Read-only file system. Set data.cache_dir"):
        load_path(root, image_size=8)


def test_reading_works_without_madvise(root, monkeypatch):
    split = load_path(root).train
    expected = read_all(split)
    monkeypatch.delattr(mmap, "MADV_WILLNEED")
    np.testing.assert_equal(read_all(split), expected)


def write_tiff_files(root, **contents):
    for name, content in contents.items():
        (root / f"{name}.tif").write_bytes(content)
    return root


def encode_bands(band_count, dtype):
    values = np.broadcast_to(np.arange(1, band_count + 1, dtype=dtype), (6, 8, band_count))
    options = {"planarconfig": "contig"} if band_count > 1 else {}
    return encode_tiff(values, photometric="minisblack", **options)


@pytest.mark.parametrize(
    ("band_count", "dtype", "channels", "expected", "is_image"),
    [
        (1, "u1", 0, np.uint8([1, 1, 1]), True),
        (3, "u1", 0, np.uint8([1, 2, 3]), True),
        (4, "u1", 0, np.uint8([1, 2, 3, 4]), True),
        (2, "u1", 0, np.float32([1, 2]), True),
        (5, "u1", 3, np.uint8([1, 2, 3]), True),
        (1, "u2", 1, np.float32([1]) / 257, True),
        (5, "u2", 0, np.float32([1, 2, 3, 4, 5]) / 257, True),
        (1, "i2", 0, np.float32([1]), False),
        (5, "f4", 4, np.float32([1, 2, 3, 4]), False),
    ],
)
def test_cache_has_the_type_and_bands_of_its_images(
    tmp_path, band_count, dtype, channels, expected, is_image
):
    write_tiff_files(tmp_path, a=encode_bands(band_count, dtype))
    # The second load reads the cache.
    for _ in range(2):
        dataset = decode_path(tmp_path, TargetKind.NONE, channels=channels)
        assert (dataset.train.inputs.dtype, dataset.is_image) == (expected.dtype, is_image)
        np.testing.assert_allclose(dataset.train.inputs[0][5, 7], expected, rtol=1e-6)


def test_one_16_bit_image_makes_the_cache_float(root):
    settings = {"image_size": (24, 36), "resize": "centre"}
    before = decode_path(root, **settings).train
    save_image(root / "b/last.png", np.full((24, 36), 300, np.uint16))
    after = decode_path(root, **settings).train
    np.testing.assert_array_equal(after.inputs[:10], before.inputs[:])
    np.testing.assert_allclose(after.inputs[10], 300 / 257, rtol=1e-6)
    assert set(before.digests) < set(after.digests)
    assert decode_path(root, format_version=2, **settings).train.inputs[10].max() == 1


@pytest.mark.parametrize(
    ("first", "second", "channels", "message"),
    [
        ((1, "u2"), (1, "f4"), 0, "a.tif has unsigned integer pixels, but .*b.tif has 1 band"),
        ((3, "u1"), (4, "u1"), 0, "b.tif has 4 band.*set data.channels"),
        ((3, "u1"), (4, "u1"), 4, "b.tif has 4 band"),
        ((6, "f4"), (5, "f4"), 0, "a.tif has 6 band.*b.tif has 5 band"),
    ],
)
def test_ambiguous_mix_is_refused(tmp_path, first, second, channels, message):
    write_tiff_files(tmp_path, a=encode_bands(*first), b=encode_bands(*second))
    with pytest.raises(UserError, match=message):
        decode_path(tmp_path, TargetKind.NONE, channels=channels, skip_unreadable=True)


def test_compositing_is_logged(root, capsys):
    save_image(root / "a/alpha.png", np.full((24, 36, 4), 9, np.uint8))
    assert decode_path(root).input_shape[2] == 3
    assert "Composited 1 image(s)" in capsys.readouterr().err


def test_crop_is_refused_only_if_it_discards_most_of_every_image(tmp_path):
    save_image(tmp_path / "wide.png", create_image(0, 10, 40))
    with pytest.raises(UserError, match="data.resize=crop would discard 75%"):
        decode_path(tmp_path, TargetKind.NONE)
    save_image(tmp_path / "half.png", create_image(0, 10, 20))
    assert len(decode_path(tmp_path, TargetKind.NONE).train) == 2
