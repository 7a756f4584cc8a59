"""`train`: a run from its config to its result."""

import collections
import importlib.metadata
import math
import platform
import time
from typing import Any

import jax
from ml_collections import ConfigDict

import qcnn_jax
from qcnn_jax.config import flatten_config, get_assigned_keys, load_config, validate_config
from qcnn_jax.data.request import Arrays
from qcnn_jax.data.sources import resolve_source_name
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.models.custom import import_custom_factory
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.state import TrainCounters
from qcnn_jax.runs.writer import RunWriter
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.console import log_progress
from qcnn_jax.runtime.files import PathLike, get_absolute_path, write_json
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.runtime.memory import translate_oom_error
from qcnn_jax.tasks import get_task_type
from qcnn_jax.tasks.probing import check_shard_independence
from qcnn_jax.training import resume, settings
from qcnn_jax.training.divergence import record_divergence
from qcnn_jax.training.evaluation import EvaluationResult, Evaluator, check_custom_metrics
from qcnn_jax.training.experiment import Experiment, load_run_dataset, select_arrays
from qcnn_jax.training.jackknife import save_pseudo_values
from qcnn_jax.training.loop import fit
from qcnn_jax.training.memory_checks import check_memory, check_memory_before_loading
from qcnn_jax.training.run_report import write_report


def train(
    config: ConfigDict | str, workdir: PathLike, *, data: Arrays | None = None
) -> dict[str, Any]:
    """Trains a model, then tests its best checkpoint.

    A stopped run resumes, and a finished one returns its result. Under `jax.distributed`, every
    process makes this call, and only the primary one writes.

    Args:
        config: The settings, which are not modified, or a name for `load_config`.
        workdir: The run directory, which is created if it does not exist.
        data: Arrays to train on, by the names that they would have in an .npz file.

    Returns:
        The content of `result.json`: `test_loss`, the task's metric such as `test_accuracy`,
        `parameters`, `wall_seconds` and more.

    Raises:
        UserError: A setting is invalid or has no effect, the data or the directory is unusable,
            or the loss is not finite.

    Example:
        ```py
        config = qcnn_jax.load_config("demo")
        config.train.epochs = 2
        result = qcnn_jax.train(config, "runs/demo")
        ```
    """
    start_time = time.monotonic()
    run_directory = RunDirectory(workdir)
    with distributed.distributed_context():
        # Validate all that needs no data.
        with distributed.propagate_errors():
            config = prepare_config(config, data)
            factory = import_custom_factory(config.model.name)
        distributed.check_same_across_processes(
            settings.get_result_settings(config, factory) | _get_environment()
        )
        config = resume.exempt_saved_settings(config, run_directory)
        with distributed.propagate_errors():
            settings.reject_unused_settings(settings.find_undeclared_settings(config, factory))
        distributed.run_on_primary_process(
            lambda: resume.check_same_settings(run_directory, config, factory)
        )

        # Load the data, and build the model for it.
        with distributed.propagate_errors():
            check_memory_before_loading(config, factory)
        origin = resume.find_origin(config, run_directory)
        with distributed.propagate_errors():
            dataset = load_run_dataset(config, origin, data)
            experiment = Experiment.create(config, origin, dataset, factory)
            settings.reject_unused_settings(settings.find_unused_settings(experiment))
            check_trainable(experiment)
        distributed.check_same_across_processes(
            {"The data's fingerprint": dataset.compute_fingerprint()}
        )
        return run_experiment(experiment, run_directory, start_time)


@translate_oom_error("train.batch_size")
def run_experiment(
    experiment: Experiment,
    run_directory: RunDirectory,
    start_time: float,
    is_tested: bool = True,
    min_save_seconds: float = 0,
) -> dict[str, Any]:
    """The second half of `train`. A comparison calls it for each seed of a compiled program.

    Without `is_tested`, as for a tuning run, it reads no test example and writes no report.
    `min_save_seconds` is as in `fit`.
    """
    evaluator = Evaluator(experiment, experiment.config.train.batch_size)
    # Without the lock, so that a finished run may be read-only.
    if result := resume.load_finished_result(experiment, run_directory):
        if is_tested:
            _reopen_finished_run(experiment, evaluator, run_directory, result)
        return result
    with RunWriter(run_directory) as writer:
        state, counters = resume.load_start_state(experiment, run_directory)
        _log_run_summary(experiment, run_directory, counters.step)
        start_time -= counters.wall_seconds
        if not experiment.is_finished(counters):
            with record_divergence(run_directory, experiment.model):
                counters = fit(
                    experiment, evaluator, writer, state, counters, start_time, min_save_seconds
                )
        evaluation = evaluator.test(run_directory) if is_tested else None
        if evaluation is not None:
            task, test = experiment.model.task, experiment.dataset.test
            save_pseudo_values(run_directory, task, test, evaluation.examples)
        result = _create_result(experiment, evaluation, counters, time.monotonic() - start_time)
        result = _write_result(run_directory, result)
        if evaluation is not None:
            write_report(experiment, run_directory, evaluation, result)
    return result


