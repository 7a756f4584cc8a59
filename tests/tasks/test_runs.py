"""Every task that takes arrays, from training to comparing, on four devices."""

import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import qcnn_jax
from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.tasks import Regression, Task
from tests.data.arrays import create_signals
from tests.tiny import list_saved_steps, load_last_state, read_metric_lines

X = create_signals(90, 16, 6) + 3 * create_signals(90, 1, 6, seed=1)
MEANS = X.mean(1)
CUSTOM_TASK = f"{__name__}:MedianRegression"


class MedianRegression(Task):
    metric, higher_is_better = "worst_error", False
    power = 1

    def compute_metrics(self, forward, batch, *, train):
        return {"loss": (abs(forward(batch["inputs"]) - batch["targets"]) ** self.power).mean(1)}

    def reduce_metrics(self, examples):
        return super().reduce_metrics(examples) | {"worst_error": examples["loss"].max()}


class ScalarLoss(Task):
    def compute_metrics(self, forward, batch, *, train):
        return {"loss": jnp.mean(forward(batch["inputs"]))}


class MissingMetric(MedianRegression):
    metric, higher_is_better = "r2", True


class InheritedDirection(Regression):
    metric = "r2"


class PointwiseNet(linen.Module):
    num_classes: int

    @linen.compact
    def __call__(self, x):
        return linen.Dense(self.num_classes, name="head")(x)


# The task -> its targets, its metric, a value that training must pass, and other settings.
CASES = {
    "multilabel": (MEANS[:, :3] > 0, "mean_average_precision", 0.85, {}),
    "regression": (1e3 * MEANS[:, 0], "rmse", 1500, {"augment.shift": 2, "augment.noise": 0.1}),
    "rotation": (
        np.tile([0.5, -0.5, 0.5, 0.5], (90, 1)),
        "angle_degrees",
        180,
        {"data.vectors": True, "augment.rotate": True},
    ),
    "segmentation": (
        X[..., :3].argmax(-1),
        "mean_iou",
        0.6,
        {"model.name": f"{__name__}:PointwiseNet", "train.class_weights": "balanced"},
    ),
    CUSTOM_TASK: (MEANS[:, :2], "worst_error", 4, {}),
}


def create_config(task, changes=None):
    config = qcnn_jax.base_config()
    settings = {"task": task, "model.name": "mlp", "train.epochs": 8, "train.batch_size": 16}
    settings |= {"optimizer.learning_rate": 0.03, "data.test_fraction": 0.21}
    changes = settings | (changes or {})
    if changes["model.name"] == "mlp":
        changes |= {"model.hidden": (16,), "model.dense_dropout": 0.05}
    return update_config(config, changes)


@pytest.mark.parametrize("task", CASES)
def test_task_learns_resumes_and_evaluates_at_any_batch_size(task, tmp_path):
    y, metric, threshold, changes = CASES[task]
    config, data = create_config(task, changes), {"x": X, "y": y, "groups": np.arange(90) // 3}
    result = qcnn_jax.train(config, tmp_path / "whole", data=data)
    is_higher_better = metric.startswith("mean_")
    assert (result[f"test_{metric}"] > threshold) == is_higher_better

    # Without its last checkpoint, the copy is a run that was killed during the last epoch.
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    (resumed / "result.json").unlink()
    shutil.rmtree(resumed / "checkpoints" / str(list_saved_steps(resumed)[-1]))
    qcnn_jax.train(config, resumed, data=data)
    chex.assert_trees_all_equal(load_last_state(resumed), load_last_state(tmp_path / "whole"))
    assert read_metric_lines(resumed) == read_metric_lines(tmp_path / "whole")

    names = {"model": config.model.name, "task": task}
    code = {field: name for field, name in names.items() if ":" in name}
    evaluated = qcnn_jax.evaluate(resumed, batch_size=4, data=data, **code)
    assert evaluated == pytest.approx({key: result[key] for key in evaluated}, rel=1e-5)


def test_custom_task_is_compared_and_imported_only_on_request(tmp_path, monkeypatch):
    config = create_config(CUSTOM_TASK, {"train.epochs": 1})
    data = {"x": X, "y": MEANS[:, :2]}
    comparison = qcnn_jax.compare(config, tmp_path, {"model.width": [1, 2]}, seeds=1, data=data)
    assert comparison.metric == "worst_error"
    workdir = next(tmp_path.glob("*/seed0"))
    with monkeypatch.context() as patch:
        patch.setattr("qcnn_jax.tasks.import_object", lambda *_: pytest.fail("It was imported."))
        assert qcnn_jax.compare_runs([tmp_path]).rows == comparison.rows
        with pytest.raises(UserError, match=f"pass --task={CUSTOM_TASK}"):
            qcnn_jax.load(workdir)
    with pytest.raises(UserError, match="Pass them as data="):
        qcnn_jax.evaluate(workdir, task=CUSTOM_TASK)
    monkeypatch.setattr(MedianRegression, "power", 2)
    with pytest.raises(UserError, match="the loss or the predictions of its task differ"):
        qcnn_jax.evaluate(workdir, task=CUSTOM_TASK, data=data)


def test_loss_that_broadcasts_over_the_batch_is_refused(tmp_path):
    with jax.numpy_rank_promotion("allow"), pytest.raises(UserError, match="rest of its batch"):
        qcnn_jax.train(create_config(CUSTOM_TASK), tmp_path, data={"x": X, "y": MEANS[:, 0]})


def test_train_metric_selects_checkpoint(tmp_path):
    config = create_config("classification", {"train.metric": "loss"})
    result = qcnn_jax.train(config, tmp_path, data={"x": X, "y": np.arange(90) % 2})
    lines = [line for line in read_metric_lines(tmp_path) if "validation_loss" in line]
    best = min(lines, key=lambda line: line["validation_loss"])
    assert result["checkpoint_step"] == best["step"] < result["steps"]
    assert result["validation_loss"] == best["validation_loss"]


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        (f"{__name__}:ScalarLoss", {}, "one value for each example"),
        (f"{__name__}:MissingMetric", {}, "needs the metric 'r2'"),
        (f"{__name__}:InheritedDirection", {}, "must set higher_is_better"),
        (f"{__name__}:PointwiseNet", {}, "must be a subclass of qcnn_jax.tasks.Task"),
        ("regression", {"train.metric": "accuracy"}, "Unknown train.metric 'accuracy'"),
        ("regression", {"train.class_weights": "balanced"}, "task=regression does not read it"),
        ("regression", {"augment.crop": 0.5}, "no effect: the inputs are 16x6 arrays"),
        ("regression", {"augment.rotate": True}, "with data.vectors"),
        ("regression", {"data.pixel_range": (0, 1)}, "data.pixel_range is set"),
        ("regression", {"data.dir": "other.npz"}, "given as data="),
    ],
)
def test_unusable_task_or_setting_raises_before_training(tmp_path, task, changes, message):
    with pytest.raises(UserError, match=message):
        qcnn_jax.train(create_config(task, changes), tmp_path, data={"x": X, "y": MEANS})
    assert not list(tmp_path.iterdir())
