import csv
import dataclasses
import io

import numpy as np
import pytest
from scipy import stats

from qcnn_jax.comparison import findings, tables
from qcnn_jax.comparison.statistics import VariantResults, compare_variants
from qcnn_jax.comparison.tuning import Selection
from qcnn_jax.training.jackknife import PseudoValues

LOW, NEAR, HIGH = [0.50, 0.51, 0.52], [0.50, 0.53, 0.54], [0.70, 0.71, 0.73]


def create_variant(name, test, validation=None, data="same"):
    results = [{"test_accuracy": x, "parameters": 100, "images_per_second": 5.0} for x in test]
    for result, x in zip(results, validation or (), strict=False):
        result["validation_accuracy"] = x
    return VariantResults(name, results, 1.0, {"validation": {data}, "test": {data}})


def compare_accuracies(*variants, higher_is_better=True):
    return compare_variants(variants, "accuracy", higher_is_better=higher_is_better)


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (LOW, create_variant("b", HIGH), "better"),
        (HIGH, create_variant("b", LOW), "worse"),
        (LOW, create_variant("b", NEAR), "within the noise"),
        ([0.5] * 3, create_variant("b", [0.6] * 3), "no spread to judge by"),
        (LOW, create_variant("b", HIGH[:2]), "too few seeds"),
        (LOW[:1], create_variant("b", HIGH), "too few seeds"),
        (LOW, create_variant("b", HIGH, data="other"), "other test data"),
    ],
)
def test_verdicts(first, second, verdict):
    comparison = compare_accuracies(create_variant("a", first), second)
    assert [row.verdict for row in comparison.rows] == ["", verdict]
    assert verdict in tables.format_text(comparison)
    assert verdict.encode() in tables.format_page(comparison)


def test_best_variant_depends_only_on_validation():
    a, b = create_variant("a", LOW, validation=HIGH), create_variant("b", HIGH, validation=LOW)
    assert compare_accuracies(a, b).best == "a"
    assert compare_accuracies(a, b, higher_is_better=False).best == "b"
    assert "within the noise" in compare_accuracies(create_variant("a", HIGH, NEAR), b).findings[-1]
    assert compare_accuracies(a, b).findings[-1].endswith("but b is better on the test data.")
    assert compare_accuracies(a, create_variant("b", HIGH)).best is None
    assert compare_accuracies(a, create_variant("b", HIGH[:2], LOW)).best is None


def test_difference_intervals_are_corrected_for_variant_count():
    shifted = [x + 0.03 for x in LOW]
    variants = [create_variant("a", LOW, LOW), create_variant("b", shifted, shifted)]
    pair = compare_accuracies(*variants)
    assert (pair.rows[1].verdict, pair.findings[-1]) == ("better", "The best on validation is b.")
    table = compare_accuracies(*variants, *(create_variant(x, LOW, LOW) for x in "cdefgh"))
    margin = stats.t.isf(0.025 / 7, 4) * 0.01 * (2 / 3) ** 0.5
    assert table.rows[1].difference == pytest.approx((0.03, margin))
    assert table.rows[1].test == pair.rows[1].test
    assert table.rows[1].verdict == "within the noise"
    assert table.findings[-1].endswith("its lead over a is within the noise.")


@pytest.mark.parametrize(
    ("rival", "outcome"), [([0.1, 0.4, 0.9], "is within the noise"), ([0.6] * 3, "has no verdict")]
)
def test_lead_must_be_significant_over_every_variant(rival, outcome):
    scores = {"a": [0.8] * 3, "b": HIGH, "c": rival}
    comparison = compare_accuracies(*(create_variant(k, x, x) for k, x in scores.items()))
    assert f"is a, but its lead over c {outcome}" in comparison.findings[-1]


def create_paired_variant(name, scores, units_hash="same"):
    variant = create_variant(name, scores.mean(1).tolist(), scores.mean(1).tolist())
    return dataclasses.replace(variant, pseudo_values=PseudoValues(scores, units_hash))


def test_difference_that_rests_on_few_test_examples_is_within_noise():
    # Every seed of b gets 3 more of the 40 examples right, and each seed has one error of its own.
    first, second = np.ones((2, 3, 40))
    first[:, :3] = first[0, 3] = second[0, 4] = 0
    variants = [create_paired_variant("a", first), create_paired_variant("b", second)]
    paired = compare_accuracies(*variants)
    assert paired.rows[1].verdict == "within the noise"
    assert findings.SEEDS_ONLY not in paired.findings
    for other in (None, PseudoValues(second, "other groups")):
        unpaired = compare_accuracies(
            variants[0], dataclasses.replace(variants[1], pseudo_values=other)
        )
        assert unpaired.rows[1].verdict == "better"
        assert findings.SEEDS_ONLY in unpaired.findings
        assert "on these test examples" in unpaired.answer


def test_one_test_group_gives_no_verdict():
    a, b = (create_paired_variant(k, np.array(x)[:, None]) for k, x in [("a", LOW), ("b", HIGH)])
    comparison = compare_accuracies(a, b)
    assert (comparison.rows[1].verdict, comparison.rows[1].difference.margin) == (
        "one test group",
        None,
    )
    assert "--folds" in comparison.findings[0]


