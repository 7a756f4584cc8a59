import numpy as np
import pytest

from qcnn_jax.data import Dataset, Split
from qcnn_jax.data.dataset import NO_DIGESTS
from qcnn_jax.data.splits import apply_splits
from qcnn_jax.errors import UserError
from tests.data.images import count_by_class, create_data_config


def create_split(digests, labels=None):
    """Returns a split without pixels. By default, even and odd digests are the two classes."""
    digests = np.array(digests, np.uint64)
    labels = np.array(digests % 2 if labels is None else labels, np.int32)
    return Split(np.empty((0, 1, 1, 1)), np.arange(len(digests)), labels, digests)


def create_dataset(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    names = tuple(f"class{label}" for label in range(len(class_sizes)))
    return Dataset(names, create_split(range(len(labels)), labels))


def split_dataset(source, pretrained=NO_DIGESTS, **settings):
    return apply_splits(source, create_data_config("", **settings), np.array(pretrained, np.uint64))


def split_supplied(*splits, **options):
    return split_dataset(Dataset(("even", "odd"), *map(create_split, splits)), **options)


def get_digests(dataset):
    return [
        set(split.digests.tolist()) for split in (dataset.train, dataset.validation, dataset.test)
    ]


def test_holdout_and_limits_keep_class_proportions():
    train = create_split(range(200), [0] * 150 + [1] * 50)
    source = Dataset(("a", "b"), train, test=create_split(range(200, 240)))
    dataset, limited = split_dataset(source), split_dataset(source, train_limit=40, test_limit=8)
    assert sorted([*dataset.train.rows, *dataset.validation.rows]) == list(range(200))
    assert count_by_class(dataset) == {"train": [135, 45], "validation": [15, 5], "test": [20, 20]}
    assert count_by_class(limited) == {"train": [30, 10], "validation": [6, 2], "test": [4, 4]}
    assert set(split_dataset(source, split_seed=1).validation.rows) != set(dataset.validation.rows)


@pytest.mark.parametrize("class_sizes", [(300, 4, 4), (3,) * 40, (500, 3, 2, 1), (3, 9, 27, 81)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"test_fraction": 0.9, "validation_fraction": 0.9},
        {"test_fraction": 0.001, "validation_fraction": 0.001, "split_seed": 1},
        {"test_fraction": 0.5, "validation_fraction": 0.3, "train_limit": 40, "test_limit": 40},
    ],
)
def test_class_with_three_examples_is_in_every_split(class_sizes, settings):
    counts = count_by_class(split_dataset(create_dataset(class_sizes), **settings))
    assert min(counts["train"]) >= 1
    for name in ("validation", "test"):
        assert np.array(counts[name])[np.array(class_sizes) >= 3].min() >= 1


def test_smallest_limit_keeps_one_example_per_class():
    dataset = split_dataset(create_dataset([300, 4, 4]), train_limit=3, test_limit=3)
    assert list(count_by_class(dataset).values()) == [[1, 1, 1]] * 3


def test_test_split_does_not_depend_on_validation_fraction():
    source = create_dataset([30, 3, 4])
    first, second = (
        split_dataset(source, test_fraction=0.8, validation_fraction=f) for f in (0, 0.5)
    )
    assert first.test.compute_fingerprint() == second.test.compute_fingerprint()


def test_untested_class_is_logged(capsys):
    split_dataset(create_dataset([30, 1, 30]))
    assert "test split has no example of 1 of the 3 classes: 'class1'" in capsys.readouterr().err


def test_overlaps_are_dropped_from_train_and_validation(capsys):
    dataset = split_supplied([0, 1, 2, 3, 4, 4], [3, 4, 5, 6, 7], [4, 7, 8])
    assert get_digests(dataset) == [{0, 1, 2, 3}, {5, 6}, {4, 7, 8}]
    assert capsys.readouterr().err.splitlines() == [
        "Dropped 2 of the 6 training examples: they are also test examples.",
        "Dropped 2 of the 5 validation examples: they are also test examples.",
        "Dropped 1 of the 3 validation examples: they are also training examples.",
    ]


def test_emptied_validation_is_replaced(capsys):
    splits = range(20), [20, 21], [20, 21]
    dataset = split_supplied(*splits)
    train, validation, test = get_digests(dataset)
    assert (len(validation), train | validation, test) == (2, set(range(20)), {20, 21})
    assert "data.validation_fraction" not in dataset.unused_keys
    assert not split_supplied(*splits, validation_fraction=0).validation
    assert "the last checkpoint is the best" in capsys.readouterr().err


def test_pretrained_images_are_dropped_from_supplied_holdouts():
    dataset = split_supplied([0, 1, 2], [3, 4], [2, 5, 6], pretrained=[0, 2, 3, 5])
    assert get_digests(dataset) == [{0, 1, 2}, {4}, {6}]


def test_few_unseen_images_are_shared_by_validation_and_test():
    _, validation, test = get_digests(split_supplied(range(100), pretrained=range(96)))
    assert (len(validation), validation | test) == (2, {96, 97, 98, 99})


@pytest.mark.parametrize(
    ("splits", "pretrained", "message"),
    [
        ((range(9), [], range(9)), [], "No example of 'even', 'odd' is left to train on"),
        ((range(9), [], [9, 10]), range(11), "No example is left to test on"),
    ],
)
def test_exhausted_split_raises(splits, pretrained, message):
    with pytest.raises(UserError, match=message):
        split_supplied(*splits, pretrained=pretrained)


@pytest.mark.parametrize(
    ("validation", "test", "settings", "expected"),
    [
        ([], [], {}, []),
        ([20], [], {}, ["validation_fraction"]),
        ([], [21], {}, ["test_fraction"]),
        ([], [21], {"validation_fraction": 0}, ["test_fraction", "split_seed"]),
        ([20], [21], {"test_limit": 5}, ["validation_fraction", "test_fraction", "split_seed"]),
        ([20], [21], {"train_limit": 5}, ["validation_fraction", "test_fraction"]),
    ],
)
def test_unused_keys(validation, test, settings, expected):
    dataset = split_supplied(range(20), validation, test, **settings)
    assert set(dataset.unused_keys) == {f"data.{name}" for name in expected}
