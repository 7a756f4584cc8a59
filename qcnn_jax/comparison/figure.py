"""A comparison as a figure: the test metric against parameters and against multiply-adds."""

import io
import itertools
import warnings
from typing import Any

from qcnn_jax.comparison.cells import format_label, format_metric, get_scale
from qcnn_jax.comparison.statistics import Comparison, Row

FIGURE_MARKER = "<!-- A qcnn-jax comparison -->"
_AXIS_LABELS = {"parameters": "Parameters", "multiply_adds": "Multiply-adds per example"}
_MARKERS = "osD^vPX"
_MAX_LABEL_LENGTH = 40
_MAX_LEGEND_ENTRIES = 30
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Users' names are text, not formulas.
    "text.parse_math": False,
    # The viewer's fonts draw the text, so it may be in any script.
    "svg.fonttype": "none",
    # The same comparison gives the same bytes.
    "svg.hashsalt": "qcnn-jax",
}


def format_figure(comparison: Comparison) -> bytes:
    """Returns an SVG file with a line for each variant, through its sizes, with 95% intervals."""
    # Importing takes a second, which no other command should pay.
    from matplotlib import style
    from matplotlib.figure import Figure

    series: dict[str, list[Row]] = {}
    for row in comparison.rows:
        if row.test:
            series.setdefault(format_label(row), []).append(row)
    with style.context(["default", "petroff10", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(7, 2.8), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for panel, field in zip(panels, _AXIS_LABELS, strict=True):
            handles = _draw_panel(panel, field, list(series.values()), get_scale(comparison))
        panels[0].set_ylabel(f"Test {format_metric(comparison)}")
        if 0 < len(series) <= _MAX_LEGEND_ENTRIES:
            labels = [_format_legend_label(label, rows) for label, rows in series.items()]
            columns = 1 + (len(labels) - 1) // 12
            figure.legend(
                handles,
                labels,
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
                ncols=columns,
            )
        metadata = {"Date": None, "Creator": None}
        figure.savefig(
            buffer := io.StringIO(), format="svg", metadata=metadata, bbox_inches="tight"
        )
    declaration, _, body = buffer.getvalue().partition("\n")
    return f"{declaration}\n{FIGURE_MARKER}\n{body}".encode()


def _draw_panel(panel: Any, field: str, series: list[list[Row]], scale: int) -> list[Any]:
    """Plots each variant's rows against their `field`, and returns the handles for a legend."""
    from matplotlib import ticker

    handles = []
    counts: list[int] = []
    for rows, marker in zip(series, itertools.cycle(_MARKERS)):
        points = sorted(
            (getattr(row, field), scale * row.test.value, scale * (row.test.margin or 0))
            for row in rows
            if row.test and getattr(row, field)
        )
        x, y, margins = zip(*points, strict=True) if points else ((), (), ())
        handles.append(panel.errorbar(x, y, margins, marker=marker, ms=4, lw=1.2, capsize=3))
        counts += x
    panel.set_xlabel(_AXIS_LABELS[field])
    panel.grid(axis="y", color="0.9")
    if counts:
        panel.set_xscale("log")
        # A margin, or matched sizes would look far apart.
        panel.set_xlim(min(counts) / 1.6, max(counts) * 1.6)
        is_wide = max(counts) > 30 * min(counts)
        panel.xaxis.set_major_locator(ticker.LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
        panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        panel.xaxis.set_minor_formatter(ticker.NullFormatter())
    return handles


def _format_legend_label(label: str, rows: list[Row]) -> str:
    if len(label) > _MAX_LABEL_LENGTH:
        half = _MAX_LABEL_LENGTH // 2
        label = f"{label[:half]}…{label[-half:]}"
    return f"{label}, without its diverged runs" if any(x.diverged_seeds for x in rows) else label