def test_equal_variants_rarely_get_false_verdict_or_lead():
    random, false_count = np.random.default_rng(0), 0
    for _ in range(200):
        noise = random.normal(size=(2, 1, 40)) + random.normal(size=(2, 3, 40))
        scores = (random.normal(size=40) + noise / 2 < 1).astype(float)
        comparison = compare_accuracies(*map(create_paired_variant, "ab", scores))
        is_false = comparison.rows[1].verdict in {"better", "worse"}
        assert is_false or ", but " in comparison.findings[-1]
        false_count += is_false
    assert 0 < false_count <= 0.05 * 200


def create_rate_variant(family, rate, scores):
    variant = create_variant(f"{family} {rate}", scores, scores)
    return dataclasses.replace(variant, family=family, learning_rate=rate)


def test_learning_rate_grid_gives_no_verdict_between_other_settings():
    variants = [
        create_rate_variant(family, rate, scores)
        for family in ("real", "quaternion")
        for rate, scores in [(1e-5, LOW), (0.01, HIGH)]
    ]
    comparison = compare_accuracies(*variants)
    assert [row.verdict for row in comparison.rows] == ["", "better", *["needs --tune"] * 2]
    assert comparison.rows[3].difference is None
    assert "no fair verdict" in comparison.answer
    expected = "quaternion 0.01 against real 0.01: within the noise."
    assert any(finding.endswith(expected) for finding in comparison.findings)

    uneven = compare_accuracies(variants[0], *variants[2:])
    assert [row.verdict for row in uneven.rows] == ["", *["needs --tune"] * 2]
    assert not any("each one's best" in finding for finding in uneven.findings)
    single_rates = compare_accuracies(variants[0], variants[3])
    assert any("also differ in their learning rates" in x for x in single_rates.findings)


def test_each_size_has_its_own_baseline_and_answer_joins_them():
    selection = Selection({"optimizer.learning_rate": [1, 2, 3]}, [{"optimizer.learning_rate": 2}])
    scores = {"real": (LOW, HIGH), "phm": (HIGH, LOW), "complex": (LOW, HIGH)}
    variants = [
        dataclasses.replace(
            create_paired_variant(
                f"model.algebra={name} size={size}", np.array(values[index])[:, None].repeat(9, 1)
            ),
            size=size,
            selection=selection,
        )
        for index, size in enumerate([0.5, 1.0])
        for name, values in scores.items()
    ]
    comparison = compare_variants(variants, "accuracy", higher_is_better=True, match="parameters")
    assert [(x.label, x.is_baseline) for x in comparison.rows] == [
        ("real", True),
        ("phm", False),
        ("complex", False),
    ] * 2
    assert comparison.answer == (
        "Tuned alike and at equal parameters, in test accuracy, phm at size 0.5 is better than "
        "real; complex at every size is within the noise of real; phm at size 1 is worse than real."
    )
    assert findings.NOT_TUNED not in comparison.findings


def add_diverged_runs(variant, *seeds):
    results = [*variant.results, *({"parameters": 100} for _ in seeds)]
    return dataclasses.replace(variant, results=results, diverged_seeds=seeds)


STABLE = create_variant("stable", LOW, LOW)
UNSTABLE = add_diverged_runs(create_variant("unstable", HIGH, HIGH), 3)
FAILED = add_diverged_runs(create_variant("failed", []), 0, 1, 2)


@pytest.mark.parametrize(
    ("variants", "verdicts", "best"),
    [
        ((STABLE, UNSTABLE, FAILED), ["", "diverged", "diverged"], "stable"),
        ((UNSTABLE, STABLE), ["diverged", "baseline diverged"], "stable"),
        ((FAILED, STABLE), ["diverged", "baseline diverged"], "stable"),
        ((FAILED, UNSTABLE), ["diverged", "diverged"], None),
        ((FAILED,), ["diverged"], None),
    ],
)
def test_diverged_runs_count_against_their_variant(variants, verdicts, best):
    comparison = compare_accuracies(*variants)
    assert [row.verdict for row in comparison.rows] == verdicts
    assert comparison.best == best
    assert not any(row.difference for row in comparison.rows)
    records = csv.DictReader(io.StringIO(tables.format_csv(comparison).decode()))
    for variant, record in zip(variants, records, strict=True):
        assert int(record["diverged"]) == len(variant.diverged_seeds)
        assert (record["test_mean"] == "") == (variant is FAILED)
    cell = "4 (1 diverged)" if UNSTABLE in variants else "3 (3 diverged)"
    assert cell in tables.format_text(comparison)
    assert cell.encode() in tables.format_page(comparison)


def test_variant_names_are_escaped():
    names = ['=cmd|"/c",x', "<script>\x1b[2J\n\udcff"]
    comparison = compare_accuracies(
        create_variant(names[0], LOW, LOW), create_variant(names[1], HIGH, HIGH)
    )
    rows = list(csv.DictReader(io.StringIO(tables.format_csv(comparison).decode())))
    assert [row["variant"] for row in rows] == [f"'{names[0]}", r"<script>\x1b[2J\n\udcff"]
    assert float(rows[1]["difference_mean"]) == pytest.approx(np.mean(HIGH) - np.mean(LOW))
    assert b"<script" not in tables.format_page(comparison)
    assert "\x1b" not in tables.format_text(comparison)
