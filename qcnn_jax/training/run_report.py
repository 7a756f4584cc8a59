"""Collecting the content of `report.html`, and writing it with the task's visualizations."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qcnn_jax.config import flatten_config, update_config
from qcnn_jax.config.command_line import format_train_command, format_value
from qcnn_jax.reporting.charts import create_metric_charts
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import (
    FRACTION_METRICS,
    ReportSection,
    create_mosaic,
    encode_png,
    format_number,
    render_page,
)
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.metrics import read_metrics
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import write_atomically
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.tasks import Task
from qcnn_jax.training.evaluation import EvaluationResult
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.settings import get_effective_keys

_MAX_HEADLINE_METRICS = 6
# The file that the command names in place of arrays that were passed from Python.
_ARRAY_FILE = "arrays.npz"


@distributed.on_primary_process
def write_report(
    experiment: Experiment,
    run_directory: RunDirectory,
    evaluation: EvaluationResult,
    result: dict[str, Any],
) -> None:
    """Writes the report of the evaluated checkpoint."""
    config, model, test = experiment.config, experiment.model, experiment.dataset.test
    # Evenly spaced, since a split may be sorted by class.
    count = model.task.get_visualization_count(model.data.input_shape)
    indices = np.unique(np.linspace(0, len(test) - 1, count).astype(int))
    grids = jax.device_get(model.create_visualizations(evaluation.variables, test.read(indices)))
    mosaics = {name: create_mosaic(grids[name]) for name in model.task.captions if name in grids}
    for name, mosaic in mosaics.items():
        write_atomically(run_directory.visualizations_path / f"{name}.png", encode_png(mosaic))

    effective_keys = get_effective_keys(experiment)
    values = flatten_config(config)
    metric, _ = model.task.get_selection_metric(config)
    array_file = _ARRAY_FILE if config.data.name == "npz" and not config.data.dir else None
    command_config = update_config(config, {"data.dir": array_file}) if array_file else config
    page = render_page(
        "report.html",
        name=run_directory.path.name,
        headlines=_format_headlines(evaluation.summary | result, metric),
        result=result,
        details=flatten_config(result),
        charts=create_metric_charts(read_metrics(run_directory.metrics_path)),
        visualizations=mosaics,
        captions=model.task.captions,
        section=_create_section(experiment, evaluation),
        layers=model.layers,
        settings={key: format_value(values[key]) for key in values if key in effective_keys},
        array_file=array_file,
        command=format_train_command(command_config, effective_keys),
    )
    write_atomically(run_directory.report_path, page)


def _format_headlines(result: Mapping[str, Any], metric: str) -> dict[str, str]:
    """Returns the figures for the top of the page, by label, beginning with `metric`."""
    test_keys = [key for key in result if key.startswith("test_") and key != "test_examples"]
    test_keys.sort(key=lambda key: key == "test_loss")
    metric_keys = [*dict.fromkeys([f"test_{metric}", f"validation_{metric}", *test_keys])]
    keys = [*metric_keys[:_MAX_HEADLINE_METRICS], "parameters", "images_per_second", "wall_seconds"]
    headlines = {}
    for key in filter(result.__contains__, keys):
        label = key.replace("images_per", "examples_per").replace("_", " ")
        is_fraction = key.partition("_")[2] in FRACTION_METRICS
        headlines[label] = f"{result[key]:.2%}" if is_fraction else format_number(result[key])
    return headlines


def _create_section(experiment: Experiment, evaluation: EvaluationResult) -> ReportSection:
    task, test = experiment.model.task, experiment.dataset.test
    predict = _create_predict_function(experiment, evaluation.variables)
    try:
        return task.create_report_section(test, evaluation.examples, predict)
    except (LookupError, TypeError, ValueError) as error:
        # A user's subclass may have replaced the metrics or predictions that the section reads.
        if not is_import_path(experiment.config.task):
            raise
        log_info(
            f"The report shows only the highest losses, because create_report_section of "
            f"{experiment.config.task} raised {error!r}."
        )
        return Task.create_report_section(task, test, evaluation.examples, predict)


def _create_predict_function(experiment: Experiment, variables: Variables) -> Predict:
    predict_batch = experiment.model.predict_once
    # Evaluation has shown that a batch of this size fits on a device.
    max_batch_size = math.ceil(experiment.config.train.batch_size / jax.device_count())

    def predict(indices: np.ndarray) -> np.ndarray:
        batch_count = math.ceil(len(indices) / max_batch_size)
        # Padded with repeats, so that one compilation serves all batches.
        batches = np.resize(indices, (batch_count, math.ceil(len(indices) / batch_count)))
        inputs = (experiment.dataset.test.read(batch)["inputs"] for batch in batches)
        outputs = [jax.device_get(predict_batch(variables, x)) for x in inputs]
        return np.concatenate(outputs)[: len(indices)]

    return predict
