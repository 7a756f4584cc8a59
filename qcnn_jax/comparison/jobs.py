"""One run of a comparison: claiming it among processes, and training it."""

import contextlib
import time
from typing import NamedTuple

from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config
from qcnn_jax.errors import DivergenceError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime.console import log_info, redirect_notices
from qcnn_jax.runtime.locking import LockHeldError, acquire_lock
from qcnn_jax.training.divergence import read_divergence
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.trainer import run_experiment

_CLAIM_NAME = ".claim"
# A checkpoint takes a fifth of the time of a small network's epoch.
_MIN_SAVE_SECONDS = 20.0


class Job(NamedTuple):
    """One run of a comparison.

    Attributes:
        config: Its complete settings, with its seed.
        label: Its name in messages.
        program_key: Jobs with the same key can share a compilation.
        step_count: The number of its steps, unless it stops early.
        is_tested: False for a tuning run, which gets no test evaluation and no report.
    """

    config: ConfigDict
    run_directory: RunDirectory
    label: str
    program_key: str
    step_count: int
    is_tested: bool = True


def is_complete(job: Job) -> bool:
    """Returns whether the run has finished or diverged, judging only by its small files."""
    run = job.run_directory
    has_outputs = run.result_path.exists() and (run.report_path.exists() or not job.is_tested)
    return _has_started(job) and bool(has_outputs or read_divergence(run))


def claim_job(job: Job) -> contextlib.ExitStack | None:
    """Returns a context that holds the job, or None if another process holds it.

    The run's own lock would not do: it is taken after the data is loaded, and contention for it
    is an error.
    """
    claim, path = contextlib.ExitStack(), job.run_directory.path
    try:
        path.mkdir(parents=True, exist_ok=True)
        # Without `flock`, each attempt logs that it waits for a lease.
        with redirect_notices(lambda _: None):
            claim.enter_context(acquire_lock(path / _CLAIM_NAME, blocking=False))
    except LockHeldError:
        return None
    except OSError:
        pass  # The run's own lock fails too, and explains why.
    return claim


def train_job(job: Job, experiment: Experiment) -> None:
    """Trains the run until it finishes or diverges. A complete run is only verified."""
    # Without a checkpoint, nothing has verified that the data and the model are still the same.
    if _has_started(job) and (record := read_divergence(job.run_directory)):
        log_info(f"The run in {job.run_directory.path} has already diverged. {record['problem']}")
        return
    try:
        run_experiment(
            experiment, job.run_directory, time.monotonic(), job.is_tested, _MIN_SAVE_SECONDS
        )
    except DivergenceError as error:
        log_info(
            f"{job.label}: {error.problem} The run counts as diverged, and the comparison "
            "continues."
        )


def _has_started(job: Job) -> bool:
    """Returns whether the run has a checkpoint, and exactly the settings of `job`."""
    run = job.run_directory
    return run.has_checkpoint and flatten_config(run.read_config()) == flatten_config(job.config)
