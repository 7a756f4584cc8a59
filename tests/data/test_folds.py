import numpy as np
import pytest

from qcnn_jax.config import load_config, update_config
from qcnn_jax.data import DataRequest, Split, load_dataset
from qcnn_jax.data.dataset import NO_DIGESTS
from qcnn_jax.data.folds import assign_folds
from qcnn_jax.errors import UserError

X = np.random.default_rng(0).normal(size=(90, 5, 2))
Y = np.repeat([0, 1, 2], [48, 30, 12])


def load_fold(arrays, fold, fold_count=3):
    changes = {"data.folds": fold_count, "data.fold": fold}
    config = update_config(load_config("signals"), changes)
    return load_dataset(config.data, DataRequest(spatial_ranks=(1,), arrays=arrays))


def test_folds_are_stratified_and_test_each_example_once():
    datasets = [load_fold({"x": X, "y": Y}, fold) for fold in range(3)]
    assert sorted(np.concatenate([dataset.test.rows for dataset in datasets])) == list(range(90))
    for dataset in datasets:
        assert np.bincount(dataset.test.labels).tolist() == [16, 10, 4]
        assert len(dataset.validation) == 6
        assert sorted(np.concatenate([x.rows for x in dataset.splits.values()])) == list(range(90))
        assert "data.split_seed" not in dataset.unused_keys
        assert dataset.unused_keys["data.test_fraction"] == "data.folds is set"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("has_groups", [False, True])
def test_no_fold_shares_group_or_duplicate_between_splits(seed, has_groups):
    random = np.random.default_rng(seed)
    rows = random.integers(90, size=120)
    arrays = {"x": X[rows], "y": Y[rows]}
    if has_groups:
        arrays["groups"] = random.integers(9, size=120)
    datasets = [load_fold(arrays, fold) for fold in range(3)]
    assert sorted(np.concatenate([dataset.test.rows for dataset in datasets])) == list(range(120))
    for dataset in datasets:
        for field in ("digests", "groups") if has_groups else ("digests",):
            sets = [set(getattr(split, field)) for split in dataset.splits.values()]
            assert len(set.union(*sets)) == sum(map(len, sets))


def test_supplied_validation_and_test_splits_are_omitted():
    arrays = {"x_train": X, "y_train": Y}
    supplied = {"x_val": X + 1, "y_val": Y, "x_test": X + 2, "y_test": Y}
    expected = load_fold(arrays, 1).compute_fingerprint()
    assert load_fold(arrays | supplied, 1).compute_fingerprint() == expected


def test_pretrained_examples_and_only_example_of_class_are_never_tested():
    split = Split.from_arrays(X, np.r_[Y[:-1], 3])
    folds = assign_folds(split, 4, 0, split.digests[:5])
    assert np.flatnonzero(folds < 0).tolist() == [0, 1, 2, 3, 4, 89]
    assert np.bincount(folds[folds >= 0]).tolist() == [21] * 4
    assert (assign_folds(split, 4, 0, NO_DIGESTS) != assign_folds(split, 4, 1, NO_DIGESTS)).any()


@pytest.mark.parametrize(
    ("fold", "fold_count", "message"),
    [
        (3, 3, "data.fold=3 must be below data.folds=3"),
        (1, 0, "data.fold=1 must be below data.folds=0"),
        (0, 1, "data.folds must be 0, or from 2"),
        (0, 5, "5 folds are too many for the 4 group"),
    ],
)
def test_invalid_folds_raise(fold, fold_count, message):
    with pytest.raises(UserError, match=message):
        load_fold({"x": X, "y": Y, "groups": np.arange(90) % 4}, fold, fold_count)
