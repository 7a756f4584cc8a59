import chex
import numpy as np
import pytest

from qcnn_jax.config import validate_config
from qcnn_jax.data import TargetKind
from qcnn_jax.data.batches import get_training_batch
from qcnn_jax.errors import UserError
from tests.data.arrays import create_signals, load_arrays, read_targets

X = create_signals(30, 17, 5)
MASKS = np.random.default_rng(0).integers(3, size=(30, 17))


@pytest.mark.parametrize("shape", [(), (3,), (17, 3)])
def test_values_are_standardized_without_their_nans(shape):
    y = create_signals(30, *shape, seed=1) * 7 + 1e8
    y[4] = np.nan
    y.reshape(30, -1)[9, 0] = np.nan
    loaded = load_arrays({"x": X, "y": y}, TargetKind.VALUES)
    assert loaded.missing_target_count == np.isnan(y).sum()
    assert sum(map(len, loaded.splits.values())) == (29 if shape else 28)
    assert loaded.spec.has_dense_targets == (len(shape) == 2)
    train, axes = y[loaded.train.rows], tuple(range(max(len(shape), 1)))
    expected = (train - np.nanmean(train, axes)) / np.nanstd(train, axes)
    np.testing.assert_allclose(read_targets(loaded.train), expected, atol=1e-5)


def test_nan_label_is_left_out_and_counted():
    y = np.where(np.arange(30) < 4, np.nan, np.arange(30) % 2)
    loaded = load_arrays({"x": X, "y": y})
    assert (loaded.class_names, loaded.missing_target_count) == (("0", "1"), 4)
    assert min(split.rows.min() for split in loaded.splits.values()) == 4


@pytest.mark.parametrize(
    ("values", "settings", "names", "indices"),
    [
        ((0, 255, 255), {}, ("0", "255"), (0, 1, 1)),
        ((-1, 7, 3), {}, ("3", "7"), (-1, 1, 0)),
        ((0, 1, 255), {"ignore_label": 255}, ("0", "1"), (0, 1, -1)),
        ((np.nan, 1, 2), {}, ("1", "2"), (-1, 0, 1)),
    ],
)
def test_mask_values_become_class_indices(values, settings, names, indices):
    loaded = load_arrays({"x": X, "y": np.array(values)[MASKS]}, TargetKind.MASK, **settings)
    expected = np.array(indices)[MASKS[loaded.train.rows]]
    assert loaded.class_names == names
    np.testing.assert_array_equal(read_targets(loaded.train), expected)
    counts = np.bincount(expected[expected >= 0])
    assert loaded.spec.class_frequencies == pytest.approx(counts / counts.sum())


def test_mask_shape_decides_layout_and_patches_crop_both():
    x = np.stack([MASKS, X[..., 0]], axis=1)
    train = load_arrays({"x": x, "y": MASKS}, TargetKind.MASK, scaling="none").train
    config = validate_config({"train": {"patch_size": 5, "batch_size": 8}}).train
    batch = get_training_batch(train, config, 0, 0)
    assert batch["inputs"].shape == (8, 5, 2)
    np.testing.assert_array_equal(batch["inputs"][..., 0], batch["targets"])


def test_fingerprint_depends_on_targets():
    y = create_signals(30)
    first, second = (load_arrays({"x": X, "y": y}, TargetKind.VALUES) for y in (y, 2 * y))
    assert first.compute_fingerprint() != second.compute_fingerprint()
    assert first.test.compute_fingerprint() != second.test.compute_fingerprint()


@pytest.mark.parametrize(
    ("kind", "y", "message"),
    [
        (TargetKind.CLASS, X[:, 0, 0], "set task to regression"),
        (TargetKind.VALUES, X[:, :4], r"must be \(count,\), \(count, K\) or \(count, 17, K\)"),
        (TargetKind.VALUES, np.full(30, np.inf), r"y\[0\] is inf"),
        (TargetKind.VALUES, np.full(30, np.nan), "Every train target is NaN"),
        (TargetKind.VALUES, np.full(30, "a"), "y must hold numbers"),
        (TargetKind.INDICATORS, MASKS, r"y\[0, 0\] is 2, but must be 0 or 1"),
        (TargetKind.ROTATION, X[:, 0, :3], r"must be \(count, 4\)"),
        (TargetKind.ROTATION, np.ones((30, 4)), r"y\[0\] is .*a unit quaternion"),
        (TargetKind.MASK, MASKS[:, :9], r"must be \(count, 17\)"),
        (TargetKind.MASK, MASKS / 2, "must be an integer label"),
        (TargetKind.MASK, np.array([0, 1, 255])[MASKS], "set data.ignore_label=255"),
        (TargetKind.MASK, MASKS * 0, "1 distinct label"),
    ],
)
def test_targets_that_do_not_suit_the_task_raise(kind, y, message):
    with pytest.raises(UserError, match=message):
        load_arrays({"x": X, "y": y}, kind)


@pytest.mark.parametrize(("kind", "y"), [(TargetKind.MASK, 7 * MASKS), (TargetKind.VALUES, X + 9)])
def test_split_prepared_in_memory_reads_the_same(kind, y):
    train, indices = load_arrays({"x": 3 * X, "y": y}, kind).train, np.array([[5, 0], [2, 5]])
    chex.assert_trees_all_equal(
        train.prepare_in_memory().read(indices), train.read(indices), strict=True
    )