def prepare_config(config: ConfigDict | str, arrays: Arrays | None = None) -> ConfigDict:
    """Returns a validated copy of `config`, whose data paths hold from any working directory."""
    config = load_config(config) if isinstance(config, str) else validate_config(config)
    if arrays is not None:
        config = select_arrays(config, arrays)
    settings.check_choices(config)
    get_task_type(config.task).get_selection_metric(config)
    batch_size, device_count = config.train.batch_size, jax.device_count()
    if batch_size % device_count:
        raise UserError(
            f"train.batch_size={batch_size} does not divide over {device_count} devices. Use a "
            f"multiple of {device_count}, such as {batch_size + -batch_size % device_count}."
        )
    values = flatten_config(config)
    values |= {key: get_absolute_path(values[key]) for key in ("data.dir", "data.cache_dir")}
    values["data.name"] = resolve_source_name(config.data)
    return validate_config(values, assigned_keys=get_assigned_keys(config))


def check_trainable(experiment: Experiment) -> None:
    """Raises `UserError` for a model too large or dependent on the device count, or a bad task."""
    check_memory(experiment.model)
    if is_import_path(experiment.config.task):
        check_custom_metrics(experiment)
    is_sharded = jax.device_count() > 1 and experiment.config.train.trainable == "all"
    if experiment.model.factory and is_sharded and not experiment.origin.legacy:
        check_shard_independence(experiment.model)


def _reopen_finished_run(
    experiment: Experiment,
    evaluator: Evaluator,
    run_directory: RunDirectory,
    result: dict[str, Any],
) -> None:
    # Format version 1 has no model fingerprint, so only the test loss can show an edit.
    if experiment.model.factory and experiment.origin.legacy:
        loss = evaluator.test(run_directory).summary["test_loss"]
        if not math.isclose(loss, result["test_loss"], rel_tol=5e-3):
            raise UserError(
                f"The model has changed since {run_directory.path} was trained: its test loss is "
                f"{loss:.4g}, not {result['test_loss']:.4g}. Restore its code, or train in "
                "another workdir."
            )
    log_progress(f"The run in {run_directory.path} is already finished.")
    if not distributed.run_on_primary_process(run_directory.report_path.exists):
        write_report(experiment, run_directory, evaluator.test(run_directory), result)


def _create_result(
    experiment: Experiment,
    evaluation: EvaluationResult | None,
    counters: TrainCounters,
    seconds: float,
) -> dict[str, Any]:
    model, result = experiment.model, {} if evaluation is None else dict(evaluation.summary)
    if counters.best_metric is not None:
        name, _ = model.task.get_selection_metric(model.config)
        result[f"validation_{name}"] = counters.best_metric
    if experiment.dataset.missing_target_count:
        result["missing_targets"] = experiment.dataset.missing_target_count
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    versions = {"qcnn-jax": qcnn_jax.__version__, "python": platform.python_version()}
    return result | {
        "parameters": model.parameter_count,
        "multiply_adds": model.multiply_adds,
        "executed_multiply_adds": model.executed_multiply_adds,
        "epochs": counters.step // experiment.steps_per_epoch,
        "steps": counters.step,
        "wall_seconds": seconds,
        "images_per_second": counters.images_per_second,
        "versions": versions | {name: importlib.metadata.version(name) for name in packages},
        "devices": [device.device_kind for device in jax.devices()],
    }


@distributed.on_primary_process
def _write_result(run_directory: RunDirectory, result: dict[str, Any]) -> dict[str, Any]:
    # Removed first, so that a kill between the two files cannot leave an outdated report.
    run_directory.report_path.unlink(missing_ok=True)
    write_json(run_directory.result_path, result)
    return result


def _log_run_summary(experiment: Experiment, run_directory: RunDirectory, step: int) -> None:
    model, dataset = experiment.model, experiment.dataset
    details = f"{model.parameter_count:,} parameters"
    if not model.factory:
        details = f"{model.config.model.algebra}, {details}"
    data = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    shape = "x".join(map(str, dataset.input_shape))
    data += f" images of {shape}" if dataset.is_image else f" arrays of {shape} (channels last)"
    if names := dataset.class_names:
        data += f", in {len(names):,} classes: {format_truncated_list(names, 12)}"
    log_progress(
        f"Training {model.config.model.name} ({details}) in {run_directory.path}\n"
        f"Data: {data}\nDevices: {_describe_devices()}"
    )
    if step:
        log_progress(f"Resuming at step {step} of {experiment.total_steps}.")


def _describe_devices() -> str:
    """Names the devices, as in "2 x NVIDIA H100 (gpu)"."""
    kinds = collections.Counter(
        device.platform
        if device.device_kind == device.platform
        else f"{device.device_kind} ({device.platform})"
        for device in jax.devices()
    )
    description = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if jax.process_count() > 1:
        description += f", in {jax.process_count()} processes"
    return description


def _get_environment() -> dict[str, Any]:
    """Returns what processes must have in common to run the same programs."""
    return {
        "qcnn-jax": qcnn_jax.__version__,
        "jax": jax.__version__,
        "The number of local devices": jax.local_device_count(),
    }
