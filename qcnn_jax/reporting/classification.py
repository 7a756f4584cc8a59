"""A classifier's errors, class by class."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.reporting.class_scores import create_class_block, divide_counts
from qcnn_jax.reporting.examples import create_example, create_example_block, select_worst
from qcnn_jax.reporting.html import ReportBlock, ReportSection

_MAX_MATRIX_CLASSES = 120
_MAX_CONFUSIONS = 10


class ConfusionMatrix(NamedTuple):
    """How often each class is predicted as each other one.

    Attributes:
        names: Its classes. Of very many, the most confused.
        entries: The nonzero ones: row, column, count, and fraction of the row's class.
        confusions: The most frequent ones: class, predicted class and count.
    """

    names: list[str]
    entries: list[tuple[int, int, int, float]]
    confusions: list[tuple[str, str, int]]


def create_classification_section(
    test: Split, names: Sequence[str], predicted_labels: np.ndarray, confidences: np.ndarray
) -> ReportSection:
    """Takes each test example's predicted class, and the score of that prediction."""
    labels, is_correct = test.labels, test.labels == predicted_labels
    totals = np.bincount(labels, minlength=len(names))
    accuracies = divide_counts(np.bincount(labels[is_correct], minlength=len(names)), totals)
    wrong, examples = np.flatnonzero(~is_correct), []
    for index in wrong[select_worst(test, confidences[wrong])]:
        details = {
            "true": names[labels[index]],
            "predicted": names[predicted_labels[index]],
            "score": f"{confidences[index]:.2f}",
        }
        examples.append(create_example(test, index, details))
    return [
        _create_confusion_block(names, labels, predicted_labels),
        create_class_block("Accuracy", "", names, accuracies, [f"of {n:,}" for n in totals]),
        create_example_block("The most confident misclassifications", "", examples),
    ]


def _create_confusion_block(
    names: Sequence[str], labels: np.ndarray, predicted_labels: np.ndarray
) -> ReportBlock:
    counts = collections.Counter(zip(labels.tolist(), predicted_labels.tolist(), strict=True))
    totals = np.bincount(labels).tolist()
    is_wrong = labels != predicted_labels
    confused_labels = np.concatenate([labels[is_wrong], predicted_labels[is_wrong]])
    error_counts = np.bincount(confused_labels, minlength=len(names))
    matrix_labels = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_MATRIX_CLASSES]).tolist()
    matrix_index = {label: index for index, label in enumerate(matrix_labels)}
    matrix = ConfusionMatrix(
        names=[names[label] for label in matrix_labels],
        entries=[
            (matrix_index[label], matrix_index[predicted], count, count / totals[label])
            for (label, predicted), count in counts.items()
            if label in matrix_index and predicted in matrix_index
        ],
        confusions=[
            (names[label], names[predicted], count)
            for (label, predicted), count in counts.most_common()
            if label != predicted
        ][:_MAX_CONFUSIONS],
    )
    note = (
        "A row is the true class, and a column the predicted class. Darker is a larger fraction of "
        "the row; hover over a cell for its count."
    )
    if len(matrix_labels) < len(names):
        note += f" It has the {len(matrix_labels)} most confused of {len(names):,} classes."
    return ReportBlock("Confusion matrix", note, "render_confusions", matrix)
