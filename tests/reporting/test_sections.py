import collections
import re

import jax
import numpy as np
import pytest

from qcnn_jax.config import base_config
from qcnn_jax.data import DataSpec, Split
from qcnn_jax.reporting.classification import create_classification_section
from qcnn_jax.reporting.examples import create_loss_section, select_by_rank
from qcnn_jax.reporting.html import render_page
from qcnn_jax.reporting.multilabel import create_multilabel_section
from qcnn_jax.reporting.regression import (
    create_dense_regression_section,
    create_regression_section,
)
from qcnn_jax.reporting.rotation import create_rotation_section
from qcnn_jax.reporting.segmentation import create_segmentation_section
from qcnn_jax.tasks import TASKS
from qcnn_jax.tasks.multilabel import compute_class_metrics

MARKUP = "<script>\0"


def create_split(inputs, labels=None, targets=None, **spec_fields):
    """Stores the examples in reverse, so that an index differs from its row."""
    count = len(inputs)
    return Split(
        inputs[::-1],
        np.arange(count)[::-1],
        np.zeros(count, int) if labels is None else labels,
        np.arange(count, dtype=np.uint64),
        None if targets is None else targets[::-1],
        np.array([f"{MARKUP}{index}" for index in range(count)]),
        DataSpec(inputs.shape[1:], is_image=inputs.dtype == np.uint8, **spec_fields),
    )


def render_section(section):
    return render_page(
        "report.html",
        **{name: {} for name in ("headlines", "details", "visualizations", "captions")},
        **dict.fromkeys(("name", "command", "array_file", "charts", "layers"), ""),
        result=collections.defaultdict(int),
        settings=collections.defaultdict(str),
        section=section,
    ).decode()


def get_details(block, *labels):
    return [tuple(example.details.get(label) for label in labels) for example in block.content]


def create_mask_section(inputs, masks, predicted_masks, names):
    """The label values are multiples of 10, and -10 is ignored."""
    mask_values = tuple(range(0, 10 * len(names), 10))
    test = create_split(inputs, targets=10 * masks, mask_values=mask_values)
    selections = [
        (masks, masks >= 0),
        (predicted_masks, masks >= 0),
        (masks, masks == predicted_masks),
    ]
    counts = [
        np.array([np.bincount(x[i][is_counted[i]], minlength=len(names)) for i in range(len(x))])
        for x, is_counted in selections
    ]
    one_hot = np.eye(len(names), dtype=bool)
    return create_segmentation_section(test, names, counts, lambda i: one_hot[predicted_masks[i]])


def create_random_section(task, count, shape, class_count):
    rng = np.random.default_rng(0)
    inputs = np.broadcast_to(rng.normal(size=shape), (count, *shape))
    names = [f"{MARKUP}{index}" for index in range(class_count)]
    errors, space = rng.random(count), shape[:-1]
    if task == "classification":
        labels, predicted = rng.integers(class_count, size=(2, count))
        return create_classification_section(create_split(inputs, labels), names, predicted, errors)
    if task == "segmentation":
        masks, predicted = rng.integers(class_count, size=(2, count, *space))
        return create_mask_section(inputs, masks, predicted, names)
    if task == "rotation":
        return create_rotation_section(create_split(inputs, None, np.ones((count, 4)) / 2), errors)
    target_shape = (*space, 11) if task == "dense" else (class_count,)
    targets = rng.choice([0, 1, np.nan], (count, *target_shape))
    targets[..., 0], targets[..., 1] = np.nan, 1
    test, outputs = create_split(inputs, targets=targets), rng.normal(size=targets.shape)
    if task == "multilabel":
        metrics = compute_class_metrics(outputs, targets)
        return create_multilabel_section(test, names, outputs, targets, metrics)
    if task == "custom":
        return create_loss_section(test, errors)
    create = create_dense_regression_section if task == "dense" else create_regression_section
    return create(test, errors, outputs.__getitem__)


