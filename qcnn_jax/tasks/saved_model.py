"""Building the model of a saved run."""

import shlex
from typing import Any, NamedTuple

import numpy as np

from qcnn_jax.config import flatten_config, validate_config
from qcnn_jax.data import DataSpec, migrate_digests
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import Factory, import_custom_factory
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.saved_run import SavedRun
from qcnn_jax.runs.state import Variables
from qcnn_jax.runs.trees import match_structure
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.tasks.probing import Fingerprint, compute_fingerprint, find_fingerprint_difference
from qcnn_jax.tasks.task_model import TaskModel


class CustomCode(NamedTuple):
    """The user's own code that the caller has named, and so allows a saved run to import."""

    model: str | Factory | None = None
    task: str | None = None
    algebra: str | None = None


NO_CUSTOM_CODE = CustomCode()
# The field of `CustomCode` -> the setting that it replaces.
_CUSTOM_KEYS = {"model": "model.name", "task": "task", "algebra": "model.algebra"}


def build_saved_model(run: SavedRun, code: CustomCode = NO_CUSTOM_CODE) -> TaskModel:
    """Builds a run's model without its data.

    A saved name is never imported, or opening an untrusted run would execute code.
    """
    config, manifest = run.read_config(), run.read_manifest()
    _check_custom_code(run, flatten_config(config), code)
    # The caller's names replace the saved ones, since the code may have moved.
    names = {
        "task": code.task or config.task,
        "model.algebra": code.algebra or config.model.algebra,
    }
    task_model = TaskModel(
        validate_config(flatten_config(config) | names, assigned_keys=set()),
        DataSpec.from_json(manifest["data"]),
        import_custom_factory(code.model) if isinstance(code.model, str) else code.model,
        legacy=manifest["format_version"] == 1,
    )
    if task_model.has_custom_code and manifest.get("model"):
        check_same_model(run, compute_fingerprint(task_model, training=False))
    return task_model


def _check_custom_code(run: SavedRun, saved: dict[str, Any], code: CustomCode) -> None:
    for field, value in code._asdict().items():
        name = saved[_CUSTOM_KEYS[field]]
        if value is None and is_import_path(name):
            raise UserError(
                f"{run.path} holds a run of the custom {field} {name!r}, which is "
                f"imported only on request. If you trust it, pass --{field}={shlex.quote(name)} "
                f"(in Python, {field}={name!r})."
            )
        if value is not None and not is_import_path(name):
            raise UserError(f"{run.path} holds a run of the built-in {name}. Omit --{field}.")
        is_factory = field == "model" and not isinstance(value, str)
        if value is not None and not is_factory and not is_import_path(str(value)):
            raise UserError(f"--{field} must be MODULE:NAME, got {value!r}.")


def restore_saved_model(
    run: SavedRun, checkpoint: str, code: CustomCode
) -> tuple[TaskModel, Variables]:
    """Returns a run's model, and its variables at the "best" or the "last" `checkpoint`."""
    task_model = build_saved_model(run, code)
    variables = run.load_variables(checkpoint)
    return task_model, match_structure(variables, task_model.abstract_variables, run.path)


def read_current_digests(run: SavedRun) -> np.ndarray:
    """Returns the digests of the run's training examples, as the current format computes them."""
    manifest, digests = run.read_manifest(), run.read_trained_digests()
    # Those of a model file were migrated when it was exported.
    if manifest["format_version"] > 1 or not isinstance(run, RunDirectory):
        return digests
    is_labeled = bool(manifest["data"]["class_names"])
    return migrate_digests(run.read_config().data, digests, labeled=is_labeled)


def check_same_model(run: SavedRun, fingerprint: Fingerprint) -> None:
    """Raises `UserError` if the run recorded another fingerprint for its custom code."""
    saved = run.read_manifest().get("model")
    if saved and (difference := find_fingerprint_difference(saved, fingerprint)):
        raise UserError(
            f"The model has changed since {run.path} was trained: {difference}. "
            "Restore its code, or train in another workdir."
        )
