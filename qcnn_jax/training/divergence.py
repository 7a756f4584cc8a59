"""The record of a diverged run, which tells it from an interrupted one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from qcnn_jax.errors import DivergenceError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.files import read_json, write_json
from qcnn_jax.tasks.task_model import TaskModel

_RECORD_NAME = "divergence.json"


@contextlib.contextmanager
def record_divergence(run: RunDirectory, model: TaskModel) -> Iterator[None]:
    """Records a `DivergenceError` in `run`, and raises it again."""
    try:
        yield
    except DivergenceError as error:
        if distributed.is_primary_process():
            record = {
                "problem": error.problem,
                "parameters": model.parameter_count,
                "multiply_adds": model.multiply_adds,
                "executed_multiply_adds": model.executed_multiply_adds,
                "config": read_json(run.config_path),
                "manifest": run.read_manifest(),
            }
            write_json(run.path / _RECORD_NAME, record)
        raise


def read_divergence(run: RunDirectory) -> dict[str, Any] | None:
    """Returns the record, unless `run` has since finished, or restarted with other inputs."""
    path = run.path / _RECORD_NAME
    if run.result_path.exists() or not path.exists():
        return None
    record = read_json(path)
    inputs = {"config": read_json(run.config_path), "manifest": run.read_manifest()}
    return record if all(record.get(key) == value for key, value in inputs.items()) else None
