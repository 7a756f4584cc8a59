"""The losses and metrics of each task, on a model that returns its input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from scipy.spatial.transform import Rotation
from sklearn import metrics

from qcnn_jax.config import validate_config
from qcnn_jax.data import DataSpec
from qcnn_jax.data.spec import Scaling
from qcnn_jax.errors import UserError
from qcnn_jax.tasks import TASKS
from tests.data.arrays import create_signals

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.choice(3, size=(23, 5, 7), p=(0.7, 0.2, 0.1))


def create_task(name, outputs, weights="none", **fields):
    config = validate_config({"train": {"class_weights": weights}})
    return TASKS[name](config, DataSpec(outputs.shape[1:], **fields))


def compute_metrics(task, outputs, targets, train=False):
    batch = {"inputs": jnp.asarray(outputs), "targets": jnp.asarray(targets)}
    return jax.jit(lambda batch: task.compute_metrics(lambda x: x, batch, train=train))(batch)


def evaluate(task, outputs, targets):
    return task.reduce_metrics(jax.device_get(compute_metrics(task, outputs, targets)))


def test_balanced_accuracy_matches_scikit_learn():
    logits, labels = create_signals(35, 3), LABELS[0].ravel()
    result = evaluate(create_task("classification", logits, class_names="abc"), logits, labels)
    expected = metrics.balanced_accuracy_score(labels, logits.argmax(1))
    assert result["balanced_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("weights", ["balanced", (1 / 2.1, 1 / 0.6, 1 / 0.3)])
def test_class_weights_apply_only_in_training(weights):
    logits, labels = create_signals(35, 3), LABELS[0].ravel()
    fields = {"class_names": "abc", "class_frequencies": (0.7, 0.2, 0.1)}
    task = create_task("classification", logits, weights, **fields)
    losses = -special.log_softmax(logits, 1)[np.arange(35), labels]
    for train, factors in [(False, 1), (True, 1 / np.array([2.1, 0.6, 0.3])[labels])]:
        actual = compute_metrics(task, logits, labels, train)["loss"]
        np.testing.assert_allclose(actual, losses * factors, rtol=1e-5)


def test_sqrt_balanced_class_weights():
    fields = {"class_names": "abc", "class_frequencies": (0.7, 0.2, 0.1)}
    task = create_task("classification", LABELS, "sqrt_balanced", **fields)
    np.testing.assert_allclose(task.class_weights, np.array([2.1, 0.6, 0.3]) ** -0.5, rtol=1e-6)


def test_class_weights_need_one_number_per_class():
    task = create_task("classification", LABELS, (1, 2), class_names="abc")
    with pytest.raises(UserError, match="has 2 numbers, but the data has 3 classes"):
        _ = task.class_weights


def test_multilabel_metrics_match_scikit_learn_with_ties_and_nans():
    logits = create_signals(23, 5).round(1)
    targets = np.where(LABELS[:, :, 0] == 2, np.nan, LABELS[:, :, 1] > 0)
    targets[:, 4] = 0
    result = evaluate(create_task("multilabel", logits, class_names="abcde"), logits, targets)
    columns = [(y[y >= 0], x[y >= 0]) for y, x in zip(targets.T, logits.T, strict=True)]
    labels, scores = map(np.concatenate, zip(*columns, strict=True))
    precisions = [metrics.average_precision_score(y, x) for y, x in columns[:4]]
    assert result == pytest.approx(
        {
            "loss": metrics.log_loss(labels, special.expit(scores)),
            "mean_average_precision": np.mean(precisions),
            "macro_f1": np.mean([metrics.f1_score(y, x > 0) for y, x in columns[:4]]),
        }
    )


@pytest.mark.parametrize("shape", [(3,), (5, 7, 3)])
def test_regression_metrics_are_in_units_of_targets(shape):
    outputs, targets = create_signals(23, *shape), create_signals(23, *shape, seed=1)
    targets[RANDOM.uniform(size=targets.shape) < 0.2] = np.nan
    scaling = Scaling((5.0, -2.0, 0.0), (100.0, 3.0, 0.5))
    fields = {"target_shape": shape, "has_dense_targets": len(shape) > 1}
    task = create_task("regression", outputs, target_scaling=scaling, **fields)
    result, predictions = evaluate(task, outputs, targets), task.predict(jnp.asarray, outputs)
    pair = [x[~np.isnan(targets)] for x in (targets * scaling.scale + scaling.offset, predictions)]
    assert result["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair), rel=1e-5)
    assert result["mae"] == pytest.approx(metrics.mean_absolute_error(*pair), rel=1e-5)
    gradient = jax.grad(lambda x: compute_metrics(task, x, targets, True)["loss"].sum())(outputs)
    expected = np.nan_to_num(2 * (outputs - targets)) / np.prod(shape)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_segmentation_metrics_match_scikit_learn_without_ignored_positions():
    # The fourth class is only predicted, and the fifth occurs nowhere.
    logits = create_signals(23, 5, 7, 5) - [0, 0, 0, 0, 50]
    labels = np.where(RANDOM.uniform(size=LABELS.shape) < 0.3, -1, LABELS)
    fields = {"class_names": "abcde", "target_shape": (5, 7), "has_dense_targets": True}
    result = evaluate(create_task("segmentation", logits, **fields), logits, labels)
    true, scores = labels[labels >= 0], logits[labels >= 0]
    predicted = scores.argmax(1)
    assert result == pytest.approx(
        {
            "loss": metrics.log_loss(true, special.softmax(scores, 1), labels=range(5)),
            "mean_iou": metrics.jaccard_score(true, predicted, average="macro"),
            "accuracy": metrics.accuracy_score(true, predicted),
            "balanced_accuracy": metrics.recall_score(
                true, predicted, labels=range(3), average="macro"
            ),
        }
    )


def test_rotation_error_matches_scipy_for_either_sign():
    predicted, true = Rotation.random(23, rng=0), Rotation.random(23, rng=1)
    outputs = 3 * predicted.as_matrix()[:, :2].reshape(23, 6)
    task, angles = (
        create_task("rotation", outputs),
        np.degrees((predicted * true.inv()).magnitude()),
    )
    for sign in (1, -1):
        result = evaluate(task, outputs, sign * true.as_quat(scalar_first=True))
        assert result["angle_degrees"] == pytest.approx(angles.mean(), rel=1e-5)
        assert result["median_angle_degrees"] == pytest.approx(np.median(angles), rel=1e-5)
    expected = predicted.as_quat(canonical=True, scalar_first=True)
    np.testing.assert_allclose(task.predict(jnp.asarray, outputs), expected, atol=1e-5)
