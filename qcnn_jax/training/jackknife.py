"""Jackknife pseudo-values of a run's test metric, which show how it varies with the test sample.

They exist for any metric, and a comparison reads them without importing the task.
"""

import hashlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.files import read_arrays, write_arrays
from qcnn_jax.tasks.base import ExampleMetrics, Task

# Each unit costs one reduction of the whole split, so a large split has fewer.
_MIN_UNITS, _MAX_UNITS = 24, 128
_MAX_REDUCED_VALUES = 2**24


class PseudoValues(NamedTuple):
    """One number for each test unit: a group, a distinct example, or a block of either.

    Their mean is the metric, and the standard error of that mean is the jackknife's.

    Attributes:
        units_hash: Equal for runs whose units hold the same examples, so that they can be paired.
    """

    values: np.ndarray
    units_hash: str


def assign_units(test: Split, class_count: int) -> np.ndarray:
    """Returns the unit of each example, which does not depend on their order."""
    keys = test.digests if test.groups is None else test.groups
    unit_count = _MAX_REDUCED_VALUES // (len(test) * max(class_count, 1))
    return np.unique(keys, return_inverse=True)[1] % np.clip(unit_count, _MIN_UNITS, _MAX_UNITS)


def compute_pseudo_values(
    reduce_metric: Callable[[ExampleMetrics], float], examples: ExampleMetrics, units: np.ndarray
) -> np.ndarray:
    """Returns the pseudo-value of each of `units`, centered on the metric of all `examples`."""
    metric, unit_count = reduce_metric(examples), units.max() + 1
    if unit_count == 1:
        return np.array([metric], float)
    masks = (units != unit for unit in range(unit_count))
    estimates = np.array(
        [reduce_metric({name: x[mask] for name, x in examples.items()}) for mask in masks], float
    )
    return metric + (unit_count - 1) * (estimates.mean() - estimates)


@distributed.on_primary_process
def save_pseudo_values(
    run: RunDirectory, task: Task, test: Split, examples: ExampleMetrics
) -> None:
    """Saves those of the metric that selects the checkpoint."""
    name, _ = task.get_selection_metric(task.config)
    units = assign_units(test, len(task.class_names))
    try:
        with warnings.catch_warnings(action="ignore"):
            values = compute_pseudo_values(lambda x: task.reduce_metrics(x)[name], examples, units)
    except Exception:  # A custom metric may be undefined on a subset, which must not fail the run.
        values = np.full(units.max() + 1, np.nan)
    order = np.lexsort((units, test.digests))
    digest = hashlib.sha256(test.digests[order].tobytes() + units[order].astype("<i8").tobytes())
    write_arrays(run.jackknife_path, values=values, units_hash=np.array(digest.hexdigest()))


def read_pseudo_values(run: RunDirectory) -> PseudoValues | None:
    """Returns None for a run of an earlier release, or if the metric is undefined on a subset."""
    if not run.jackknife_path.exists():
        return None
    values, units_hash = read_arrays(run.jackknife_path, "values", "units_hash")
    return PseudoValues(values, str(units_hash)) if np.isfinite(values).all() else None
