import itertools

import numpy as np
import pytest

from qcnn_jax.data import DataRequest, Split, load_dataset
from qcnn_jax.data.groups import compute_group_digests
from qcnn_jax.errors import UserError
from tests.data.arrays import create_signals, load_arrays
from tests.data.images import create_data_config


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("has_class_per_group", [False, True])
def test_no_group_is_divided_and_every_class_is_in_every_split(seed, has_class_per_group):
    random = np.random.default_rng(seed)
    group_count = random.integers(9, 60)
    groups = np.arange(group_count).repeat(random.integers(3, 12, group_count))
    y = (groups if has_class_per_group else np.arange(len(groups))) % 3
    arrays = {"x": create_signals(len(y), 2), "y": y, "groups": groups}
    splits = load_arrays(arrays, split_seed=seed).splits.values()
    assert sum(map(len, splits)) == len(y)
    assert [set(split.labels) for split in splits] == [{0, 1, 2}] * 3
    for first, second in itertools.combinations(splits, 2):
        assert set(groups[first.rows]).isdisjoint(groups[second.rows])


def test_holdout_has_its_fraction_and_follows_split_seed():
    arrays = {"x": create_signals(400, 2), "groups": np.arange(400) // 4}
    tests = [load_arrays(arrays, test_fraction=0.3, split_seed=seed).test for seed in (0, 1)]
    assert [len(test) for test in tests] == [120, 120]
    assert set(tests[0].groups) != set(tests[1].groups)


def test_duplicate_in_another_group_is_not_trained_on():
    x = create_signals(40, 2)
    x[::4] = x[0]
    loaded = load_arrays({"x": x, "groups": np.arange(40) // 4})
    for first, second in itertools.combinations(loaded.splits.values(), 2):
        assert set(first.digests).isdisjoint(second.digests)


def test_overlap_between_supplied_splits_is_reported(capsys):
    x, y = create_signals(40, 2), np.arange(40) % 2
    test = {"x_test": x[30:], "y_test": y[30:], "groups_test": np.arange(30, 40) // 4 * 1.0}
    load_arrays({"x": x[:30], "groups": np.arange(30) // 4} | test)
    assert "The train and test splits share 1 group(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"groups": np.zeros(20)}, "None of the 1 group"),
        ({"groups": np.zeros(19)}, "differ in length"),
        ({"groups": np.full(20, np.nan)}, r"groups\[0\] is nan"),
        ({"groups_test": np.zeros(20)}, "groups_test looks like part of a split"),
    ],
)
def test_unusable_groups_raise(arrays, message):
    with pytest.raises(UserError, match=message):
        load_arrays({"x": create_signals(20, 2)} | arrays)


def test_held_out_groups_are_named(capsys):
    test = load_arrays({"x": create_signals(40, 2), "groups": np.arange(40) // 4}).test
    assert f"groups as the test split: '{test.groups[0]}'." in capsys.readouterr().err


@pytest.mark.parametrize("seen_count", [7, 10])
def test_groups_that_trained_the_initial_weights_are_held_out_last(seen_count, capsys):
    arrays = {"x": create_signals(40, 2), "y": np.arange(40) % 2, "groups": np.arange(40) // 4}
    seen = Split.from_arrays(np.zeros((seen_count, 1)), groups=np.arange(seen_count).astype(str))
    request = DataRequest(spatial_ranks=(0,), arrays=arrays)
    loaded = load_dataset(create_data_config("", "npz"), request, compute_group_digests(seen))
    held_out = {*loaded.validation.groups, *loaded.test.groups}
    assert (len(held_out), held_out.isdisjoint(seen.groups)) == (2, seen_count == 7)
    assert ("may be optimistic" in capsys.readouterr().err) == (seen_count == 10)
