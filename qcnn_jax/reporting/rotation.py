"""The angles between predicted and true rotations."""

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.reporting.charts import create_chart
from qcnn_jax.reporting.examples import (
    create_example,
    create_example_block,
    read_targets,
    select_worst,
)
from qcnn_jax.reporting.html import ReportBlock, ReportSection

_BIN_COUNT = 45
_NOTED_PERCENTILES = (50, 90, 99)


def create_rotation_section(test: Split, angles: np.ndarray) -> ReportSection:
    """Takes each test example's error in degrees."""
    # An undefined prediction counts as the largest possible error.
    degrees = np.nan_to_num(angles.astype(float), nan=180)
    counts, edges = np.histogram(degrees, _BIN_COUNT, (0, degrees.max() or 1))
    histogram = np.stack([edges.repeat(2), np.pad(counts.repeat(2), 1)], 1)
    percentiles = np.arange(101)
    quantiles = np.percentile(degrees, percentiles)
    cumulative = np.stack([np.append(0, quantiles), np.append(0, percentiles)], 1)
    charts = [
        create_chart("examples, by error in degrees", {"count": histogram}, {}),
        create_chart("percent of examples, up to an error in degrees", {"true": cumulative}, {}),
    ]
    note = ", ".join(f"{x}% are within {quantiles[x]:.3g}°" for x in _NOTED_PERCENTILES) + "."

    indices, examples = select_worst(test, degrees), []
    for index, target in zip(indices, read_targets(test, indices), strict=True):
        details = {"error": f"{angles[index]:.1f}°", "true": ", ".join(f"{x:.2f}" for x in target)}
        examples.append(create_example(test, index, details))
    return [
        ReportBlock("Distribution of the angle error", note, "render_charts", charts),
        create_example_block("The worst errors", "A rotation is (r, i, j, k).", examples),
    ]
