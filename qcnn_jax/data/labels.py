"""Finding the classes of an array that has one label for each example."""

import collections
from typing import NamedTuple

import numpy as np

from qcnn_jax.data.input_arrays import check_values
from qcnn_jax.data.spec import IGNORED_LABEL
from qcnn_jax.errors import UserError, format_truncated_list

# With more examples than this, a distinct label on each indicates IDs or regression targets.
_MAX_SINGLETON_CLASSES = 100


class Classes(NamedTuple):
    """The label value and the name of each class, by class index."""

    values: np.ndarray
    names: np.ndarray


def convert_labels(array: np.ndarray, name: str) -> np.ma.MaskedArray:
    """Returns integers or strings, from a vector, a column or one-hot rows. A NaN is masked."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.ndim == 1 and array.dtype.kind in "SUT":
        return np.ma.MaskedArray(array.astype(str) if array.dtype.kind != "T" else array.tolist())
    check_values(array, name, allow_nan=True)
    values = np.nan_to_num(array)
    if array.ndim != 1 or array.dtype.kind == "c" or (values % 1).any():
        raise UserError(
            f"{name} of shape {array.shape} must hold one class for each example, as an integer "
            "or a name. For other targets, set task to regression, multilabel, rotation or "
            "segmentation."
        )
    return np.ma.MaskedArray(values.astype(np.int64), np.isnan(array))


def check_distinct_names(class_names: np.ndarray) -> None:
    """Raises `UserError` if a name occurs twice."""
    counts = collections.Counter(class_names.tolist())
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"class_names repeats {format_truncated_list(duplicates)}.")


def find_classes(labels: np.ndarray, class_names: np.ndarray | None) -> Classes:
    """Returns the classes that `class_names` lists, or else those of the training `labels`."""
    is_text = labels.dtype.kind == "U"
    if class_names is not None:
        check_distinct_names(class_names)
        return Classes(class_names if is_text else np.arange(len(class_names)), class_names)
    values = np.unique(labels)
    if not is_text and (values < 0).any() and values.tolist() != [-1, 1]:
        raise UserError(
            f"the training label at index {labels.argmin()} is {values[0]}, and a negative label "
            "usually marks an unlabeled example. Remove those examples, or number the classes "
            "from 0."
        )
    return Classes(values, values.astype(str))


def index_labels(labels: np.ma.MaskedArray, classes: Classes, name: str) -> np.ndarray:
    """Returns the class index of each label, or `IGNORED_LABEL` for a masked one."""
    class_indices = {value: index for index, value in enumerate(classes.values.tolist())}
    for row, label in enumerate(labels.tolist()):
        if label is not None and label not in class_indices:
            raise UserError(
                f"{name}[{row}] is the label {label!r}, but the classes are "
                f"{format_truncated_list(list(class_indices))}. Correct or remove such examples."
            )
    return np.array([class_indices.get(label, IGNORED_LABEL) for label in labels.tolist()])


def check_class_count(class_count: int, example_count: int) -> None:
    """Raises `UserError` for a single class, or for a class of its own on each example."""
    is_all_distinct = class_count == example_count and class_count > _MAX_SINGLETON_CLASSES
    if class_count < 2 or is_all_distinct:
        raise UserError(
            f"its {example_count:,} training examples have {class_count:,} distinct label(s), but "
            "classification needs two or more classes with several examples each."
        )
