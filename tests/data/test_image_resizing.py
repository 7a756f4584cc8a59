import numpy as np
import pytest
from PIL import Image

from qcnn_jax.data import DataRequest, Dataset, Split, TargetKind
from qcnn_jax.data.image_cache import preprocess_dataset
from qcnn_jax.data.image_resizing import (
    RESIZE_METHODS,
    resize_image,
    resize_measurements,
    resize_nearest,
    resize_values,
)
from qcnn_jax.errors import UserError
from tests.data.images import create_data_config, create_image

RNG = np.random.default_rng(0)
BANDS = RNG.normal(size=(5, 12, 18, 7)).astype(np.float32)


def preprocess(inputs, targets=None, kind=TargetKind.CLASS, is_image=False, version=None, **keys):
    split = Split.from_arrays(inputs, targets=targets, groups=np.array(list("abcde")))
    dataset = Dataset((), split.select([4, 0, 2]), test=split.select([3, 1]), is_image=is_image)
    request = DataRequest(kind, format_version=version)
    return preprocess_dataset(dataset, create_data_config("", "npz", **keys), request)[0]


def double_size(array):
    return array.repeat(2, 1).repeat(2, 2)


@pytest.mark.parametrize("method", RESIZE_METHODS)
@pytest.mark.parametrize("seed", range(8))
def test_masks_and_values_have_the_same_geometry(method, seed):
    height, width, *size = np.random.default_rng(seed).integers(5, 60, 4).tolist()
    coordinates = np.moveaxis(np.mgrid[:height, :width], 0, 2)
    nearest = resize_nearest(coordinates, size, method)
    assert (nearest.shape, nearest.dtype) == ((*size, 2), coordinates.dtype)
    error = np.abs(resize_values(coordinates.astype(np.float32), size, method) - nearest)
    # At the border, the interpolation's window is cut off.
    assert error[2:-2, 2:-2].max() < 0.65


@pytest.mark.parametrize("method", RESIZE_METHODS)
def test_float_values_match_8_bit_pixels(method):
    pixels = create_image(0) // 2 + 64
    expected = resize_image(Image.fromarray(pixels), (7, 9), method)
    actual = resize_values(pixels.astype(np.float32), (7, 9), method)
    np.testing.assert_allclose(actual, expected, atol=1.2)


@pytest.mark.parametrize("method", RESIZE_METHODS)
@pytest.mark.parametrize("size", [(5, 7), (20, 31)])
def test_missing_values_neither_spread_nor_vanish(method, size):
    values = np.where(BANDS[0] > 0.5, np.nan, BANDS[0])
    resized = resize_measurements(values, size, method)
    np.testing.assert_array_equal(np.isnan(resized), np.isnan(resize_nearest(values, size, method)))
    assert np.nanmax(resized) <= 0.5


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u2", "u1"])
def test_arrays_are_resized_without_quantizing(dtype):
    values = (BANDS * 20 + 100).astype(dtype)
    dataset = preprocess(double_size(values), image_size=(12, 18), resize="centre", channels=6)
    assert not dataset.is_image
    actual = dataset.train.read(np.arange(3))["inputs"]
    np.testing.assert_allclose(actual, values[[4, 0, 2], ..., :6], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        (TargetKind.MASK, RNG.choice([-5, 7, 2**40], (5, 12, 18))),
        (TargetKind.MASK, BANDS[..., 0] > 0),
        (TargetKind.VALUES, np.where(BANDS[..., :2] > 1, np.nan, BANDS[..., :2])),
        (TargetKind.VALUES, BANDS[..., 0]),
        (TargetKind.RAW, RNG.integers(9, size=(5, 12, 18, 2))),
    ],
)
def test_dense_targets_move_with_inputs(kind, targets):
    dataset = preprocess(
        double_size(BANDS), double_size(targets), kind, image_size=(10, 12), resize="centre"
    )
    batch = dataset.test.read(np.arange(2))
    np.testing.assert_array_equal(batch["inputs"], BANDS[[3, 1], 1:11, 3:15])
    np.testing.assert_array_equal(batch["targets"], targets[[3, 1], 1:11, 3:15])
    assert batch["targets"].dtype == targets.dtype


def test_other_targets_groups_and_digests_are_kept():
    targets = RNG.normal(size=(5, 3))
    original = preprocess(BANDS, targets, TargetKind.VALUES)
    resized = preprocess(BANDS, targets, TargetKind.VALUES, image_size=(4, 6))
    assert "data.resize" in original.unused_keys
    assert (resized.input_shape, resized.unused_keys) == ((4, 6, 7), {})
    assert resized.test.groups.tolist() == ["d", "b"]
    np.testing.assert_array_equal(resized.test.read(np.arange(2))["targets"], targets[[3, 1]])
    np.testing.assert_array_equal(resized.test.digests, original.test.digests)


def test_crop_that_discards_most_of_every_example_is_refused():
    strips = RNG.integers(256, size=(5, 128, 9, 1), dtype=np.uint8)
    with pytest.raises(
        UserError, match="discard 93% or more of every example, to fit 128x9 to 8x8"
    ):
        preprocess(strips, is_image=True, image_size=8)
    for settings in ({"resize": "centre"}, {"resize": "squash"}, {"version": 2}):
        assert preprocess(strips, is_image=True, image_size=8, **settings).input_shape == (8, 8, 1)


def test_more_channels_than_the_inputs_have_are_refused():
    with pytest.raises(UserError, match="data.channels is 4, but the inputs have 3"):
        preprocess(BANDS[..., :3], channels=4)


def test_other_spatial_ranks_pass_through():
    dataset = preprocess(BANDS[:, 0], image_size=4, channels=3)
    assert dataset.input_shape == (18, 7)
    assert set(dataset.unused_keys) == {"data.image_size", "data.resize", "data.channels"}
