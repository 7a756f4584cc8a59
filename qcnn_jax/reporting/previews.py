"""Previews of one example of any rank and channel count, bounded in size and in its own unit."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qcnn_jax.reporting.charts import Chart
from qcnn_jax.reporting.html import format_list, format_number

_MAX_TRACE_CHANNELS = 9
_MAX_TRACE_POINTS = 160
_TRACE_WIDTH = 220
_MAX_IMAGE_SIZE = 256
# The short axis of an elongated image, such as a spectrogram, keeps this many positions.
_MIN_IMAGE_SIZE = 32
# A few outliers must not take up the whole range of brightness.
_CONTRAST_PERCENTILES = (0.5, 99.5)
_MISSING_COLOR = (255, 0, 255)


class Thumbnail(NamedTuple):
    """An 8-bit image, with a note on the channels and the values that it shows."""

    title: str
    pixels: np.ndarray
    note: str = ""


type Preview = str | Chart | Thumbnail


def select_evenly(count: int, max_count: int) -> np.ndarray:
    """Returns at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def create_preview(values: np.ndarray, title: str = "", *, is_image: bool = False) -> Preview:
    """Shows (*space, channels) as numbers, traces, an image or the middle slice of a volume."""
    if values.ndim == 1:
        return format_list(values, max_count=16)
    if values.ndim == 2:
        return create_traces({"value": values}, title)
    if values.ndim == 4:
        index = len(values) // 2
        values, title = values[index], f"{title} slice {index}".lstrip()
    return create_thumbnail(values, title, is_image=is_image)


def create_traces(signals: Mapping[str, np.ndarray], title: str = "") -> Chart:
    """Plots signals of one shape (length, channels), each channel in a row with its own range."""
    length, channel_count = next(iter(signals.values())).shape
    channels = select_evenly(channel_count, _MAX_TRACE_CHANNELS)
    rows: dict[str, list[np.ndarray]] = {name: [] for name in signals}
    y_ticks = []
    for row, channel in enumerate(channels):
        traces = np.array([signal[:, channel] for signal in signals.values()], float)
        low, high = _compute_range(traces, (0, 100))
        center = 1 - (row + 0.5) / len(channels)
        heights = center + 0.85 * (traces - (low + high) / 2) / (high - low or 1) / len(channels)
        for name, trace in zip(signals, heights, strict=True):
            indices = _select_extrema(trace)
            points = np.stack([(indices + 0.5) / length, trace[indices]], 1)
            rows[name] += [points, np.full((1, 2), np.nan)]
        y_ticks.append((center, f"{channel}: {_format_range(low, high)}"))
    x_ticks = [((index + 0.5) / length, f"{index:,}") for index in select_evenly(length, 2)]
    lines = {name: np.concatenate(points) for name, points in rows.items()}
    return Chart(title, lines, {}, x_ticks, y_ticks, (_TRACE_WIDTH, max(80, 22 * len(channels))))


def create_thumbnail(
    values: np.ndarray,
    title: str = "",
    *,
    is_image: bool = False,
    reference: np.ndarray | None = None,
) -> Thumbnail:
    """Shows up to three channels of (height, width, channels) as red, green and blue.

    All but 8-bit images are stretched to their range, or to that of `reference`. NaN is magenta.
    """
    channel_count = values.shape[-1]
    is_color = is_image and channel_count in (1, 3, 4)
    if is_color and values.dtype == np.uint8 and reference is None:
        return Thumbnail(title, subsample_image(values))
    channels = select_evenly(min(channel_count, 3) if is_color else channel_count, 3)
    values, reference = (
        subsample_image(x)[..., channels].astype(float)
        for x in (values, values if reference is None else reference)
    )
    # One range keeps an image's hues. Other channels may differ in their unit.
    planes = [reference] if is_color else np.moveaxis(reference, -1, 0)
    low, high = np.array([_compute_range(plane, _CONTRAST_PERCENTILES) for plane in planes]).T
    levels = np.nan_to_num((values - low) / np.where(high > low, high - low, 1)).clip(0, 1)
    pixels = (255 * levels).round().astype(np.uint8)[..., np.arange(3) % len(channels)]
    pixels[np.isnan(values).any(-1)] = _MISSING_COLOR
    note = _format_range(low.min(), high.max())
    if channel_count > 3:
        note += f" in channels {format_list(channels)}"
    return Thumbnail(title, pixels, note)


def subsample_image(values: np.ndarray) -> np.ndarray:
    """Strides over the first two axes, to the size of a thumbnail."""
    stride = math.ceil(max(values.shape[:2]) / _MAX_IMAGE_SIZE)
    rows, columns = (min(stride, max(size // _MIN_IMAGE_SIZE, 1)) for size in values.shape[:2])
    return values[::rows, ::columns]


def _select_extrema(trace: np.ndarray) -> np.ndarray:
    """Returns the indices of each interval's minimum and maximum, so that no peak is lost."""
    if len(trace) <= _MAX_TRACE_POINTS:
        return np.arange(len(trace))
    interval = math.ceil(2 * len(trace) / _MAX_TRACE_POINTS)
    padded = np.pad(trace, (0, -len(trace) % interval), constant_values=np.nan)
    intervals, starts = padded.reshape(-1, interval), np.arange(0, len(trace), interval)
    peaks = [np.nan_to_num(x, nan=-np.inf).argmax(1) for x in (intervals, -intervals)]
    return np.unique(starts + peaks)


def _compute_range(values: np.ndarray, percentiles: tuple[float, float]) -> tuple[float, float]:
    """Returns two percentiles of the finite values, or their extremes if those two are equal."""
    values = values[np.isfinite(values)]
    if not values.size:
        return math.nan, math.nan
    low, high = np.percentile(values, percentiles)
    return (low, high) if low < high else (values.min(), values.max())


def _format_range(low: float, high: float) -> str:
    if math.isnan(low):
        return "missing"
    ends = [format_number(x) if abs(x) >= 999 else f"{x:.3g}" for x in (low, high)]
    return ends[0] if low == high else " to ".join(ends)
