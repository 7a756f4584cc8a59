"""Charts, laid out on the unit square for a page to draw."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

_MAX_CURVE_POINTS = 400
_MAX_MARKED_POINTS = 30

type _Metrics = Sequence[Mapping[str, float]]
# The (count, 2) points of each series, by the CSS class that styles it.
type Series = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Chart:
    """Series and ticks, with positions from 0 to 1.

    Attributes:
        title: Its caption.
        lines: The series that are drawn as lines. A NaN interrupts a line.
        markers: The series that are drawn as points.
        x_ticks: The position and the label of each tick.
        y_ticks: Likewise.
        size: The width and the height of the plot area, in pixels.
        background: An RGB image of that size.
    """

    title: str
    lines: Series
    markers: Series
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    size: tuple[int, int] = (300, 185)
    background: np.ndarray | None = None


def create_axis(low: float, high: float) -> tuple[float, float, list[tuple[float, str]]]:
    """Widens a range to round numbers, and returns its start, its length and its ticks."""
    min_step = ((high - low) or abs(high) or 1) / 5
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    first = math.floor(low / step)
    count = max(math.ceil(high / step) - first, 1)
    ticks = [(index / count, f"{(first + index) * step:,.8g}") for index in range(count + 1)]
    return first * step, count * step, ticks


def create_chart(title: str, lines: Series, markers: Series, x_start: float | None = None) -> Chart:
    """Fits both axes to the series, which must have at least one point and only finite ones."""
    x, y = np.concatenate([*lines.values(), *markers.values()]).T
    left, width, x_ticks = create_axis(x.min() if x_start is None else x_start, x.max())
    bottom, height, y_ticks = create_axis(y.min(), y.max())
    lines, markers = (
        {name: (points - (left, bottom)) / (width, height) for name, points in series.items()}
        for series in (lines, markers)
    )
    return Chart(title, lines, markers, x_ticks, y_ticks)


def create_metric_charts(metrics: _Metrics) -> list[Chart]:
    """Returns a chart for each metric in the lines of `metrics.jsonl`, and the learning rate's."""
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for line in metrics:
        for key, value in line.items():
            split, _, name = ("train_" + key if key == "learning_rate" else key).partition("_")
            if split in ("train", "validation") and math.isfinite(value):
                curves.setdefault(name, {}).setdefault(split, []).append((line["step"], value))
    charts = []
    for name in sorted(curves, key=lambda name: name == "learning_rate"):
        lines = {split: _downsample_points(points) for split, points in curves[name].items()}
        markers = {split: x for split, x in lines.items() if len(x) <= _MAX_MARKED_POINTS}
        charts.append(create_chart(name.replace("_", " "), lines, markers, x_start=0))
    return charts


def _downsample_points(points: list[tuple[float, float]]) -> np.ndarray:
    bins = np.array_split(np.array(points), min(len(points), _MAX_CURVE_POINTS))
    return np.array([points_in_bin.mean(0) for points_in_bin in bins])
