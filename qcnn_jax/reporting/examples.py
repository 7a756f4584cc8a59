"""Selecting the test examples that a report shows, and describing them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.reporting.charts import Chart
from qcnn_jax.reporting.html import ReportBlock, ReportSection, format_list
from qcnn_jax.reporting.previews import Preview, Thumbnail, create_preview

_MAX_IMAGES = 24
_MAX_SIGNALS = 12

# Returns `Task.predict` of the test examples at the given indices.
type Predict = Callable[[np.ndarray], np.ndarray]


class Example(NamedTuple):
    """A test example on the page.

    Attributes:
        previews: Its input, and any dense targets and predictions.
        details: Numbers and names, by label.
        legend: The name and the CSS color of each class in its masks.
    """

    previews: Sequence[Preview]
    details: Mapping[str, object]
    legend: Sequence[tuple[str, str]] = ()


def is_image_split(test: Split) -> bool:
    """Returns whether the inputs are pixels rather than measurements."""
    return test.spec is None or test.spec.is_image


def read_input(test: Split, index: int) -> np.ndarray:
    """Returns the input of one example in its own unit."""
    return test.inputs[test.rows[[index]]][0]


def read_targets(test: Split, indices: np.ndarray) -> np.ndarray:
    """Returns targets in their own unit."""
    return test.labels[indices] if test.targets is None else test.targets[test.rows[indices]]


def get_group(test: Split, index: int) -> dict[str, object]:
    """Returns the detail that names an example's group, if the data has groups."""
    return {} if test.groups is None else {"group": str(test.groups[index])}


def create_example(test: Split, index: int, details: Mapping[str, object]) -> Example:
    """Returns the preview of an example's input with `details`."""
    preview = create_preview(read_input(test, index), is_image=is_image_split(test))
    return Example([preview], {**details, **get_group(test, index)})


def create_example_block(title: str, note: str, examples: list[Example]) -> ReportBlock:
    """Returns the block that shows `examples`, and explains how to read their previews."""
    previews = [preview for example in examples for preview in example.previews]
    if any(isinstance(preview, Chart) for preview in previews):
        note += " Each trace is one channel, labeled with its index and its range."
    if any(isinstance(preview, Thumbnail) and preview.note for preview in previews):
        note += " An image's brightness spans the range above it, which omits outliers."
    return ReportBlock(title, note.lstrip(), "render_examples", examples)


def select_worst(test: Split, errors: np.ndarray) -> np.ndarray:
    """Returns the indices of the largest `errors`, as many as suit the previews of `test`."""
    count = _MAX_IMAGES if len(test.inputs.shape) > 3 else _MAX_SIGNALS
    return _sort_worst_first(errors)[:count]


def select_by_rank(errors: np.ndarray) -> dict[int, str]:
    """Returns the index and the rank of the three worst examples, the median one and the best."""
    order, last = _sort_worst_first(errors).tolist(), len(errors) - 1
    names = {2: "third worst", 1: "second worst", last // 2: "median", last: "best", 0: "worst"}
    return {order[rank]: names[rank] for rank in sorted(names) if rank <= last}


def find_worst_slice(errors: np.ndarray) -> int:
    """Returns the index on the first axis with the largest sum of `errors`, or else the middle."""
    totals = np.nansum(errors.reshape(len(errors), -1), 1)
    return int(totals.argmax()) if totals.any() else len(totals) // 2


def create_loss_section(test: Split, losses: np.ndarray) -> ReportSection:
    """Shows the examples with the highest loss, for a task of which nothing else is known."""
    indices, examples = select_worst(test, losses), []
    names = test.spec.class_names if test.spec else ()
    for index, target in zip(indices, read_targets(test, indices), strict=True):
        details = {"loss": losses[index]}
        if test.targets is None and 0 <= target < len(names):
            details["class"] = names[target]
        elif target.ndim <= 1:
            details["target"] = format_list(target.ravel())
        examples.append(create_example(test, index, details))
    return [create_example_block("The highest losses", "", examples)]


def _sort_worst_first(errors: np.ndarray) -> np.ndarray:
    return np.argsort(-np.nan_to_num(errors, nan=np.inf), kind="stable")
