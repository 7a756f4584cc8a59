"""A comparison for a terminal, a notebook and a browser, and the files that it is saved as."""

import base64
import csv
import io
from typing import Any

from qcnn_jax.comparison.cells import format_cells, format_legend
from qcnn_jax.comparison.figure import FIGURE_MARKER, format_figure
from qcnn_jax.comparison.latex import LATEX_MARKER, format_latex
from qcnn_jax.comparison.statistics import Comparison, Row
from qcnn_jax.config.command_line import format_value
from qcnn_jax.reporting.html import PAGE_MARKER, escape_unprintable, render_page

CSV_MARKER = "variant,seeds,metric,"


def format_text(comparison: Comparison) -> str:
    """Returns aligned columns, then the findings."""
    cells = format_cells(comparison)
    table = [list(cells[0]), *(list(row.values()) for row in cells)]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = [
        "  ".join([name.ljust(first), *(x.rjust(n) for x, n in zip(rest, widths, strict=True))])
        for name, *rest in table
    ]
    sentences = map(escape_unprintable, _list_sentences(comparison))
    return "\n".join([*lines, "", format_legend(comparison), *sentences])


def format_html_table(comparison: Comparison) -> str:
    """Returns the answer, the table and the findings, as a fragment for a notebook."""
    return _render_template("comparison_table.html", comparison).decode()


def format_page(comparison: Comparison) -> bytes:
    """Returns the same as a page, with the figure."""
    figure = base64.b64encode(format_figure(comparison)).decode()
    return _render_template("comparison.html", comparison, figure=figure)


def _list_sentences(comparison: Comparison) -> list[str]:
    """Returns the answer, then the other findings."""
    return [x for x in dict.fromkeys([comparison.answer, *comparison.findings]) if x]


def _render_template(name: str, comparison: Comparison, **values: Any) -> bytes:
    return render_page(
        name,
        rows=comparison.rows,
        sentences=_list_sentences(comparison),
        cells=format_cells(comparison),
        legend=format_legend(comparison),
        **values,
    )


def _escape_cell(text: str) -> str:
    text = escape_unprintable(text)
    # A spreadsheet would evaluate text with such a first character as a formula.
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text


def _create_csv_record(row: Row, comparison: Comparison) -> dict[str, Any]:
    name, metric = _escape_cell(row.variant), _escape_cell(comparison.metric)
    record: dict[str, Any] = {"variant": name, "seeds": row.seeds, "metric": metric}
    for column in ("validation", "test", "difference"):
        interval = getattr(row, column)
        values = (interval.value, *interval.bounds) if interval else (None,) * 3
        record |= zip((f"{column}_{end}" for end in ("mean", "low", "high")), values, strict=True)
    record |= {"verdict": row.verdict, "best_on_validation": row.variant == comparison.best}
    rest = ("width", "parameters", "mismatch", "multiply_adds", "images_per_second")
    record |= {column: getattr(row, column) for column in rest}
    return record | {
        "diverged": len(row.diverged_seeds),
        "label": _escape_cell(row.label),
        "size": row.size,
        "tuned": _escape_cell(" ".join(f"{k}={format_value(x)}" for k, x in row.tuned.items())),
        "tuned_at_edge": " ".join(row.tuned_at_edge),
        "executed_multiply_adds": row.executed_multiply_adds,
    }


def format_csv(comparison: Comparison) -> bytes:
    """Returns a row for each variant and size, at full precision."""
    records = [_create_csv_record(row, comparison) for row in comparison.rows]
    writer = csv.DictWriter(text := io.StringIO(), records[0])
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


# A file's name -> its formatter, and the marker near the start of a file that we wrote.
OUTPUT_FILES = {
    "comparison.csv": (format_csv, CSV_MARKER),
    "comparison.html": (format_page, PAGE_MARKER),
    "comparison.tex": (format_latex, LATEX_MARKER),
    "comparison.svg": (format_figure, FIGURE_MARKER),
}