SECTIONS = [
    "classification",
    "multilabel",
    "regression",
    "rotation",
    "custom",
    "dense",
    "segmentation",
]
SIZES = [(1, (1, 1), 2), (20, (10_000, 200), 1000), (3, (5, 7, 200), 3), (2, (3, 5, 7, 2), 1000)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("task", "count", "shape", "class_count"),
    [(task, *size) for task in SECTIONS for size in SIZES]
    + [(task, 2000, (200,), 7) for task in SECTIONS[:5]],
)
def test_page_is_small_and_escaped(task, count, shape, class_count):
    page = render_section(create_random_section(task, count, shape, class_count))
    assert len(page) < 600_000
    assert "<script" not in page
    assert "\0" not in page
    assert not re.search(r"\b(nan|inf)\b", re.sub(r'"data:[^"]*"', "", page))


@pytest.mark.parametrize(
    ("name", "targets", "title"),
    [
        ("multilabel", np.eye(5, 2), "Average precision by class"),
        ("rotation", np.full((5, 4), 0.5), "Distribution of the angle error"),
        ("regression", np.eye(5, 2), "y[1]"),
        ("regression", np.eye(5, 3), "RMSE"),
        ("segmentation", np.eye(5, 3, dtype=int), "IoU by class"),
    ],
)
def test_task_creates_section_from_its_metrics(name, targets, title):
    inputs, is_dense = np.random.default_rng(0).normal(size=(5, 3, 7)), targets.shape[1] == 3
    test = create_split(
        inputs,
        targets=targets,
        class_names=() if name in ("rotation", "regression") else ("a", "b"),
        target_shape=targets.shape[1:],
        target_dtype=targets.dtype.name,
        has_dense_targets=is_dense,
    )
    task = TASKS[name](base_config(), test.spec)

    def forward(x):
        return (x if is_dense else x[:, 0])[..., : task.outputs.count]

    @jax.jit
    def evaluate(batch):
        metrics = task.compute_metrics(forward, batch, train=False)
        return metrics, task.predict(forward, batch["inputs"])

    examples, predictions = jax.device_get(evaluate(test.read(np.arange(5))))
    section = task.create_report_section(test, examples, predictions.__getitem__)
    assert title in render_section(section)


@pytest.mark.parametrize(("is_dense", "output_shape"), [(True, (5, 2)), (False, (5, 3, 2))])
def test_output_of_other_density_names_presets(is_dense, output_shape):
    spec = DataSpec((3, 7), target_shape=(3, 2) if is_dense else (2,), has_dense_targets=is_dense)
    task = TASKS["regression"](base_config(), spec)
    with pytest.raises(
        ValueError, match="`segmentation`" if is_dense else "channel axis.*`signals`"
    ):
        task.compute_outputs(lambda _: np.zeros(output_shape), np.zeros((5, 3, 7)), "values")


def test_classification_section():
    labels, predicted = np.array([0, 0, 0, 0, 2, 2]), np.array([0, 0, 0, 1, 0, 0])
    scores = np.array([1, 1, 1, 0.6, 0.5, 0.9])
    test = create_split(np.arange(6)[:, None], labels)
    matrix, classes, errors = create_classification_section(test, "abc", predicted, scores)
    assert classes.content == ([("c", 0, "of 2"), ("a", 0.75, "of 4")], ["b"])
    assert sorted(matrix.content.entries) == [(0, 0, 3, 0.75), (0, 1, 1, 0.25), (2, 0, 2, 1)]
    assert matrix.content.confusions == [("c", "a", 2), ("a", "b", 1)]
    assert [example.previews for example in errors.content] == [["5"], ["3"], ["4"]]
    assert get_details(errors, "true", "predicted", "score") == [
        ("c", "a", "0.90"),
        ("a", "b", "0.60"),
        ("c", "a", "0.50"),
    ]
    assert "There are none" in render_section(
        create_classification_section(test, "abc", labels, scores)
    )


def test_large_confusion_matrix_keeps_confused_classes():
    labels = np.arange(5000)
    predicted = np.where(labels == 4321, 4000, labels)
    test, names = create_split(labels[:, None], labels), [*map(str, labels)]
    matrix = create_classification_section(test, names, predicted, np.ones(5000))[0].content
    assert (len(matrix.names), matrix.names[-2:]) == (120, ["4000", "4321"])


