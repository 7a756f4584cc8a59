import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from qcnn_jax import ops
from qcnn_jax.config import validate_config
from qcnn_jax.data import DataSpec, TargetKind
from qcnn_jax.data.augmentation import Augmentation, scale_pixels
from qcnn_jax.data.spec import Scaling
from tests.data.images import create_image

IMAGE = create_image(0, 6, 9)
IDENTITY = Scaling((0.0,), (1.0,))


def augment(inputs, targets, spec, kind=TargetKind.CLASS, **settings):
    config = validate_config({"augment": settings, "data": {"vectors": "rotate" in settings}})
    keys = ops.example_keys(jax.random.key(0), 200)
    batch = (np.stack([x] * 200) for x in (inputs, targets))
    return map(np.asarray, jax.jit(Augmentation(config, spec, kind))(*batch, keys))


def sample_augmentations(image=IMAGE, **settings):
    """Returns the results on the scale of `image`."""
    spec = DataSpec(image.shape, input_scaling=IDENTITY)
    return next(augment(image, 0, spec, **settings))


def get_distinct(images):
    return {image.tobytes() for image in images}


def test_scale_pixels_maps_to_range():
    assert scale_pixels(np.uint8([0, 51, 255]), (-1, 1)).tolist() == pytest.approx([-1, -0.6, 1])


def test_flips_and_shifts_produce_all_expected_images():
    assert get_distinct(sample_augmentations()) == get_distinct([IMAGE])
    assert get_distinct(sample_augmentations(flip=True)) == get_distinct([IMAGE, IMAGE[:, ::-1]])
    assert get_distinct(sample_augmentations(flip_vertical=True)) == get_distinct(
        [IMAGE, IMAGE[::-1]]
    )
    padded = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)], "reflect")
    assert get_distinct(sample_augmentations(shift=1)) == get_distinct(
        padded[i : i + 6, j : j + 9] for i, j in np.ndindex(3, 3)
    )


def test_crops_stay_in_bounds_and_span_area_range():
    # Each pixel holds its coordinates, so a crop encodes its source box.
    crops = sample_augmentations(
        np.dstack([*np.indices((40, 60)), np.full((40, 60), 200)]).astype(np.uint8), crop=0.6
    )
    np.testing.assert_allclose(crops[..., 2], 200, atol=1e-3)
    height, width = (crops[:, 25, 35, :2] - crops[:, 15, 25, :2]).T / 10
    assert (height * width > 0.4 - 1e-3).all()
    assert ((height * width).min(), (height * width).max()) == pytest.approx((0.4, 1), abs=0.03)
    assert np.abs(np.log(height / width)).max() == pytest.approx(np.log(4 / 3), abs=0.02)


def test_color_jitter_preserves_gray_and_pixel_range():
    grays = sample_augmentations(np.full((6, 9, 3), 100, np.uint8), colour_jitter=0.3)
    assert (grays.min(), grays.max()) == pytest.approx((70, 130), abs=2)
    assert np.ptp(grays, axis=(1, 2, 3)).max() < 1e-3
    colors = sample_augmentations(colour_jitter=0.9)
    assert (colors.min(), colors.max(), len(get_distinct(colors))) == (0, 255, 200)


@pytest.mark.parametrize("space", [(11,), (7, 9), (5, 6, 7)])
@pytest.mark.parametrize("fill", ["reflect", "black"])
def test_masks_move_with_their_inputs(space, fill):
    mask = np.arange(np.prod(space), dtype=np.int32).reshape(space)
    spec = DataSpec((*space, 1), input_scaling=IDENTITY, has_dense_targets=True)
    settings = {"flip": True, "flip_vertical": True, "shift": 2, "fill": fill}
    inputs, masks = augment(mask[..., None] + 1.0, mask, spec, TargetKind.MASK, **settings)
    # Black padding is 0 in the inputs, and the ignored label -1 in the masks.
    np.testing.assert_array_equal(inputs[..., 0] - 1, masks)
    assert len(get_distinct(masks)) >= 5 * len(space)


def test_crop_takes_nearest_target_and_does_not_spread_nan():
    grid = np.dstack(np.indices((12, 20))).astype(np.float32)
    targets = grid.copy()
    targets[6, 10] = np.nan
    spec = DataSpec(grid.shape, input_scaling=IDENTITY, has_dense_targets=True)
    inputs, cropped = augment(grid, targets, spec, TargetKind.VALUES, crop=0.6)
    assert 0.4 < np.nanmax(abs(inputs - cropped)) <= 0.501
    assert 0 < np.isnan(cropped[..., 0]).sum((1, 2)).max() <= 4


def test_rotation_keeps_vectors_fixed_in_world_frame():
    vectors = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    pose = Rotation.random(rng=1)
    spec = DataSpec(vectors.shape, is_image=False, input_scaling=IDENTITY)
    target = pose.as_quat(scalar_first=True)
    inputs, targets = augment(vectors, target, spec, TargetKind.ROTATION, rotate=True)
    matrices = Rotation.from_quat(targets, scalar_first=True).as_matrix()
    world = np.einsum("nij,nvj->nvi", matrices, inputs.reshape(200, -1, 3))
    np.testing.assert_allclose(world - pose.apply(vectors.reshape(-1, 3)), 0, atol=1e-5)
    assert abs(matrices.mean(0)).max() < 0.15


def test_signals_are_not_reversed_and_target_images_keep_matching_colors():
    signal = IMAGE[0]
    assert get_distinct(sample_augmentations(signal, flip=True)) == get_distinct([signal])
    spec = DataSpec(IMAGE.shape, input_scaling=IDENTITY, has_dense_targets=True)
    inputs, targets = augment(IMAGE, IMAGE, spec, TargetKind.VALUES, colour_jitter=0.5)
    np.testing.assert_array_equal(inputs, targets)


def test_shift_beyond_the_length_is_skipped():
    assert get_distinct(sample_augmentations(shift=6)) == get_distinct([IMAGE])


def test_scale_and_noise_have_their_strengths():
    ones = np.ones((50, 2), np.float32)
    scaled = sample_augmentations(ones, scale=0.2)
    assert (scaled.min(), scaled.max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert np.ptp(scaled, axis=(1, 2)).max() == 0
    assert sample_augmentations(ones, noise=0.3).std((1, 2)).mean() == pytest.approx(0.3, abs=0.01)
