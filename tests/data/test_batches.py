import numpy as np
import pytest

from qcnn_jax.config import validate_config
from qcnn_jax.data import Split
from qcnn_jax.data.batches import count_steps_per_epoch, get_training_batch


def create_numbered_split(count):
    return Split.from_arrays(np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1), np.zeros(count))


@pytest.mark.parametrize(
    ("seed", "epoch", "expected"),
    [
        (0, 0, [11, 4, 0, 2, 3, 7, 1, 6, 8, 10, 5, 9]),
        (0, 1, [8, 11, 5, 9, 4, 10, 1, 0, 3, 2, 6, 7]),
        (1, 0, [6, 2, 11, 9, 3, 7, 8, 1, 4, 0, 10, 5]),
    ],
)
def test_epoch_weights_each_example_once_in_pinned_order(seed, epoch, expected):
    config, split = validate_config({"train.batch_size": 5}).train, create_numbered_split(12)
    batches = [get_training_batch(split, config, seed, 3 * epoch + index) for index in range(3)]
    weighted = [batch["inputs"].ravel()[batch["weight"] == 1] for batch in batches]
    assert np.concatenate(weighted).tolist() == expected


def test_epoch_size_streams_complete_passes():
    config = validate_config({"train": {"batch_size": 7, "epoch_size": 10}}).train
    batches = [get_training_batch(create_numbered_split(3), config, 0, step) for step in range(6)]
    passes = np.concatenate([b["inputs"].ravel()[b["weight"] == 1] for b in batches]).reshape(14, 3)
    assert (np.sort(passes) == [0, 1, 2]).all()
    assert len(np.unique(passes, axis=0)) > 3


@pytest.mark.parametrize(("count", "epoch_size"), [(3, 10), (23, 0)])
def test_min_epoch_size_applies_only_to_smaller_split(count, epoch_size):
    split = create_numbered_split(count)
    actual, expected = (
        validate_config({"train": {"batch_size": 7, **settings}}).train
        for settings in ({"min_epoch_size": 10}, {"epoch_size": epoch_size})
    )
    assert count_steps_per_epoch(count, actual) == count_steps_per_epoch(count, expected)
    for step in range(5):
        np.testing.assert_equal(
            *(get_training_batch(split, c, 0, step) for c in (actual, expected))
        )


def test_patches_cover_every_offset():
    image = np.arange(20, dtype=np.uint8).reshape(1, 4, 5, 1)
    config = validate_config({"train": {"batch_size": 99, "patch_size": 3}}).train
    patches = get_training_batch(Split.from_arrays(image, np.zeros(1)), config, 0, 0)["inputs"]
    assert set(patches[:, 0, 0, 0]) == {0, 1, 2, 5, 6, 7}
    assert (patches - patches[:, :1, :1] == image[:, :3, :3]).all()