def test_multilabel_section_omits_missing_targets():
    targets = np.array([[1, 0, np.nan], [1, 1, 0], [0, 1, 0]])
    logits = np.array([[2.0, -1, 9], [-1, 3, -2], [0.5, -2, -2]])
    test, metrics = create_split(np.zeros((3, 1))), compute_class_metrics(logits, targets)
    classes, errors = create_multilabel_section(test, "abc", logits, targets, metrics)
    assert classes.content.scores == [
        ("a", pytest.approx(5 / 6), "· F1 50.0% · 2"),
        ("b", pytest.approx(5 / 6), "· F1 66.7% · 2"),
    ]
    assert classes.content.untested_names == ["c"]
    assert get_details(errors, "false negatives", "false positives", "true positives") == [
        ("b", "a", None),
        ("a", None, "b"),
    ]


def test_regression_section_predicts_a_bounded_sample():
    targets, requests = np.linspace(0, 1000, 5001), []
    errors = np.where(targets == 0.2, 7.0, 0)

    def predict(indices):
        requests.append(len(indices))
        return (targets + errors)[indices]

    test = create_split(targets[:, None], targets=targets)
    scatter, worst = create_regression_section(test, errors**2, predict)
    assert sum(requests) <= 256 + 12
    (chart,) = scatter.content
    np.testing.assert_array_equal(*chart.markers["true"].T)
    assert (len(chart.markers["true"]), chart.x_ticks[-1]) == (256, (1, "1,000"))
    assert get_details(worst, "true", "predicted")[0] == ("0.2", "7.2")


def test_dense_regression_section_shows_slice_with_largest_error():
    targets, predictions = np.zeros((2, 1, 5, 2, 3))
    targets[0, 0], predictions[0, 4, 1, 2] = np.nan, -12
    test = create_split(np.zeros((1, 5, 2, 3, 4)), targets=targets)
    (block,) = create_dense_regression_section(test, np.ones(1), predictions.__getitem__)
    assert get_details(block, "slice", "RMSE") == [(4, pytest.approx(np.sqrt(144 / 24)))]
    error_pixels = block.content[0].previews[-1].pixels
    assert error_pixels[..., 0].tolist() == [[0, 0, 0], [0, 0, 255]]


def test_rotation_section():
    angles = np.arange(101.0)
    test = create_split(angles[:, None], targets=np.tile([0, 1.0, 0, 0], (101, 1)))
    distribution, worst = create_rotation_section(test, angles)
    assert distribution.note == "50% are within 50°, 90% are within 90°, 99% are within 99°."
    histogram = distribution.content[0]
    counts = histogram.lines["count"][:, 1] * float(histogram.y_ticks[-1][1])
    assert counts.sum() / 2 == pytest.approx(101)
    assert get_details(worst, "error", "true")[0] == ("100.0°", "0.00, 1.00, 0.00, 0.00")


@pytest.mark.parametrize("space", [(4,), (1, 4), (1, 1, 4)])
def test_segmentation_overlays_have_colors_of_legend(space):
    masks, predicted = np.array([[0, 0, 1, -1], [0, 1, 1, 2]]).reshape(2, 1, *space)
    inputs = np.zeros((1, *space, 1), np.uint8)
    classes, overlays = create_mask_section(inputs, masks, predicted, "abc")
    assert classes.content == ([("a", 0.5, "· 66.7%"), ("b", 0.5, "· 33.3%")], ["c"])
    (example,) = overlays.content
    assert example.details["accuracy"] == "66.7%"
    colors = {name: list(bytes.fromhex(color[1:])) for name, color in example.legend}
    colors["-"] = [255 if len(space) == 1 else 0] * 3
    previews = {preview.title: preview for preview in example.previews}
    for title, names in {"true": "aab-", "predicted": "abbc"}.items():
        preview = previews[title]
        shown = preview.background[0, ::110] if len(space) == 1 else preview.pixels[0] / 0.65
        np.testing.assert_allclose(shown, [colors[name] for name in names], atol=1)


def test_ranks_are_distinct_and_nan_is_worst():
    assert select_by_rank(np.ones(1)) == {0: "worst"}
    assert select_by_rank(np.array([1, np.nan, 2, 3, 4, 5, 6, 7])) == {
        1: "worst",
        7: "second worst",
        6: "third worst",
        5: "median",
        0: "best",
    }
