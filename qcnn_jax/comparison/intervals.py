"""Confidence intervals over seeds and over the sample of test examples."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval.

    Attributes:
        value: The estimate.
        margin: The interval's half-width, or None for a single seed or a single test group.
    """

    value: float
    margin: float | None

    @property
    def bounds(self) -> tuple[float | None, float | None]:
        """The lower and the upper end."""
        if self.margin is None:
            return None, None
        return self.value - self.margin, self.value + self.margin


def compute_mean_interval(values: Sequence[float]) -> Interval:
    """Returns the mean, with Student's interval."""
    margin = None
    if len(values) > 1:
        margin = float(_compute_student_margin(np.array(values), SIGNIFICANCE_LEVEL))
    return Interval(statistics.fmean(values), margin)


def compute_difference_margin(
    scores: np.ndarray, baseline: np.ndarray, comparison_count: int = 1
) -> np.ndarray:
    """Returns the half-width of the interval of `scores.mean() - baseline.mean()`.

    Welch's margin over seeds and the paired Student margin over test units add in quadrature.
    Pooling their degrees of freedom instead, by Satterthwaite's formula, gives far too many false
    verdicts with few groups.

    Args:
        scores: (..., seeds, units), with two seeds or more. One unit gives Welch's margin alone.
        baseline: The same for the same units, with any number of seeds.
        comparison_count: The number of differences that share the 5%, by Bonferroni's correction.
    """
    level = SIGNIFICANCE_LEVEL / comparison_count
    seed_means = (_remove_offset(x.mean(-1)) for x in (scores, baseline))
    seed_margin = _get_margin(stats.ttest_ind(*seed_means, axis=-1, equal_var=False), level)
    if scores.shape[-1] == 1:
        return seed_margin
    unit_margin = _compute_student_margin(scores.mean(-2) - baseline.mean(-2), level)
    # Both margins include the noise that is specific to one seed on one unit.
    shared_variance = _compute_residual_variance(scores) + _compute_residual_variance(baseline)
    overlap = stats.norm.isf(level / 2) ** 2 * shared_variance
    return np.sqrt(seed_margin**2 + np.maximum(unit_margin**2 - overlap, 0))


def pool_folds(pseudo_values: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the units of all folds, rescaled so that each fold has equal weight in their mean."""
    mean = np.mean([values.mean() for values in pseudo_values])
    mean_count = np.mean([len(values) for values in pseudo_values])
    return mean + np.concatenate([(x - mean) * mean_count / len(x) for x in pseudo_values])


def _compute_student_margin(values: np.ndarray, level: float) -> np.ndarray:
    return _get_margin(stats.ttest_1samp(_remove_offset(values), 0, axis=-1), level)


def _remove_offset(values: np.ndarray) -> np.ndarray:
    """Makes the variance of a constant sample exactly zero. No margin depends on an offset."""
    return values - values[..., :1]


def _get_margin(test: Any, level: float) -> np.ndarray:
    low, high = test.confidence_interval(1 - level)
    # SciPy's bounds are NaN for a variance of zero.
    return np.nan_to_num((high - low) / 2)


def _compute_residual_variance(scores: np.ndarray) -> np.ndarray:
    """Returns the part of the mean's variance that is due to the seed-by-unit interaction."""
    seed_count, unit_count = scores.shape[-2:]
    residuals = scores - scores.mean(-1, keepdims=True)
    return residuals.var(-2, ddof=1).sum(-1) / ((unit_count - 1) * unit_count * seed_count)
