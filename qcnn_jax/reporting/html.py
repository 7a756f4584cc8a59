"""Rendering the page templates. Every value is escaped, so users' text stays text."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jinja2
import numpy as np

from qcnn_jax.data.image_io import to_pillow

# In the head of every page that we write.
PAGE_MARKER = '<meta name="generator" content="qcnn-jax">'
# The metrics that are shown as percentages.
FRACTION_METRICS = frozenset(
    {"accuracy", "balanced_accuracy", "macro_f1", "mean_average_precision", "mean_iou"}
)


class ReportBlock(NamedTuple):
    """A heading and its content in a run's report.

    Attributes:
        title: The heading.
        note: How to read the content.
        macro: The macro of `templates/macros.html` that renders `content`.
        content: The argument of that macro.
    """

    title: str
    note: str
    macro: Literal["render_charts", "render_class_scores", "render_confusions", "render_examples"]
    content: Any


# A task's part of a run's report.
type ReportSection = list[ReportBlock]


def escape_unprintable(text: object) -> str:
    """Escapes control characters, and the bytes of a file name that are not text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_number(value: object) -> str:
    """Formats a count in full, and a measurement to about four digits."""
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return "NaN"
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int | np.integer) else escape_unprintable(value)


def format_list(items: Sequence[object] | np.ndarray, max_count: int = 8) -> str:
    """Formats the first `max_count` numbers or names, and counts the others."""
    text = ", ".join(map(format_number, items[:max_count]))
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes uint8 (height, width, channels)."""
    to_pillow(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def create_mosaic(grid: np.ndarray) -> np.ndarray:
    """Lays out (rows, columns, height, width, channels) as one image, with white borders."""
    framed = np.pad(grid, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    return np.concatenate(np.concatenate(framed, axis=1), axis=1)


def _encode_data_uri(pixels: np.ndarray) -> str:
    return f"data:image/png;base64,{base64.b64encode(encode_png(pixels)).decode()}"


def _format_path(points: np.ndarray, width: int, height: int) -> str:
    """Returns SVG path data for points on the unit square. A NaN interrupts the line."""
    commands, is_connected = [], False
    for x, y in (points * (width, -height)).tolist():
        if is_finite := math.isfinite(x + y):
            # "h0" draws a point that has no neighbor.
            commands.append(f"L{x:.1f} {y:.1f}" if is_connected else f"M{x:.1f} {y:.1f}h0")
        is_connected = is_finite
    return "".join(commands)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("qcnn_jax.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "number": format_number,
    "printable": escape_unprintable,
    "percent": "{:.2%}".format,
    "data_uri": _encode_data_uri,
    "svg_path": _format_path,
}


def render_page(template: str, **values: Any) -> bytes:
    """Returns a self-contained page."""
    return _TEMPLATES.get_template(template).render(values).encode(errors="backslashreplace")
