"""Writing a run. Every process makes the same calls, and only the primary one touches files."""

import contextlib
import copy
from collections.abc import Iterator
from typing import NoReturn

import jax
import numpy as np

from qcnn_jax.errors import DivergenceError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.metrics import MetricsWriter
from qcnn_jax.runs.state import TrainCounters, TrainState
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.background import TaskQueue


class RunWriter(contextlib.ExitStack):
    """A context that holds the lock of `run_directory`, and writes its metrics and checkpoints.

    One background thread writes both, in the order of the calls, and nothing after a failure. So
    the files pass through the same states as if training had waited for each write.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        super().__init__()
        self._run_directory = run_directory
        self._metrics: MetricsWriter | None = None
        self._writes = TaskQueue()
        distributed.run_on_primary_process(lambda: self.enter_context(run_directory.acquire_lock()))

    @contextlib.contextmanager
    def open_metrics(self, step: int) -> Iterator[None]:
        """Opens the metrics files, to append after `step`. Every write ends within this context."""
        if distributed.is_primary_process():
            self._metrics = MetricsWriter(self._run_directory.metrics_path, step)
        try:
            yield
            self.wait_for_writes()
        finally:
            self._writes.close()
            if self._metrics:
                self._metrics.close()

    def write_metrics(self, step: int, epoch: int, values: dict[str, float]) -> None:
        """Queues a line of metrics. It does not wait for other processes."""
        if self._metrics:
            self._writes.submit(self._metrics.write, step, epoch, values)

    def save_checkpoint(self, state: TrainState, counters: TrainCounters) -> None:
        """Queues a checkpoint of copies of its arguments, after the metrics up to its step."""

        @distributed.on_primary_process
        def queue_if_finite() -> bool:
            # Waiting for the previous save keeps only one copy of the state in memory.
            self._writes.wait()
            # On a CPU, `device_get` returns views of the buffers that the next dispatch donates.
            snapshot = jax.tree.map(np.array, jax.device_get(state))
            if not _is_finite(snapshot):
                return False
            if self._metrics:
                self._writes.submit(self._metrics.sync)
            self._writes.submit(
                self._run_directory.checkpoints.save, snapshot, copy.deepcopy(counters)
            )
            return True

        if not queue_if_finite():
            self.raise_divergence(
                f"The weights or their updates are not finite at step {counters.step}."
            )

    @distributed.on_primary_process
    def wait_for_writes(self) -> None:
        """Blocks until all that is queued is on disk. Raises the error of a write that failed."""
        self._writes.wait()

    def check_writes(self) -> None:
        """Raises the error of a write that has already failed."""
        if distributed.all_reduce_max(self._writes.has_failed):
            self.wait_for_writes()

    def raise_divergence(self, problem: str) -> NoReturn:
        """Raises `DivergenceError` with the remedy, for a message about non-finite values."""
        self.wait_for_writes()
        advice = f"{problem} Try a lower optimizer.learning_rate"
        if steps := distributed.run_on_primary_process(self._run_directory.checkpoints.list_steps):
            advice += f" in another workdir; the checkpoint of step {steps[0]} is intact"
        raise DivergenceError(f"{advice}.", problem)


def _is_finite(state: TrainState) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
