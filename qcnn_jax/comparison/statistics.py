"""The verdicts that the results of the variants support."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from qcnn_jax.comparison import findings, records
from qcnn_jax.comparison.intervals import Interval, compute_difference_margin, compute_mean_interval
from qcnn_jax.comparison.records import Comparison, Row
from qcnn_jax.comparison.tuning import Selection
from qcnn_jax.comparison.variants import shorten_names
from qcnn_jax.training.jackknife import PseudoValues


@dataclasses.dataclass(frozen=True, eq=False)
class VariantResults:
    """The results of runs that differ only in their seed.

    Attributes:
        results: Each seed's `result.json`, averaged over any folds. That of a diverged seed has no
            metrics.
        width: The variant's `model.width`.
        split_hashes: Hashes of its "validation" and its "test" data. One in common shows equality.
        diverged_seeds: The seeds of the runs that diverged.
        pseudo_values: Those of the test metric, of shape (seeds, units), if every run has some.
        size: Its entry of `sizes`.
        selection: What the search chose for it.
        learning_rate: Its `optimizer.learning_rate`, unless the search chose that.
        family: Equal for variants that differ only in `learning_rate`.
    """

    name: str
    results: Sequence[Mapping[str, Any]]
    width: float
    split_hashes: Mapping[str, set[str]]
    diverged_seeds: tuple[int, ...] = ()
    pseudo_values: PseudoValues | None = None
    size: float | None = None
    selection: Selection = dataclasses.field(default_factory=Selection)
    learning_rate: float | None = None
    family: str = ""

    def get_values(self, key: str) -> list[float]:
        """Returns the entry `key` of each result that has it."""
        return [result[key] for result in self.results if key in result]

    def get_count(self, key: str) -> int | None:
        """Returns an entry that is the same for every seed, if it is recorded."""
        return next(map(int, self.get_values(key)), None)

    def has_same_split(self, split: str, other: Self) -> bool:
        """Returns whether both were evaluated on the same examples."""
        return bool(self.split_hashes[split] & other.split_hashes[split])

    def has_same_units(self, other: Self) -> bool:
        """Returns whether both have pseudo-values that can be paired."""
        first, second = self.pseudo_values, other.pseudo_values
        return bool(first and second and first.units_hash == second.units_hash)


class _Judge(NamedTuple):
    """Gives verdicts on a test metric, whose `sign` is 1 if higher is better and else -1."""

    metric: str
    sign: int
    comparison_count: int

    def compare(
        self, variant: VariantResults, other: VariantResults
    ) -> tuple[Interval | None, str]:
        """Returns the difference of `variant` from `other`, and the verdict."""
        # The runs that did not diverge are a biased sample, so they support no difference.
        if variant.diverged_seeds:
            return None, records.DIVERGED
        if not variant.has_same_split("test", other):
            return None, records.OTHER_DATA
        if other.diverged_seeds:
            return None, records.BASELINE_DIVERGED
        if variant is other:
            return None, ""
        is_paired = variant.has_same_units(other)
        scores, other_scores = (self._get_scores(x, is_paired) for x in (variant, other))
        value = self.compute_mean(variant, "test") - self.compute_mean(other, "test")
        seed_count, margin = min(len(scores), len(other_scores)), None
        if seed_count > 1 and not (is_paired and scores.shape[1] == 1):
            margin = float(compute_difference_margin(scores, other_scores, self.comparison_count))
        if seed_count < records.MIN_SEEDS:
            verdict = records.TOO_FEW_SEEDS
        elif margin is None:
            verdict = records.ONE_GROUP
        elif abs(value) <= margin:
            verdict = records.NOT_SIGNIFICANT
        elif not margin:
            verdict = records.ZERO_VARIANCE
        else:
            verdict = records.BETTER if self.sign * value > 0 else records.WORSE
        return Interval(value, margin), verdict

    def compute_mean(self, variant: VariantResults, split: str) -> float:
        """Returns the mean of the metric over the seeds."""
        return statistics.fmean(variant.get_values(f"{split}_{self.metric}"))

    def rank(self, variants: Sequence[VariantResults]) -> list[VariantResults]:
        """Sorts those that never diverged, best first. It is empty without a shared validation."""
        stable = [variant for variant in variants if not variant.diverged_seeds]
        key = f"validation_{self.metric}"
        if not all(x.get_values(key) and x.has_same_split("validation", stable[0]) for x in stable):
            return []
        return sorted(stable, key=lambda x: -self.sign * self.compute_mean(x, "validation"))

    def _get_scores(self, variant: VariantResults, is_paired: bool) -> np.ndarray:
        if is_paired and variant.pseudo_values:
            return variant.pseudo_values.values
        return np.array(variant.get_values(f"test_{self.metric}"), float)[:, None]


def compare_variants(
    variants: Sequence[VariantResults],
    metric: str,
    *,
    higher_is_better: bool,
    match: str | None = None,
    folds: int | None = None,
) -> Comparison:
    """Compares each variant with the first of its size."""
    by_size: dict[float | None, list[VariantResults]] = {}
    for variant in variants:
        by_size.setdefault(variant.size, []).append(variant)
    judge = _Judge(metric, 1 if higher_is_better else -1, max(len(variants) - len(by_size), 1))
    rows, row_findings, caveats = [], [], []
    for peers in by_size.values():
        labels = shorten_names([x.name for x in peers], peers[0].size)
        peer_rows = [
            _create_row(x, label, peers, judge, match)
            for x, label in zip(peers, labels, strict=True)
        ]
        rows += peer_rows
        row_findings += findings.describe_rows(peer_rows, metric)
        row_findings += _compare_best_rates(peers, judge)
        caveats += _list_caveats(peers, peer_rows)
    best, best_findings = _select_best(variants, judge)
    is_tuned = all(variant.selection.values for variant in variants)
    sentences = list(dict.fromkeys(row_findings + caveats + best_findings))
    comparison = Comparison(metric, rows, best, sentences, "", is_tuned, match, folds)
    return dataclasses.replace(comparison, answer=findings.format_answer(comparison))


def _create_row(
    variant: VariantResults,
    label: str,
    peers: Sequence[VariantResults],
    judge: _Judge,
    match: str | None,
) -> Row:
    baseline = peers[0]
    difference, verdict = judge.compare(variant, baseline)
    if difference and _is_confounded(variant, baseline, peers):
        difference, verdict = None, records.RATE_GRID
    test = variant.get_values(f"test_{judge.metric}")
    validation = variant.get_values(f"validation_{judge.metric}")
    throughputs = variant.get_values("images_per_second")
    count, baseline_count = (x.results[0][match or "parameters"] for x in (variant, baseline))
    return Row(
        variant=variant.name,
        seeds=len(variant.results),
        validation=compute_mean_interval(validation) if validation else None,
        test=compute_mean_interval(test) if test else None,
        difference=difference,
        verdict=verdict,
        width=variant.width,
        parameters=variant.results[0]["parameters"],
        mismatch=count / baseline_count - 1,
        multiply_adds=variant.get_count("multiply_adds"),
        images_per_second=statistics.median(throughputs) if throughputs else None,
        diverged_seeds=variant.diverged_seeds,
        label=label,
        size=variant.size,
        is_baseline=variant is baseline,
        tuned=variant.selection.values,
        tuned_at_edge=variant.selection.edge_keys,
        executed_multiply_adds=variant.get_count("executed_multiply_adds"),
    )


def _is_confounded(
    variant: VariantResults, other: VariantResults, variants: Sequence[VariantResults]
) -> bool:
    """Returns whether the two differ in more than a learning rate, and one has several rates.

    The verdict would then measure how well an arbitrary rate suits each.
    """
    families = {variant.family, other.family}
    return len(families) > 1 and sum(x.family in families for x in variants) > len(families)


def _compare_best_rates(peers: Sequence[VariantResults], judge: _Judge) -> list[str]:
    """Compares the families of a grid of learning rates at each one's best on validation.

    These replace at least as many verdicts of the table, so the correction covers them.
    """
    families: dict[str, list[VariantResults]] = {}
    for variant in peers:
        families.setdefault(variant.family, []).append(variant)
    baseline_family, *others = families.values()
    rates = {x.learning_rate for x in baseline_family}
    if len(rates) < 2 or not (baseline_ranking := judge.rank(baseline_family)):
        return []
    sentences = []
    for family in others:
        if {x.learning_rate for x in family} == rates and (ranking := judge.rank(family)):
            best, baseline = ranking[0], baseline_ranking[0]
            _, verdict = judge.compare(best, baseline)
            sentences.append(findings.describe_best_rates(best.name, baseline.name, verdict))
    return sentences


def _list_caveats(peers: Sequence[VariantResults], rows: Sequence[Row]) -> list[str]:
    """Returns what limits the verdicts of one size."""
    baseline, caveats = peers[0], []
    for variant, row in zip(peers, rows, strict=True):
        caveats += variant.selection.describe(variant.name)
        if row.difference and not variant.has_same_units(baseline):
            caveats.append(findings.SEEDS_ONLY)
        is_other_family = variant.family != baseline.family
        if row.difference and is_other_family and variant.learning_rate != baseline.learning_rate:
            caveats.append(findings.describe_unequal_rates(variant.name, baseline.name))
    if len(peers) > 1 and not baseline.selection.values:
        caveats.append(findings.NOT_TUNED)
    return caveats


def _select_best(variants: Sequence[VariantResults], judge: _Judge) -> tuple[str | None, list[str]]:
    if len(variants) < 2 or min(len(x.results) for x in variants) < records.MIN_SEEDS:
        return None, []
    if all(variant.diverged_seeds for variant in variants):
        return None, ["No best is chosen, as every variant diverged."]
    if not (ranking := judge.rank(variants)):
        return None, ["No best is chosen, as the variants share no validation split."]
    best, *others = ranking
    finding = f"The best on validation is {best.name}"
    if len(ranking) < len(variants):
        finding += ", of the variants that never diverged"
    # The test data confirms a lead, so a false lead implies a false verdict and adds no risk.
    judge = judge._replace(comparison_count=len(variants) - 1)
    # A distant variant with a large variance can be a closer rival than the second.
    for other in others:
        _, verdict = judge.compare(best, other)
        if verdict == records.BETTER and _is_confounded(best, other, variants):
            verdict = records.RATE_GRID
        if verdict != records.BETTER:
            return best.name, [f"{finding}, but {findings.describe_lead(other.name, verdict)}."]
    return best.name, [f"{finding}."]
