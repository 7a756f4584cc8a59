"""Early stopping, penalties, auxiliary heads, and the quadratic activations' initialization."""

import functools

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import qcnn_jax
from qcnn_jax.config import base_config, load_config, update_config
from qcnn_jax.data import DataSpec, load_dataset
from qcnn_jax.errors import UserError
from qcnn_jax.models import LogitsWithAuxiliary
from qcnn_jax.runs.writer import RunWriter
from qcnn_jax.tasks import TASKS
from tests.references import normal
from tests.tiny import (
    create_tiny_config,
    list_saved_steps,
    load_last_state,
    read_metric_lines,
    script_validation_accuracy,
)


def create_spirals_config(changes):
    return update_config(load_config("quadratic_spirals"), changes)


def test_early_stopping_selects_best_across_resume(tmp_path, monkeypatch):
    # The tie in the fourth epoch selects its weights, but does not reset the count.
    script_validation_accuracy(monkeypatch, [0.3, 0.5, 0.4, 0.5, 0.2, 0.9])
    config = create_tiny_config({"train.epochs": 9, "train.patience": 3})

    def save_and_stop(self, state, counters, save=RunWriter.save_checkpoint):
        save(self, state, counters)
        if counters.step == 3 * 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunWriter, "save_checkpoint", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        qcnn_jax.train(config, tmp_path)
    result = qcnn_jax.train(config, tmp_path)
    assert (result["epochs"], result["checkpoint_step"]) == (5, 4 * 7)
    assert list_saved_steps(tmp_path) == [4 * 7, 5 * 7]
    assert qcnn_jax.train(config, tmp_path) == result


def test_patience_needs_validation(tmp_path):
    with pytest.raises(UserError, match="needs a validation split"):
        qcnn_jax.train(
            create_tiny_config({"train.patience": 2, "data.validation_fraction": 0}), tmp_path
        )


def test_l2_penalty_applies_only_to_kernels(tmp_path):
    changes = {"model.hidden": (6,), "train.epochs": 1, "train.epoch_size": 128}
    changes |= {"optimizer.learning_rate": 1e-12}
    for penalty in (0.0, 0.5):
        qcnn_jax.train(
            create_spirals_config(changes | {"train.l2_penalty": penalty}), tmp_path / str(penalty)
        )
    plain, penalised = (
        read_metric_lines(tmp_path / name)[0]["train_loss"] for name in ("0.0", "0.5")
    )
    params = load_last_state(tmp_path / "0.5")["variables"]["params"]
    squares = sum((params[name]["kernel"] ** 2).sum() for name in ("dense0", "head"))
    assert penalised - plain == pytest.approx(0.5 * squares, rel=1e-4)


def test_auxiliary_heads_count_only_in_training():
    task, (logits, *heads) = (
        TASKS["classification"](base_config(), DataSpec((2, 2, 1), tuple("abc"))),
        normal(0, 3, 5, 3),
    )
    batch = {"inputs": jnp.ones((5, 2, 2, 1)), "targets": jnp.array([0, 2, 1, 1, 0])}
    loss = functools.partial(
        optax.softmax_cross_entropy_with_integer_labels, labels=batch["targets"]
    )
    for train in (False, True):
        metrics = task.compute_metrics(
            lambda _: LogitsWithAuxiliary(logits, tuple(heads)), batch, train=train
        )
        expected = loss(logits) + train * 0.3 * sum(map(loss, heads))
        chex.assert_trees_all_close(metrics["loss"], expected, rtol=1e-5)


NORMED = {"model.activation": "quadratic_per_neuron", "model.norm": "batch"}
# Without a norm the result follows the rounding, and seeds 0 to 5 reach 0.948 to 1.
UNNORMED = {"model.activation": "quadratic", "model.norm": "none"}
UNNORMED |= {"optimizer.learning_rate": 0.002, "train.epochs": 20}


@pytest.mark.parametrize(("changes", "min_accuracy"), [(NORMED, 0.98), (UNNORMED, 0.9)])
def test_six_quadratic_layers_learn_spirals(tmp_path, changes, min_accuracy):
    config = create_spirals_config({"model.hidden": (32,) * 6} | changes)
    assert qcnn_jax.train(config, tmp_path)["test_accuracy"] > min_accuracy
    assert "Decision boundary" in (tmp_path / "report.html").read_text()
    with Image.open(tmp_path / "task_pictures/decision_boundary.png") as image:
        assert min(image.size) >= 256


@pytest.mark.parametrize(
    ("name", "centers", "radii"),
    [("circles", (0, 0), (3, 9)), ("overlapping_circles", (-3, 3), (6, 6))],
)
def test_circle_datasets_have_expected_centers_and_radii(name, centers, radii):
    data = load_dataset(create_spirals_config({"data.name": name}).data)
    train, test = (split.read(np.arange(len(split))) for split in (data.train, data.test))
    assert not {*map(bytes, train["inputs"])} & {*map(bytes, test["inputs"])}
    points = (train["inputs"].reshape(-1, 2) / 127.5 - 1) * 14 @ (1, 1j)
    for label in (0, 1):
        distances = abs(points[train["targets"] == label] - centers[label])
        assert (distances.mean(), distances.std()) == pytest.approx((radii[label], 1), abs=0.15)
