"""Each class's intersection over union, and true and predicted masks over their inputs."""

import colorsys
import dataclasses
from collections.abc import Sequence

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.data.spec import IGNORED_LABEL
from qcnn_jax.reporting.charts import Chart
from qcnn_jax.reporting.class_scores import create_class_block, divide_counts
from qcnn_jax.reporting.examples import (
    Example,
    Predict,
    create_example_block,
    find_worst_slice,
    get_group,
    is_image_split,
    read_input,
    select_by_rank,
)
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.reporting.previews import (
    Preview,
    Thumbnail,
    create_thumbnail,
    create_traces,
    subsample_image,
)

_MAX_LEGEND_CLASSES = 20
_MASK_OPACITY = 0.65
# Of a correct or ignored position, and of a wrong one.
_ERROR_COLORS = np.array([(232, 235, 240), (200, 30, 30)], np.uint8)
# Multiples of the golden ratio keep the hues of any number of classes apart.
_HUE_STEP = 0.618034
_SATURATIONS_AND_VALUES = ((0.85, 0.95), (0.9, 0.6), (0.45, 1.0))


def create_segmentation_section(
    test: Split, names: Sequence[str], counts: Sequence[np.ndarray], predict: Predict
) -> ReportSection:
    """`counts` are the true, predicted and correct positions, each (examples, classes)."""
    true, predicted, correct = (x.sum(0, dtype=np.int64) for x in counts)
    ious = divide_counts(correct, true + predicted - correct)
    shares = [f"· {share:.1%}" for share in true / true.sum()]
    accuracies = divide_counts(counts[2].sum(1), counts[0].sum(1))

    colors, examples = _create_class_colors(len(names)), []
    for index, rank in select_by_rank(-accuracies).items():
        inputs, indices = read_input(test, index), np.array([index])
        mask = test.read(indices)["targets"][0]
        predicted_mask = predict(indices).reshape(*mask.shape, len(names)).argmax(-1)
        details: dict[str, object] = {"rank": rank, "accuracy": f"{accuracies[index]:.1%}"}
        if mask.ndim == 3:
            details["slice"] = depth = find_worst_slice(_find_errors(mask, predicted_mask))
            inputs, mask, predicted_mask = inputs[depth], mask[depth], predicted_mask[depth]
        masks = {"true": mask, "predicted": predicted_mask}
        previews = _create_overlays(inputs, masks, colors, is_image=is_image_split(test))
        legend = _create_legend(np.stack([mask, predicted_mask]), names, colors)
        examples.append(Example(previews, details | get_group(test, index), legend))
    class_note = "The second figure is the class's share of the labeled positions."
    example_note = "The examples are ranked by their accuracy. An ignored position has no color."
    return [
        create_class_block("IoU", class_note, names, ious, shares),
        create_example_block("True and predicted masks", example_note, examples),
    ]


def _create_class_colors(count: int) -> np.ndarray:
    shades = _SATURATIONS_AND_VALUES
    colors = [
        colorsys.hsv_to_rgb((index + 1) * _HUE_STEP % 1, *shades[index // 4 % len(shades)])
        for index in range(count)
    ]
    return (255 * np.array(colors)).round().astype(np.uint8)


def _find_errors(mask: np.ndarray, predicted_mask: np.ndarray) -> np.ndarray:
    return (mask != predicted_mask) & (mask != IGNORED_LABEL)


def _create_overlays(
    inputs: np.ndarray, masks: dict[str, np.ndarray], colors: np.ndarray, *, is_image: bool
) -> list[Preview]:
    if inputs.ndim == 2:
        traces = create_traces({"value": inputs})
        return [_overlay_traces(traces, title, mask, colors) for title, mask in masks.items()]
    thumbnail = create_thumbnail(inputs, "input", is_image=is_image)
    masks = {title: subsample_image(mask) for title, mask in masks.items()}
    is_wrong = _find_errors(masks["true"], masks["predicted"])
    return [
        thumbnail,
        *(_overlay_image(thumbnail, title, mask, colors) for title, mask in masks.items()),
        Thumbnail("errors, in red", _ERROR_COLORS[is_wrong.astype(int)]),
    ]


def _overlay_traces(traces: Chart, title: str, mask: np.ndarray, colors: np.ndarray) -> Chart:
    width, height = 2 * traces.size[0], traces.size[1]
    labels = np.tile(mask[np.arange(width) * len(mask) // width], (height, 1))
    background = np.where(labels[..., None] == IGNORED_LABEL, 255, colors[labels])
    return dataclasses.replace(traces, title=title, background=background, size=(width, height))


def _overlay_image(
    thumbnail: Thumbnail, title: str, mask: np.ndarray, colors: np.ndarray
) -> Thumbnail:
    # Over a gray image, a hue identifies a class.
    gray = thumbnail.pixels[..., :3].mean(-1, keepdims=True)
    opacity = _MASK_OPACITY * (mask[..., None] != IGNORED_LABEL)
    return Thumbnail(title, (gray + opacity * (colors[mask] - gray)).round().astype(np.uint8))


def _create_legend(
    masks: np.ndarray, names: Sequence[str], colors: np.ndarray
) -> list[tuple[str, str]]:
    """Returns the name and the color of the classes that cover most of `masks`."""
    labels, areas = np.unique(masks[masks != IGNORED_LABEL], return_counts=True)
    largest = np.sort(labels[np.argsort(-areas, kind="stable")[:_MAX_LEGEND_CLASSES]])
    return [(names[label], f"#{colors[label].tobytes().hex()}") for label in largest]
