import re

import numpy as np
import pytest

from qcnn_jax.errors import UserError
from tests.data.images import load_path
from tests.data.official_files import assert_dataset_equal, read_all

X = np.random.default_rng(0).integers(256, size=(30, 8, 10, 3), dtype=np.uint8)
Y = np.arange(30) % 3


def load_arrays(directory, arrays, **settings):
    np.savez(directory / "data.npz", **arrays)
    return load_path(directory / "data.npz", "npz", **settings)


def test_supplied_splits_are_kept(tmp_path):
    arrays = {"x_train": X[:20], "y_train": Y[:20], "test_images": X[20:], "test_labels": Y[20:]}
    dataset = load_arrays(
        tmp_path, arrays | {"class_names": ["c", "a", "b"]}, validation_fraction=0
    )
    assert dataset.class_names == ("c", "a", "b")
    assert_dataset_equal(dataset, X, Y)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": X / 255, "labels": Y[:, None]},
        {"X": X.transpose(0, 3, 1, 2), "Y": np.eye(3)[Y]},
        {"x": X.astype(int), "y": Y.astype(str), "notes": np.arange(2)},
    ],
)
def test_equivalent_forms_have_same_fingerprint(tmp_path, arrays):
    assert (
        load_arrays(tmp_path, arrays).compute_fingerprint()
        == load_arrays(tmp_path, {"x": X, "y": Y}).compute_fingerprint()
    )


def test_labels_need_not_start_at_zero_and_images_are_resized(tmp_path):
    dataset = load_arrays(
        tmp_path,
        {"x": X[..., 0] // 16 + np.uint8(Y * 100)[:, None, None], "y": Y * 5 + 1},
        image_size=6,
    )
    assert (dataset.class_names, dataset.input_shape) == (("1", "6", "11"), (6, 6, 1))
    batch = read_all(dataset.train)
    np.testing.assert_array_equal(batch["inputs"][:, 0, 0, 0] // 100, batch["targets"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "needs the arrays x and y.*arr_0"),
        ({"x": X, "y": Y[1:]}, "differ in length"),
        ({"x": X.reshape(30, -1), "y": Y}, "x must have shape"),
        ({"x": X, "y": Y / 2}, "one class for each example"),
        ({"x": X, "y": Y + 1, "class_names": list("abc")}, r"y\[2\] is the label 3"),
        ({"x": X, "y": Y, "class_names": list("aba")}, "class_names repeats 'a'"),
        ({"x": X, "y": Y - 1}, "label at index 0 is -1"),
        ({"x": X, "y": Y - 1, "class_names": list("abc")}, r"y\[0\] is the label -1"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y * 0 - 1}, r"y_test\[0\] is the label -1"),
        ({"x": X, "y": Y.astype(str), "class_names": list("abc")}, "is the label '0'"),
        ({"x": X, "y": Y, "x_test": X}, "x_test has no matching labels.*or remove x_test"),
        ({"x": X, "y": Y, "test_data": X, "test_targets": Y}, "test_data looks like part of"),
        ({"x": X, "y": Y, "x_ood": X, "y_ood": Y}, "x_ood looks like part of a split"),
        ({"x": X, "y": Y, "x_test2": X, "y_test2": Y}, "x_test2 looks like part of a split"),
        ({"x": X, "y": Y, "x_train": X}, "x and x_train both hold"),
        ({"x": X, "y": Y * 0}, "1 distinct label"),
        ({"x": X, "y": Y.astype(object)}, r"y is corrupt or holds Python objects.*astype\(str\)"),
    ],
)
def test_ambiguous_arrays_raise(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        load_arrays(tmp_path, arrays)


@pytest.mark.parametrize(
    "keys",
    [("x_eval", "y_eval"), ("Xtest", "ytest"), ("testX", "testY"), ("held_out_x", "held_out_y")],
)
def test_other_split_names_supply_test_split(tmp_path, keys):
    arrays = {"x": X[:20], "y": Y[:20], keys[0]: X[20:], keys[1]: Y[20:]}
    assert_dataset_equal(load_arrays(tmp_path, arrays, validation_fraction=0), X, Y)


def test_class_names_order_string_labels(tmp_path):
    labels = np.array(["cat", "ant", "bee"])[Y]
    dataset = load_arrays(tmp_path, {"x": X, "y": labels, "class_names": ["cat", "ant", "bee"]})
    assert dataset.class_names == ("cat", "ant", "bee")
    np.testing.assert_array_equal(dataset.train.labels, Y[dataset.train.rows])


def test_signed_binary_labels_are_classes(tmp_path):
    assert load_arrays(tmp_path, {"x": X, "y": Y % 2 * 2 - 1}).class_names == ("-1", "1")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("key", "index"), [("x_test", (4, 2, 1, 7)), ("x", (11, 0, 3, 2))])
def test_non_finite_value_is_located(tmp_path, key, index, value):
    images = X.transpose(0, 3, 1, 2)
    arrays = {"x": images / 255, "y": Y / 1, "x_test": images / 255, "y_test": Y}
    arrays[key][index] = value
    with pytest.raises(UserError, match=re.escape(f"{key}{list(index)} is {value}")):
        load_arrays(tmp_path, arrays)


def test_truncated_file_raises(tmp_path):
    (tmp_path / "data.npz").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(UserError, match="Cannot use .*data.npz"):
        load_path(tmp_path, "npz")
