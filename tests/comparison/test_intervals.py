"""The intervals against formulas, and their error rate and power by simulation."""

import numpy as np
import pytest
from scipy import stats

from qcnn_jax.comparison.intervals import (
    compute_difference_margin,
    compute_mean_interval,
    pool_folds,
)


@pytest.mark.parametrize("seed", range(5))
def test_intervals_over_seeds_match_textbook_formulas(seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(0, 1, 2 + seed), random.normal(1, 5, 7)
    variances = np.array([np.var(x, ddof=1) / len(x) for x in (a, b)])
    degrees = variances.sum() ** 2 / (variances**2 / [len(a) - 1, len(b) - 1]).sum()
    welch_margin = stats.t.ppf(0.975, degrees) * variances.sum() ** 0.5
    assert compute_difference_margin(a[:, None], b[:, None]) == pytest.approx(welch_margin)
    student = (np.mean(a), stats.t.ppf(0.975, len(a) - 1) * variances[0] ** 0.5)
    assert compute_mean_interval(a.tolist()) == pytest.approx(student)


def test_margin_without_seed_noise_is_that_of_paired_test():
    a, b = np.random.default_rng(0).normal(size=(2, 7))
    expected = stats.t.isf(0.025 / 3, 6) * np.std(a - b, ddof=1) / 7**0.5
    margin = compute_difference_margin(np.tile(a, (3, 1)), np.tile(b, (4, 1)), 3)
    assert margin == pytest.approx(expected)
    assert compute_mean_interval([0.1] * 3).margin == 0


def test_pooled_folds_have_equal_weight():
    folds = [np.array([1.0, 3.0]), np.array([5.0]), np.array([6.0, 8.0, 10.0, 8.0])]
    assert pool_folds(folds).mean() == pytest.approx(5)
    assert pool_folds(folds[:1]).tolist() == [1, 3]


def compute_verdict_rate(scores):
    """Returns the fraction of tables with a verdict, for (tables, variants, seeds, units)."""
    others = scores[:, 1:]
    baseline = np.broadcast_to(scores[:, :1], others.shape)
    margins = compute_difference_margin(others, baseline, others.shape[1])
    return (abs((others - baseline).mean((2, 3))) > margins).any(1).mean()


def simulate_accuracies(table_count, accuracies, seed_count, example_count):
    """An example's difficulty is 80% shared, 10% specific to a variant and 10% to a run.

    A large split is divided into blocks, as for a run's pseudo-values.
    """
    random, shape = np.random.default_rng(0), (table_count, len(accuracies), seed_count)
    difficulty = sum(
        share**0.5 * random.standard_normal((*sizes, example_count), np.float32)
        for share, sizes in [(0.8, (table_count, 1, 1)), (0.1, (*shape[:2], 1)), (0.1, shape)]
    )
    is_correct = difficulty < stats.norm.ppf(accuracies)[:, None, None]
    return is_correct.reshape(*shape, min(example_count, 100), -1).mean(-1)


@pytest.mark.parametrize("variant_count", [2, 20])
@pytest.mark.parametrize(("seed_count", "example_count"), [(3, 40), (10, 40), (5, 200)])
def test_equal_classifiers_rarely_get_false_verdict(variant_count, seed_count, example_count):
    accuracies = [0.85] * variant_count
    scores = simulate_accuracies(10_000 // variant_count, accuracies, seed_count, example_count)
    assert compute_verdict_rate(scores) <= 0.05


def test_seeds_alone_would_give_false_verdicts_on_40_examples():
    scores = simulate_accuracies(2000, [0.85] * 2, 10, 40)
    assert compute_verdict_rate(scores.mean(-1, keepdims=True)) > 0.25


@pytest.mark.parametrize("variant_count", [2, 8])
@pytest.mark.parametrize("group_count", [2, 3, 9])
@pytest.mark.parametrize("deviations", [(1, 0, 0), (0.3, 1, 0), (0, 0, 1), (1, 1, 1), (0, 1, 1)])
def test_few_groups_rarely_give_false_verdict(variant_count, group_count, deviations):
    """`deviations` are those of a run, of a variant on a group, and of a run on a group."""
    random, shape = np.random.default_rng(0), (8000 // variant_count, variant_count)
    axes = [(3, 1), (1, group_count), (3, group_count)]
    scores = sum(random.normal(0, x, shape + y) for x, y in zip(deviations, axes, strict=True))
    assert 0 < compute_verdict_rate(scores) <= 0.05


# The manual's table. A verdict on a gain in accuracy from 85% is given in about 80% of tables.
@pytest.mark.parametrize(
    ("example_count", "seed_count", "gain"),
    [
        *[(40, 3, 0.14), (400, 3, 0.042), (4000, 3, 0.014)],
        *[(40, 5, 0.11), (400, 5, 0.032), (4000, 5, 0.011)],
    ],
)
def test_documented_differences_are_found(example_count, seed_count, gain):
    scores = simulate_accuracies(300, [0.85, 0.85 + gain], seed_count, example_count)
    assert 0.75 < compute_verdict_rate(scores) < 0.85
