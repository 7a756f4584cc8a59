"""One score for each class, as a list of bars."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcnn_jax.reporting.html import ReportBlock


class ClassScores(NamedTuple):
    """The name, score and details of each class, worst first, and the classes without a score."""

    scores: list[tuple[str, float, str]]
    untested_names: list[str]


def create_class_block(
    metric: str, note: str, names: Sequence[str], scores: np.ndarray, details: Sequence[str]
) -> ReportBlock:
    """Takes each class's score from 0 to 1, or NaN if the test split does not determine one."""
    is_tested = ~np.isnan(scores)
    order = [index for index in np.argsort(scores, kind="stable") if is_tested[index]]
    content = ClassScores(
        [(names[index], scores[index].item(), details[index]) for index in order],
        [names[index] for index in np.flatnonzero(~is_tested).tolist()],
    )
    return ReportBlock(f"{metric} by class, worst first", note, "render_class_scores", content)


def divide_counts(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Returns the ratios, with NaN where a denominator is 0."""
    return numerators / np.where(denominators > 0, denominators, np.nan)
