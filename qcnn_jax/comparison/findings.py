"""The conclusions of a comparison, as sentences."""

from collections.abc import Sequence

from qcnn_jax.comparison import records
from qcnn_jax.comparison.records import Comparison, Row
from qcnn_jax.errors import format_truncated_list

NOT_TUNED = (
    "The comparison was not tuned, so its settings may suit one variant more than another. "
    "--tune=optimizer.learning_rate=A,B,C gives each the same search."
)
SEEDS_ONLY = (
    "Some differences cover the seeds only, and may not hold for other test examples: their runs "
    "have no jackknife.npz that can be paired, as with an earlier release."
)
_MAX_LISTED_LABELS = 4
_VERDICT_SENTENCES = {
    records.BETTER: "{name} is better than {baseline} in test {metric}.",
    records.WORSE: "{name} is worse than {baseline} in test {metric}.",
    records.NOT_SIGNIFICANT: "The difference between {name} and {baseline} is within the noise.",
    records.BASELINE_DIVERGED: (
        "No verdict against {baseline}, which diverged. Put another variant first."
    ),
    records.OTHER_DATA: "{name} was not tested on the data of {baseline}, so they do not compare.",
    records.RATE_GRID: (
        "No verdict where the learning rate varies beside another key, since the baseline's rate "
        "may be its worst. Give the rates with --tune instead of --vary."
    ),
    records.TOO_FEW_SEEDS: (
        f"No verdict: that takes at least {records.MIN_SEEDS} seeds of each variant."
    ),
    records.ONE_GROUP: (
        "No verdict: one test group cannot show the variation between groups. Use --folds, or a "
        "larger data.test_fraction."
    ),
    records.ZERO_VARIANCE: "No verdict on {name}: its seeds all agree, as do those of {baseline}.",
}


def describe_rows(rows: Sequence[Row], metric: str) -> list[str]:
    """Returns a sentence on each divergence and each verdict among the rows of one size."""
    return [_describe_divergence(row) for row in rows if row.diverged_seeds] + [
        _VERDICT_SENTENCES[row.verdict].format(
            name=row.variant, baseline=rows[0].variant, metric=metric
        )
        for row in rows[1:]
        if not row.diverged_seeds
    ]


def _describe_divergence(row: Row) -> str:
    count, seeds = len(row.diverged_seeds), format_truncated_list(row.diverged_seeds, 10)
    finding = f"{row.variant} diverged in {count} of {row.seeds} runs (seed {seeds})"
    return f"{finding}, so it cannot be better or best." + (
        " Its means omit them." if row.test else ""
    )


def describe_best_rates(name: str, baseline: str, verdict: str) -> str:
    """Reports the verdict between two families, each at its best learning rate."""
    return f"At each one's best learning rate on validation, {name} against {baseline}: {verdict}."


def describe_unequal_rates(name: str, baseline: str) -> str:
    """Warns that a difference may be due to the learning rates alone."""
    return (
        f"{name} and {baseline} also differ in their learning rates, which --tune did not select. "
        "Those alone may explain a difference."
    )


def describe_lead(rival: str, verdict: str) -> str:
    """Returns why the best variant on validation has no confirmed lead over `rival`."""
    if verdict == records.NOT_SIGNIFICANT:
        return f"its lead over {rival} is {verdict}"
    if verdict == records.WORSE:
        return f"{rival} is better on the test data"
    return f"its lead over {rival} has no verdict ({verdict})"


def format_answer(comparison: Comparison) -> str:
    """Returns the verdicts and their conditions in one sentence."""
    baseline, rows = comparison.rows[0], [row for row in comparison.rows if not row.is_baseline]
    if not rows:
        return f"There is one variant, {baseline.label}, so there is no verdict."
    if any(row.verdict == records.RATE_GRID for row in rows):
        return "There is no fair verdict, since the learning rate was varied and not tuned."
    predicates = {
        records.BETTER: f"better than {baseline.label}",
        records.WORSE: f"worse than {baseline.label}",
        records.NOT_SIGNIFICANT: f"within the noise of {baseline.label}",
    }
    clauses = []
    for verdict in dict.fromkeys(row.verdict for row in rows):
        subjects = _list_subjects([row for row in rows if row.verdict == verdict], rows)
        is_plural = len(subjects) > 1
        subject = _join_words(subjects)
        if len(subjects) > _MAX_LISTED_LABELS:
            subject = f"{len(subjects)} variants"
        if verdict in predicates:
            clauses.append(f"{subject} {'are' if is_plural else 'is'} {predicates[verdict]}")
        else:
            clauses.append(f"{subject} {'have' if is_plural else 'has'} no verdict ({verdict})")
    conditions = ["Tuned alike" if comparison.is_tuned else "Without tuning"]
    if comparison.match:
        conditions.append(f"at equal {comparison.match.replace('_', '-')}")
    if SEEDS_ONLY in comparison.findings:
        conditions.append("on these test examples")
    metric = comparison.metric.replace("_", " ")
    return f"{_join_words(conditions)}, in test {metric}, {'; '.join(clauses)}."


def _list_subjects(selected: Sequence[Row], rows: Sequence[Row]) -> list[str]:
    """Names each label in `selected`, with its sizes if `rows` has sizes."""
    subjects = []
    for label in dict.fromkeys(row.label for row in selected):
        sizes = [f"{row.size:g}" for row in selected if row.label == label and row.size]
        if len(sizes) > 1 and len(sizes) == sum(row.label == label for row in rows):
            subjects.append(f"{label} at every size")
        else:
            subjects.append(f"{label} at size {_join_words(sizes)}" if sizes else label)
    return subjects


def _join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
