"""Training jobs in worker processes, which reproduce the state of the calling process."""

import concurrent.futures
import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import cloudpickle
import jax
import loky

from qcnn_jax.comparison.capacity import Machine
from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.comparison.job_queue import JobQueue
from qcnn_jax.comparison.jobs import Job, claim_job, train_job
from qcnn_jax.comparison.shared_arrays import SharedArrays, open_shared_arrays, share_arrays
from qcnn_jax.data.request import Arrays
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import redirect_notices, show_notice
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.runtime.signals import defer_interrupts
from qcnn_jax.runtime.workers import Worker, assign_cores, stop_workers
from qcnn_jax.tasks.probing import hash_program
from qcnn_jax.training.experiment import Experiment

_POLL_SECONDS = 0.1
_DEVICE_OPTIONS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


class WorkerSetupError(Exception):
    """A worker cannot reproduce a run, which the calling process may still be able to train."""


class CustomProgram(NamedTuple):
    """A user's code as the calling process has it, which may differ from its file.

    Attributes:
        job: A job that uses the code.
        program_hash: The `hash_program` of that job's model.
        main_objects: The pickled objects of `__main__` that its config names.
    """

    job: Job
    program_hash: str
    main_objects: bytes


def describe_custom_program(job: Job, builder: ExperimentBuilder) -> CustomProgram | None:
    """Returns None for built-in code. Raises `WorkerSetupError` if a worker cannot have it."""
    paths = (job.config.model.name, job.config.model.algebra, job.config.task)
    if not any(map(is_import_path, paths)):
        return None
    model = builder.build_job(job).model
    names = {x.partition(":")[2].partition(".")[0] for x in paths if x.startswith("__main__:")}
    with _translate_setup_errors():
        objects = cloudpickle.dumps({x: getattr(sys.modules["__main__"], x) for x in names})
        return CustomProgram(job, hash_program(model), objects)


class WorkerPool(contextlib.ExitStack):
    """Workers that each have one device. Closing it saves their checkpoints and stops them."""

    def __init__(
        self, machine: Machine, worker_count: int, arrays: Arrays | None, format_version: int
    ) -> None:
        super().__init__()
        self.worker_count = worker_count
        self._workers: list[Worker] = []
        self._current_keys: dict[Hashable, str] = {}
        self._setups: dict[Worker, _WorkerSetup] = {}
        with contextlib.ExitStack() as stack, _translate_setup_errors():
            shared_arrays = None if arrays is None else stack.enter_context(share_arrays(arrays))
            stack.callback(stop_workers, self._workers)
            thread_count = max(1, machine.core_count // worker_count)
            for index, cores in enumerate(assign_cores(worker_count, machine.core_count)):
                self._workers.append(worker := Worker(thread_count, cores))
                options = _get_jax_options(machine, index)
                self._setups[worker] = _WorkerSetup(options, shared_arrays, format_version)
            self.push(stack.pop_all())

    def run(
        self,
        jobs: Sequence[Job],
        custom_programs: Mapping[str, CustomProgram | None],
        on_complete: Callable[[Job], None],
    ) -> None:
        """Returns when each job is complete. `custom_programs` are by `Job.program_key`."""
        queue = JobQueue(jobs, self._current_keys)
        running: dict[Worker, tuple[Job, Future[list[str] | None]]] = {}
        with defer_interrupts() as signals:
            while (queue or running) and not signals:
                for worker in self._workers:
                    if worker not in running and (job := queue.take(worker)):
                        arguments = (self._setups[worker], custom_programs[job.program_key])
                        with _translate_worker_exit(job):
                            running[worker] = job, worker.submit(_run_job, job, *arguments)
                _wait_for_any([future for _, future in running.values()])
                for worker, (job, future) in list(running.items()):
                    if future.done() and not signals:
                        del running[worker]
                        with _translate_worker_exit(job):
                            notices = future.result()
                        if notices is None:
                            queue.defer(job)
                            continue
                        for notice in notices:
                            show_notice(notice)
                        on_complete(job)
            if signals:
                # Before the signal is raised again, because SIGTERM runs no cleanup.
                self.close()
                show_notice("Stopped and saved. The same command resumes.")


class _WorkerSetup(NamedTuple):
    jax_options: dict[str, Any]
    arrays: SharedArrays | None
    format_version: int


class _WorkerState:
    """What a worker keeps from one job to the next."""

    def __init__(self, setup: _WorkerSetup) -> None:
        for name, value in setup.jax_options.items():
            # Some options exist only after a module of JAX is imported.
            if jax.config.values.get(name, value) != value:
                jax.config.update(name, value)
        _import_tensorboard_without_torch()
        arrays = None if setup.arrays is None else open_shared_arrays(setup.arrays)
        self._builder = ExperimentBuilder(setup.format_version, arrays)
        self._verified_keys: set[str] = set()

    def build(self, job: Job, custom: CustomProgram | None) -> Experiment:
        """Builds the experiment of `job`, after checking that its custom code is the caller's."""
        if custom and job.program_key not in self._verified_keys:
            vars(sys.modules["__main__"]).update(cloudpickle.loads(custom.main_objects))
            if hash_program(self._builder.build_job(custom.job).model) != custom.program_hash:
                raise WorkerSetupError("the custom code differs after it is imported again")
            self._verified_keys.add(job.program_key)
        return self._builder.build_job(job)


_worker_state: _WorkerState | None = None


def _run_job(job: Job, setup: _WorkerSetup, custom: CustomProgram | None) -> list[str] | None:
    """Runs in a worker. Returns the run's notices, or None if another process holds the job."""
    global _worker_state
    if (claim := claim_job(job)) is None:
        return None
    notices: list[str] = []
    with claim, redirect_notices(notices.append):
        with _translate_setup_errors():
            _worker_state = _worker_state or _WorkerState(setup)
            experiment = _worker_state.build(job, custom)
        train_job(job, experiment)
    return notices


def _import_tensorboard_without_torch() -> None:
    """It would import PyTorch where that is installed, which takes seconds and 0.5 GB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("tensorboardX")
        finally:
            del sys.modules["torch"]


def _get_jax_options(machine: Machine, worker_index: int) -> dict[str, Any]:
    """Returns the JAX settings of this thread, with one device in place of its own."""
    options = jax.config.values | {"jax_num_cpu_devices": 1, "jax_default_device": None}
    if machine.gpu_ids:
        gpu_id = machine.gpu_ids[worker_index % len(machine.gpu_ids)]
        options |= dict.fromkeys(_DEVICE_OPTIONS, str(gpu_id))
    return options


def _wait_for_any(futures: Sequence[Future[Any]]) -> None:
    if futures:
        concurrent.futures.wait(futures, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
    else:
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _translate_setup_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pickling and importing a user's code raise any type.
        raise WorkerSetupError(str(error) or type(error).__name__) from error


@contextlib.contextmanager
def _translate_worker_exit(job: Job) -> Iterator[None]:
    try:
        yield
    except loky.BrokenProcessPool as error:
        cause = "exited unexpectedly"
        if "SIGKILL" in str(error):
            cause = "was killed, probably because the machine ran out of memory"
        raise UserError(
            f"The worker for {job.label} {cause}. The same command resumes; a lower --jobs, such "
            "as --jobs=1, takes less memory."
        ) from error
