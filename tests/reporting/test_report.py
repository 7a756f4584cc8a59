import json
import re
import shlex
import shutil

import numpy as np
import pytest
from flax import linen

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.cli.flags import load_config_with_overrides
from qcnn_jax.comparison.statistics import Comparison, Interval, Row
from qcnn_jax.comparison.tables import format_text
from qcnn_jax.config import flatten_config
from qcnn_jax.config.command_line import format_train_command
from qcnn_jax.reporting.charts import create_metric_charts
from qcnn_jax.tasks import Regression, Segmentation, Task


def test_report_is_self_contained_and_reproducible(finished_run, tmp_path):
    page = (finished_run / "report.html").read_text()
    result = json.loads((finished_run / "result.json").read_text())
    for part in (f"{result['test_accuracy']:.2%}", "balanced", "red disc", "line train", "conv1"):
        assert part in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}

    run_copy = shutil.copytree(finished_run, tmp_path / finished_run.name)
    (run_copy / "report.html").unlink()
    assert main(["report", f"--workdir={run_copy}"]) == 0
    assert (run_copy / "report.html").read_text() == page
    (run_copy / "result.json").unlink()
    assert "not finished" in qcnn_jax.report(run_copy).read_text()


def _create_linear_model(num_classes):
    return linen.Dense(num_classes)


class AbsoluteError(Regression):
    """Replaces the metrics of its base class."""

    metric, higher_is_better, reduce_metrics = "loss", False, Task.reduce_metrics

    def compute_metrics(self, forward, batch, *, train):
        return {"loss": abs(forward(batch["inputs"])[:, 0] - batch["targets"])}


class LossOnlySegmentation(Segmentation):
    """Lacks the counts that the section of its base class reads."""

    metric, higher_is_better, reduce_metrics = "loss", False, Task.reduce_metrics

    def compute_metrics(self, forward, batch, *, train):
        return {"loss": super().compute_metrics(forward, batch, train=True)["loss"]}


def _train_on_arrays(workdir, task, x, y):
    config = qcnn_jax.load_config("demo")
    config.task, config.train.epochs, config.train.batch_size = task, 1, 8
    config.model.name = f"{__name__}:_create_linear_model"
    config.data.validation_fraction = 0.0
    data = {"x_train": x[7:], "y_train": y[7:], "x_test": x[:7], "y_test": y[:7]}
    result = qcnn_jax.train(config, workdir, data=data)
    return (workdir / "report.html").read_text(), result


def test_regression_report_shows_tested_predictions_in_their_unit(tmp_path):
    x = np.random.default_rng(0).normal(5, 3, (40, 3))
    y = 100 + 20 * x[:, 0]
    page, result = _train_on_arrays(tmp_path, f"{__name__}:AbsoluteError", x, y)
    shown = re.findall(r"(?:true|predicted) <b><bdi>([^<]*)", page)
    true, predicted = np.array(shown, float).reshape(7, 2).T
    errors = abs(predicted - true)
    np.testing.assert_allclose(np.sort(true), np.sort(y[:7]), rtol=1e-3)
    assert (np.diff(errors) <= 0).all()
    assert errors.mean() / y[7:].std() == pytest.approx(result["test_loss"], rel=5e-3)
    assert 'numpy.savez("arrays.npz"' in page
    assert "--config.data.dir=arrays.npz" in page


def test_subclass_with_other_metrics_gets_default_section(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 5, 2))
    page, _ = _train_on_arrays(tmp_path, f"{__name__}:LossOnlySegmentation", x, x.argmax(-1))
    assert "The highest losses" in page


def test_metrics_of_validation_alone_have_charts():
    metrics = [
        {"step": 1, "epoch": 1, "train_loss": 2.0, "learning_rate": 0.1},
        {"step": 1, "validation_loss": np.nan, "validation_mean_iou": 0.5},
    ]
    assert [(chart.title, *chart.lines) for chart in create_metric_charts(metrics)] == [
        ("loss", "train"),
        ("mean iou", "validation"),
        ("learning rate", "train"),
    ]


@pytest.mark.parametrize(
    ("metric", "value", "heading", "cell"),
    [("mean_iou", 0.4567, "test mean iou %", " 45.67 "), ("rmse", 0.004567, "rmse ", " 0.00457 ")],
)
def test_comparison_formats_metric_by_unit(metric, value, heading, cell):
    row = Row("real", 1, None, Interval(value, None), None, "", 1.0, 10, 0.0, 10, 1.0)
    text = format_text(Comparison(metric, [row], None, []))
    assert heading in text
    assert cell in text


@pytest.mark.parametrize("values", [[0.0], [2.0, 2.0], [-3e-9, 5e7], np.arange(9999.0) / 7])
def test_chart_points_lie_within_axes(values):
    metrics = [{"step": n + 1, "train_x": x, "learning_rate": 0.1} for n, x in enumerate(values)]
    for chart in create_metric_charts(metrics):
        points = np.array(chart.lines["train"])
        assert (abs(points - 0.5) < 0.5 + 1e-9).all()
        assert len(points) == min(len(values), 400)


def test_train_command_reproduces_config():
    config = qcnn_jax.load_config("cnn_cifar10:published")
    config.data.update(dir='it\'s $(here); "x"', image_size=(20, 30))
    config.augment.flip, config.optimizer.learning_rate = True, 1e-5 / 3
    _, _, preset, _, *flags = shlex.split(format_train_command(config, flatten_config(config)))
    assert (preset, len(flags)) == ("--config=cnn_cifar10:published", 4)
    assert flatten_config(
        load_config_with_overrides(preset.partition("=")[2], flags, None)
    ) == flatten_config(config)
