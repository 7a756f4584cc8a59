"""The text of a comparison's table, which every format shares."""

import math

from qcnn_jax.comparison.findings import SEEDS_ONLY
from qcnn_jax.comparison.records import Comparison, Interval, Row
from qcnn_jax.config.command_line import format_value
from qcnn_jax.reporting.html import FRACTION_METRICS, escape_unprintable

_EDGE_MARK = "*"


def get_scale(comparison: Comparison) -> int:
    """Returns the factor that shows a fraction as a percentage, or 1 for another metric."""
    return 100 if comparison.metric in FRACTION_METRICS else 1


def format_metric(comparison: Comparison) -> str:
    """Names the metric, with its unit if that is percent."""
    name = escape_unprintable(comparison.metric).replace("_", " ")
    return f"{name} %" if comparison.metric in FRACTION_METRICS else name


def format_label(row: Row) -> str:
    """Returns the short name of a row's variant."""
    return escape_unprintable(row.label or row.variant)


def format_legend(comparison: Comparison) -> str:
    """Explains the intervals and the marks of the table."""
    has_sizes = any(row.size is not None for row in comparison.rows)
    noise = "seeds" if SEEDS_ONLY in comparison.findings else "seeds and test examples"
    legend = (
        "± is a 95% interval, which for a mean is over seeds. The difference is from the first row"
        f"{' of each size' if has_sizes else ''}, on test data, and its interval covers {noise}, "
        "corrected for the number of variants."
    )
    if comparison.folds:
        legend += f" Each seed is the mean of {comparison.folds} cross-validation folds."
    if any(row.tuned_at_edge for row in comparison.rows):
        legend += f" {_EDGE_MARK} marks a tuned value at the edge of its range."
    return legend


def format_cells(comparison: Comparison) -> list[dict[str, str]]:
    """Returns each row's text by heading, without the columns that are empty in every row."""
    rows = [_format_row(row, comparison) for row in comparison.rows]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [{heading: row[heading] for heading in headings} for row in rows]


def _format_row(row: Row, comparison: Comparison) -> dict[str, str]:
    metric = format_metric(comparison)
    tuned_keys = list(dict.fromkeys(key for other in comparison.rows for key in other.tuned))
    names = [key.rpartition(".")[2].replace("_", " ") for key in tuned_keys]
    # "name" or "width" alone would be ambiguous.
    is_ambiguous = len({*names}) < len(names) or {*names} & {"name", "width"}
    tuned_headings = dict(zip(tuned_keys, tuned_keys if is_ambiguous else names, strict=True))
    matched_heading = "multiply-adds" if comparison.match == "multiply_adds" else "parameters"
    cells = {
        "variant": format_label(row),
        "size": "" if row.size is None else f"{row.size:g}",
        **{heading: _format_tuned_value(row, key) for key, heading in tuned_headings.items()},
        "seeds": str(row.seeds),
        f"validation {metric}": _format_interval(row.validation, comparison),
        f"test {metric}": _format_interval(row.test, comparison),
        "difference": _format_interval(row.difference, comparison, "+"),
        "verdict": row.verdict,
        "width": f"{row.width:.4g}",
        "parameters": _format_count(row.parameters),
        "multiply-adds": _format_count(row.multiply_adds),
        "executed": _format_count(row.executed_multiply_adds),
        "examples/s": _format_count(row.images_per_second),
    }
    if row.diverged_seeds:
        cells["seeds"] += f" ({len(row.diverged_seeds)} diverged)"
    if not row.is_baseline and row is not comparison.rows[0]:
        cells[matched_heading] += f" ({row.mismatch:+.1%})"
    return cells


def _format_tuned_value(row: Row, key: str) -> str:
    if key not in row.tuned:
        return ""
    return escape_unprintable(format_value(row.tuned[key])) + _EDGE_MARK * (
        key in row.tuned_at_edge
    )


def _format_count(count: float | None) -> str:
    return "" if count is None else f"{count:,.0f}"


def _format_interval(interval: Interval | None, comparison: Comparison, sign: str = "") -> str:
    if interval is None:
        return ""
    scale = get_scale(comparison)
    # The first test mean keeps three significant digits, whatever the unit of the metric.
    baseline = abs(scale * next(row.test.value for row in comparison.rows if row.test))
    decimals = 2 - math.floor(math.log10(baseline)) if 0 < baseline < 1 else 2
    margin = "" if interval.margin is None else f" ± {scale * interval.margin:.{decimals}f}"
    return f"{scale * interval.value:{sign}.{decimals}f}{margin}"
