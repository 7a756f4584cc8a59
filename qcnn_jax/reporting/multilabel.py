"""A multilabel classifier's results, class by class."""

from collections.abc import Sequence

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.reporting.class_scores import create_class_block
from qcnn_jax.reporting.examples import create_example, create_example_block, select_worst
from qcnn_jax.reporting.html import ReportSection, format_list

_MAX_LISTED_CLASSES = 5


def create_multilabel_section(
    test: Split,
    names: Sequence[str],
    logits: np.ndarray,
    targets: np.ndarray,
    class_metrics: tuple[np.ndarray, np.ndarray],
) -> ReportSection:
    """Takes (examples, classes) twice, and each class's average precision and F1 score."""
    precisions, f1_scores = class_metrics
    # Both comparisons are false for a missing target.
    is_positive, is_negative = targets == 1, targets == 0
    class_details = [
        f"· F1 {f1_score:.1%} · {count:,}"
        for f1_score, count in zip(f1_scores, is_positive.sum(0), strict=True)
    ]
    masks = {
        "false negatives": is_positive & (logits <= 0),
        "false positives": is_negative & (logits > 0),
    }
    is_wrong = masks["false negatives"] | masks["false positives"]
    masks["true positives"] = is_positive & ~is_wrong
    errors = np.where(is_wrong, abs(logits), 0).sum(1)
    wrong, examples = np.flatnonzero(is_wrong.any(1)), []
    for index in wrong[select_worst(test, errors[wrong])]:
        order = np.argsort(-abs(logits[index]), kind="stable")
        details = {
            label: format_list([names[x] for x in order[mask[index, order]]], _MAX_LISTED_CLASSES)
            for label, mask in masks.items()
            if mask[index].any()
        }
        examples.append(create_example(test, index, details))
    class_note = "The other figures are F1 at a probability of 0.5, and the number of positives."
    example_note = "The examples whose wrong predictions have the largest sum of absolute logits."
    return [
        create_class_block("Average precision", class_note, names, precisions, class_details),
        create_example_block("The worst errors", example_note, examples),
    ]
