"""The result of a comparison."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qcnn_jax.comparison.intervals import Interval

BETTER, WORSE, NOT_SIGNIFICANT = "better", "worse", "within the noise"
# The reasons for no verdict.
DIVERGED = "diverged"
BASELINE_DIVERGED = "baseline diverged"
OTHER_DATA = "other test data"
RATE_GRID = "needs --tune"
TOO_FEW_SEEDS = "too few seeds"
ONE_GROUP = "one test group"
ZERO_VARIANCE = "no spread to judge by"

MIN_SEEDS = 3


@dataclasses.dataclass(frozen=True)
class Row:
    """One variant of a `Comparison`, at one size. The first row of each size is its baseline.

    Attributes:
        variant: Its name.
        seeds: The number of its seeds, including diverged ones.
        validation: The mean validation metric with Student's interval, if there is that split.
        test: The mean test metric with Student's interval, unless every run diverged.
        difference: The test mean minus the baseline's, with an interval over seeds and test
            examples. Those of all rows hold together with 95% confidence.
        verdict: "better", "worse", "within the noise", "diverged", or why there is no verdict.
        width: Its `model.width`.
        parameters: Its parameter count.
        mismatch: The relative difference of that count from the baseline's, or of `multiply_adds`
            if those were matched.
        multiply_adds: The real multiply-adds for one image.
        images_per_second: The median training throughput, unless every run diverged.
        diverged_seeds: The seeds of its diverged runs, which the means omit.
        label: A short name, distinct among the rows of one size.
        size: Its entry of `sizes`, or None without that option.
        is_baseline: Whether the other rows of its size are compared with it.
        tuned: The value that `tune` selected for each key, in most folds if there are several.
        tuned_at_edge: The keys whose selected value is the smallest or largest candidate.
        executed_multiply_adds: The multiply-adds that its algorithms execute, if recorded.
    """

    variant: str
    seeds: int
    validation: Interval | None
    test: Interval | None
    difference: Interval | None
    verdict: str
    width: float
    parameters: int
    mismatch: float
    multiply_adds: int | None
    images_per_second: float | None
    diverged_seeds: tuple[int, ...] = ()
    label: str = ""
    size: float | None = None
    is_baseline: bool = False
    tuned: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tuned_at_edge: tuple[str, ...] = ()
    executed_multiply_adds: int | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare` or `compare_runs`.

    Attributes:
        metric: The task's metric, such as "accuracy".
        rows: A row for each variant.
        best: The variant with the best validation mean and no diverged run, if there is a choice.
        findings: The conclusions, as sentences.
        answer: The main conclusion, in one sentence.
        is_tuned: Whether every variant had the same search on validation data.
        match: "parameters" or "multiply_adds", if the widths were matched.
        folds: The number of cross-validation folds, or None for one test split.
    """

    metric: str
    rows: list[Row]
    best: str | None
    findings: list[str]
    answer: str = ""
    is_tuned: bool = False
    match: str | None = None
    folds: int | None = None

    def _repr_html_(self) -> str:
        """Returns the table for a notebook."""
        from qcnn_jax.comparison import tables  # It imports this module.

        return tables.format_html_table(self)
