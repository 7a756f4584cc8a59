"""Deciding whether a run is fresh, resumed or finished, and whether its settings allow that."""

import dataclasses
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config, get_assigned_keys, validate_config
from qcnn_jax.data import Dataset
from qcnn_jax.data.groups import compute_group_digests
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import Factory
from qcnn_jax.models.pretrained import find_weights
from qcnn_jax.runs.directory import FORMAT_VERSION, RunDirectory
from qcnn_jax.runs.model_file import open_saved_run
from qcnn_jax.runs.saved_run import SavedRun
from qcnn_jax.runs.state import TrainCounters, TrainState
from qcnn_jax.runtime import distributed
from qcnn_jax.tasks.saved_model import check_same_model, read_current_digests
from qcnn_jax.training.experiment import Experiment, RunOrigin
from qcnn_jax.training.initialization import create_initial_state
from qcnn_jax.training.optimizers import depends_on_total_steps
from qcnn_jax.training.settings import get_result_settings


def exempt_saved_settings(config: ConfigDict, run_directory: RunDirectory) -> ConfigDict:
    """Returns `config`, without the assigned mark on keys whose value a started run has saved.

    So the command that started a run resumes it, even if it sets a key that has no effect.
    """

    @distributed.on_primary_process
    def find_saved_keys() -> list[str]:
        run_directory.check_usable()
        if not run_directory.has_checkpoint:
            return []
        saved = flatten_config(run_directory.read_config())
        return [key for key, value in flatten_config(config).items() if value == saved[key]]

    return validate_config(config, assigned_keys=get_assigned_keys(config) - {*find_saved_keys()})


def find_origin(
    config: ConfigDict, run_directory: RunDirectory, format_version: int = FORMAT_VERSION
) -> RunOrigin:
    """Returns the origin of a started run, or that of a fresh one with `format_version`."""

    @distributed.on_primary_process
    def read_origin() -> list[Any]:
        if run_directory.has_checkpoint:
            return list(RunOrigin.read(run_directory))
        if config.train.init_from:
            return list(
                _read_pretrained_origin(open_saved_run(config.train.init_from), format_version)
            )
        if config.model.weights:
            find_weights(config.model.weights)
        return list(RunOrigin(format_version))

    return RunOrigin(*read_origin())


def _read_pretrained_origin(source: SavedRun, format_version: int) -> RunOrigin:
    """Returns the origin of a fresh run of `format_version` that starts from `source`."""
    digests = read_current_digests(source) if format_version > 1 else source.read_trained_digests()
    return RunOrigin(format_version, digests, source.read_manifest()["data"]["class_names"])


def check_same_settings(
    run_directory: RunDirectory, config: ConfigDict, factory: Factory | None
) -> None:
    """Raises `UserError` if `config` would not have led to the state of a started run."""
    if not run_directory.has_checkpoint:
        return
    saved_config = run_directory.read_config()
    saved, current = flatten_config(saved_config), get_result_settings(config, factory)
    changed_keys = [key for key, value in current.items() if value != saved[key]]
    reason = ""
    if config.train.epochs > saved_config.train.epochs:
        if depends_on_total_steps(saved_config.optimizer):
            reason = " Its learning-rate schedule depends on the number of epochs."
        else:
            changed_keys.remove("train.epochs")
    if changed_keys:
        changes = ", ".join(f"{key}={saved[key]!r} (not {current[key]!r})" for key in changed_keys)
        raise UserError(
            f"{run_directory.path} holds a run with {changes}.{reason}\nChoose another workdir. "
            "To start there from this run's weights, set train.init_from to this directory."
        )


def check_same_data(run_directory: RunDirectory, dataset: Dataset) -> None:
    """Raises `UserError` if `dataset` is not the run's data, wherever that is now stored."""
    if run_directory.read_manifest()["data"]["fingerprint"] != dataset.compute_fingerprint():
        raise UserError(
            f"The data differs from what {run_directory.path} was trained on. Point to the same "
            "inputs and targets, or train in another workdir."
        )


def check_resumable(experiment: Experiment, run_directory: RunDirectory) -> None:
    """Raises `UserError` if a started run has other settings, other data or another model."""
    check_same_settings(run_directory, experiment.config, experiment.model.factory)
    check_same_data(run_directory, experiment.dataset)
    if experiment.model_fingerprint:
        check_same_model(run_directory, experiment.model_fingerprint)


@distributed.on_primary_process
def load_finished_result(
    experiment: Experiment, run_directory: RunDirectory
) -> dict[str, Any] | None:
    """Returns the result of a run that has nothing left to do. It needs no lock."""
    checkpoints = run_directory.checkpoints
    steps = checkpoints.list_steps()
    if not (steps and run_directory.result_path.exists() and checkpoints.is_intact(steps[0])):
        return None
    check_resumable(experiment, run_directory)
    is_finished = experiment.is_finished(checkpoints.load_counters(steps[0]))
    return run_directory.read_result() if is_finished else None


def load_start_state(
    experiment: Experiment, run_directory: RunDirectory
) -> tuple[TrainState, TrainCounters]:
    """Returns the latest checkpoint or a fresh state, and records the run. Needs the lock."""

    @distributed.on_primary_process
    def load_serialized() -> list[Any]:
        if run_directory.has_checkpoint:
            check_resumable(experiment, run_directory)
            state, counters = run_directory.checkpoints.recover(experiment.program.abstract_state)
        elif run_directory.result_path.exists():
            raise UserError(
                f"{run_directory.path} holds a result but no checkpoint. Choose another workdir."
            )
        else:
            state, counters = create_initial_state(experiment), TrainCounters()
        _write_metadata(experiment, run_directory)
        if not experiment.is_finished(counters):
            # The result of a shorter run, which is now extended.
            run_directory.result_path.unlink(missing_ok=True)
        return [jax.tree.leaves(state), dataclasses.asdict(counters)]

    leaves, counters = load_serialized()
    structure = jax.tree.structure(experiment.program.abstract_state)
    return jax.tree.unflatten(structure, leaves), TrainCounters(**counters)


def _write_metadata(experiment: Experiment, run_directory: RunDirectory) -> None:
    dataset, origin = experiment.dataset, experiment.origin
    manifest: dict[str, Any] = {
        "format_version": origin.format_version,
        "data": {
            **dataset.spec.to_json(),
            "fingerprint": dataset.compute_fingerprint(),
            "validation": dataset.validation.compute_fingerprint(),
            "test": dataset.test.compute_fingerprint(),
        },
    }
    manifest["metric"] = experiment.model.task.describe_metric(experiment.config)
    if experiment.model_fingerprint:
        manifest["model"] = experiment.model_fingerprint
    trained_digests = (dataset.train.digests, compute_group_digests(dataset.train))
    digests = {
        "before": origin.pretrained_digests,
        "after": np.union1d(origin.pretrained_digests, np.concatenate(trained_digests)),
    }
    run_directory.write_metadata(manifest, experiment.config, digests)
