"""Predicted against true values, in the unit of the targets."""

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.reporting.charts import Chart, create_chart
from qcnn_jax.reporting.examples import (
    Example,
    Predict,
    create_example,
    create_example_block,
    find_worst_slice,
    get_group,
    is_image_split,
    read_input,
    read_targets,
    select_by_rank,
    select_worst,
)
from qcnn_jax.reporting.html import ReportBlock, ReportSection, format_list
from qcnn_jax.reporting.previews import (
    Preview,
    create_preview,
    create_thumbnail,
    create_traces,
    select_evenly,
)

_MAX_SCATTER_POINTS = 256
_MAX_SCATTER_CHANNELS = 6
_MAX_LISTED_CHANNELS = 4


def create_regression_section(test: Split, losses: np.ndarray, predict: Predict) -> ReportSection:
    """Shows targets that are a number or a vector. Takes each test example's loss."""
    sample, worst = select_evenly(len(test), _MAX_SCATTER_POINTS), select_worst(test, losses)
    indices = np.union1d(sample, worst)
    targets = read_targets(test, indices).astype(float).reshape(len(indices), -1)
    predictions = predict(indices).astype(float).reshape(targets.shape)

    # The worst examples would bias the sample, so the charts omit those that are not part of it.
    pairs = np.stack([targets, predictions], -1)[np.searchsorted(indices, sample)]
    channel_count, charts = targets.shape[1], []
    for channel in select_evenly(channel_count, _MAX_SCATTER_CHANNELS):
        points = pairs[np.isfinite(pairs[:, channel]).all(1), channel]
        if len(points):
            charts.append(_create_scatter(f"y[{channel}]" if channel_count > 1 else "y", points))
    note = "The true value is on the horizontal axis, and an exact prediction is on the diagonal."
    if len(sample) < len(test):
        note += f" These are {len(sample)} evenly spaced examples of {len(test):,}."

    examples = []
    for index, row in zip(worst, np.searchsorted(indices, worst), strict=True):
        errors = np.nan_to_num(abs(predictions[row] - targets[row]), nan=-1)
        channels = np.sort(np.argsort(-errors, kind="stable")[:_MAX_LISTED_CHANNELS])
        details = {"worst channels": format_list(channels)} if len(channels) < channel_count else {}
        details["true"] = format_list(targets[row, channels])
        details["predicted"] = format_list(predictions[row, channels])
        examples.append(create_example(test, index, details))
    return [
        ReportBlock("Predicted against true values", note, "render_charts", charts),
        create_example_block("The worst errors", "They are ordered by their loss.", examples),
    ]


def create_dense_regression_section(
    test: Split, losses: np.ndarray, predict: Predict
) -> ReportSection:
    """Shows targets that have a value at each position. Takes each test example's loss."""
    examples = []
    for index, rank in select_by_rank(losses).items():
        inputs, indices = read_input(test, index), np.array([index])
        target = read_targets(test, indices).astype(float).reshape(*inputs.shape[:-1], -1)
        prediction = predict(indices).astype(float).reshape(target.shape)
        errors = prediction - target
        details = {"rank": rank, "RMSE": np.sqrt(np.mean(errors[~np.isnan(target)] ** 2))}
        if inputs.ndim == 4:
            details["slice"] = depth = find_worst_slice(abs(errors))
            inputs, target, prediction = inputs[depth], target[depth], prediction[depth]
        previews = _create_dense_previews(inputs, target, prediction, is_image=is_image_split(test))
        examples.append(Example(previews, details | get_group(test, index)))
    note = "The examples are ranked by their loss."
    if len(test.inputs.shape) > 3:
        note += " A prediction has the range of its target. A missing target is magenta."
    return [create_example_block("Predicted against true values", note, examples)]


def _create_scatter(title: str, points: np.ndarray) -> Chart:
    diagonal = np.array([[points.min()] * 2, [points.max()] * 2])
    return create_chart(title, {"diagonal": diagonal}, {"true": points})


def _create_dense_previews(
    inputs: np.ndarray, target: np.ndarray, prediction: np.ndarray, *, is_image: bool
) -> list[Preview]:
    input_preview, errors = create_preview(inputs, "input", is_image=is_image), prediction - target
    if inputs.ndim == 2:
        traces = create_traces({"true": target, "predicted": prediction}, "target")
        return [input_preview, traces, create_preview(errors, "error")]
    return [
        input_preview,
        create_thumbnail(target, "true", is_image=is_image),
        create_thumbnail(prediction, "predicted", is_image=is_image, reference=target),
        create_thumbnail(abs(errors), "absolute error", is_image=is_image),
    ]
