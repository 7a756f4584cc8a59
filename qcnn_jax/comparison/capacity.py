"""How many runs of a comparison this machine trains at a time."""

import math
import os
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import loky
import numpy as np

from qcnn_jax.errors import UserError
from qcnn_jax.runtime.memory import get_available_host_memory
from qcnn_jax.runtime.workers import can_start_workers
from qcnn_jax.training.experiment import Experiment

MAX_WORKERS = 256

# Rough costs on one CPU core. They only select the number of workers.
_STARTUP_SECONDS = 8.0
_RUN_SECONDS = 0.5
_EPOCH_SECONDS = 0.1
_STEP_SECONDS = 5e-4
_FORWARD_MULTIPLY_ADDS_PER_SECOND = 7e9
# A step on n cores is n ** 0.65 times as fast as on one: 1.57 times on two.
_CORE_SCALING_EXPONENT = 0.65
_GPU_SPEEDUP = 100

# The libraries, the compiler, and the batches that the input pipeline prepares.
_PROCESS_BYTES = 3 * 2**29
_BYTES_PER_PARAMETER = 40
_BYTES_PER_ACTIVATION = 32
# A GPU on which this process holds a larger fraction of the memory gets no worker.
_MAX_HELD_GPU_FRACTION = 0.25


class Machine(NamedTuple):
    """What workers may use.

    Attributes:
        gpu_ids: The GPUs, or None on a CPU.
    """

    core_count: int
    memory_bytes: int
    gpu_ids: tuple[int, ...] | None = None

    @classmethod
    def detect(cls) -> Self | None:
        """Returns None where all runs must train in this process, as on a TPU."""
        if not can_start_workers() or jax.default_backend() not in ("cpu", "gpu"):
            return None
        machine = cls(loky.cpu_count(), get_available_host_memory())
        if jax.default_backend() == "cpu":
            return machine
        gpu_ids = tuple(x.local_hardware_id for x in jax.local_devices() if not _is_held(x))
        return machine._replace(gpu_ids=gpu_ids) if gpu_ids else None


class JobCost(NamedTuple):
    """Estimates for one run.

    Attributes:
        host_seconds: The time of checkpoints and reports, which more cores do not shorten.
        compute_seconds: The time of the steps, on one CPU core.
        data_bytes: The host memory of a worker that has loaded the data.
        model_bytes: The memory of the state and of a step, on the device.
    """

    host_seconds: float
    compute_seconds: float
    data_bytes: int = 0
    model_bytes: int = 0

    @classmethod
    def estimate(cls, experiment: Experiment) -> Self:
        """Estimates the cost from the sizes of the model and of the data."""
        model, train = experiment.model, experiment.config.train
        batch_multiply_adds = train.batch_size * model.multiply_adds
        step_seconds = _STEP_SECONDS + batch_multiply_adds / _FORWARD_MULTIPLY_ADDS_PER_SECOND
        activation_count = train.batch_size * sum(math.prod(x.output) for x in model.layers)
        return cls(
            _RUN_SECONDS + _EPOCH_SECONDS * train.epochs,
            experiment.total_steps * step_seconds,
            _PROCESS_BYTES + 2 * _count_private_bytes(experiment),
            model.parameter_count * _BYTES_PER_PARAMETER + activation_count * _BYTES_PER_ACTIVATION,
        )


def check_job_count(jobs: int | None) -> None:
    """Raises `UserError` for an invalid value of `--jobs`."""
    if jobs is not None and not (isinstance(jobs, int | np.integer) and 1 <= jobs <= MAX_WORKERS):
        raise UserError(f"--jobs must be from 1 to {MAX_WORKERS}, got {jobs!r}.")


def initialize_backend_for_workers() -> None:
    """Starts JAX, unless it has started, so that it takes only the GPU memory that it uses."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    if name not in os.environ:
        os.environ[name] = "false"
        try:
            jax.devices()
        finally:
            del os.environ[name]


def choose_worker_count(
    machine: Machine, costs: Sequence[JobCost], current_count: int = 1, batch_fraction: float = 1
) -> int:
    """Returns the number of workers that finishes soonest. One stands for the calling process.

    Args:
        machine: The limits.
        costs: Those of each job of a batch.
        current_count: The number of workers that are running. Any other takes time to start.
        batch_fraction: This batch's part of the remaining work, and so of the time to start.
    """
    is_cpu = machine.gpu_ids is None
    worker_bytes = max(x.data_bytes + (x.model_bytes if is_cpu else 0) for x in costs)
    # The running workers' memory is not among the available bytes.
    memory_limit = machine.memory_bytes // max(worker_bytes, 1)
    memory_limit += current_count if current_count > 1 else 0
    device_count = machine.core_count if machine.gpu_ids is None else len(machine.gpu_ids)
    max_count = min(device_count, memory_limit, max(len(costs), current_count), MAX_WORKERS)

    def estimate_seconds(count: int) -> float:
        speedup = (device_count // count if is_cpu or count == 1 else 1) ** _CORE_SCALING_EXPONENT
        speedup *= 1 if is_cpu else _GPU_SPEEDUP
        seconds = [x.host_seconds + x.compute_seconds / speedup for x in costs]
        total_seconds = max(*seconds, math.ceil(len(costs) / count) * statistics.fmean(seconds))
        return total_seconds + (count != current_count) * _STARTUP_SECONDS * batch_fraction

    return min(range(1, max_count + 1), key=estimate_seconds, default=1)


def _is_held(device: jax.Device) -> bool:
    stats = device.memory_stats() or {}
    return stats.get("pool_bytes", 0) > _MAX_HELD_GPU_FRACTION * stats.get("bytes_limit", math.inf)


def _count_private_bytes(experiment: Experiment) -> int:
    """Returns the size of the dataset's arrays, except memory maps, which processes share."""
    splits = experiment.dataset.splits.values()
    arrays = {id(x): x for split in splits for x in (split.inputs, split.targets)}.values()
    return sum(x.nbytes for x in arrays if type(x) is np.ndarray)
