"""`evaluate` and `report`: testing a saved run on its data."""

import os
from pathlib import Path
from typing import Any

from qcnn_jax.config import update_config
from qcnn_jax.data.request import Arrays
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import Factory
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime.files import PathLike, get_absolute_path
from qcnn_jax.runtime.memory import translate_oom_error
from qcnn_jax.tasks.saved_model import CustomCode, build_saved_model
from qcnn_jax.training.evaluation import EvaluationResult, Evaluator
from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset, select_arrays
from qcnn_jax.training.resume import check_same_data
from qcnn_jax.training.run_report import write_report
from qcnn_jax.training.settings import find_undeclared_settings, reject_unused_settings
from qcnn_jax.training.step import TrainingProgram


def evaluate(
    workdir: PathLike,
    *,
    checkpoint: str = "best",
    batch_size: int | None = None,
    data_dir: PathLike | None = None,
    data: Arrays | None = None,
    model: str | Factory | None = None,
    task: str | None = None,
    algebra: str | None = None,
) -> dict[str, Any]:
    """Tests a saved run, on any number of devices. It writes nothing to the run directory.

    Args:
        workdir: The run directory.
        checkpoint: "best" or "last".
        batch_size: The batch size over all devices, by default that of training.
        data_dir: The location of the run's data, if it has moved.
        data: The run's arrays, if it was trained on some from Python.
        model: For a run of a custom model, its factory or its "module:factory".
        task: For a run of a custom task, its "module:Class".
        algebra: For a run of a custom algebra, its "module:name".

    Returns:
        `test_loss`, the task's metrics such as `test_accuracy`, `test_examples` and
        `checkpoint_step`.

    Raises:
        UserError: The run has no such checkpoint, or its data or its custom model has changed.

    Example:
        ```py
        metrics = qcnn_jax.evaluate("runs/demo", checkpoint="last")
        ```
    """
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be above 0, got {batch_size}.")
    run_directory = RunDirectory(workdir)
    experiment = _load_experiment(
        run_directory, checkpoint, data_dir, data, CustomCode(model, task, algebra)
    )
    return _test_checkpoint(experiment, run_directory, checkpoint, batch_size).summary


def report(
    workdir: PathLike,
    *,
    data_dir: PathLike | None = None,
    data: Arrays | None = None,
    model: str | Factory | None = None,
    task: str | None = None,
    algebra: str | None = None,
) -> Path:
    """Tests a run's best checkpoint and writes `report.html`, also for an unfinished run.

    Args:
        workdir: The run directory.
        data_dir: The location of the run's data, if it has moved.
        data: The run's arrays, if it was trained on some from Python.
        model: For a run of a custom model, its factory or its "module:factory".
        task: For a run of a custom task, its "module:Class".
        algebra: For a run of a custom algebra, its "module:name".

    Returns:
        The path of the report.

    Raises:
        UserError: The run has no checkpoint, or its data or its custom model has changed.
    """
    run_directory = RunDirectory(workdir)
    experiment = _load_experiment(
        run_directory, "best", data_dir, data, CustomCode(model, task, algebra)
    )
    evaluation = _test_checkpoint(experiment, run_directory, "best")
    result = evaluation.summary | (run_directory.read_result() or {})
    write_report(experiment, run_directory, evaluation, result)
    return run_directory.report_path


def _test_checkpoint(
    experiment: Experiment,
    run_directory: RunDirectory,
    checkpoint: str,
    batch_size: int | None = None,
) -> EvaluationResult:
    setting = "the --batch_size of qcnn eval"
    evaluator = Evaluator(experiment, batch_size or experiment.config.train.batch_size, setting)
    with translate_oom_error(setting):
        return evaluator.test(run_directory, checkpoint)


def _load_experiment(
    run_directory: RunDirectory,
    checkpoint: str,
    data_dir: PathLike | None,
    data: Arrays | None,
    code: CustomCode,
) -> Experiment:
    task_model = build_saved_model(run_directory, code)
    config = task_model.config
    run_directory.checkpoints.find_step(checkpoint)  # Fails before the data is loaded.
    if data is not None:
        config = select_arrays(config, data, data_dir)
    elif data_dir is not None:
        config = update_config(config, {"data.dir": get_absolute_path(data_dir)})
        reject_unused_settings(find_undeclared_settings(config, task_model.factory))
    elif config.data.name == "npz" and not config.data.dir:
        raise UserError(
            "The run was trained on arrays from Python. Pass them as data=, or save them and give "
            "their location as --data_dir."
        )
    elif config.data.dir and not os.path.exists(config.data.dir):
        raise UserError(
            f"The run's data is not at {config.data.dir}. Give its location as --data_dir."
        )
    origin = RunOrigin.read(run_directory)
    dataset = load_run_dataset(config, origin, data)
    check_same_data(run_directory, dataset)
    return Experiment(config, origin, dataset, TrainingProgram.create(task_model))
