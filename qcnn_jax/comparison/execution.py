"""Running the jobs of a comparison: in this process, or side by side in workers."""

import contextlib
import time
from collections.abc import Sequence
from typing import Self

import jax

from qcnn_jax.comparison.capacity import JobCost, Machine, check_job_count, choose_worker_count
from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.comparison.job_queue import RETRY_SECONDS, JobQueue
from qcnn_jax.comparison.jobs import Job as Job
from qcnn_jax.comparison.jobs import claim_job, is_complete, train_job
from qcnn_jax.comparison.pool import (
    CustomProgram,
    WorkerPool,
    WorkerSetupError,
    describe_custom_program,
)
from qcnn_jax.comparison.progress import ComparisonProgress
from qcnn_jax.data.request import Arrays
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import FORMAT_VERSION
from qcnn_jax.runtime.console import deduplicate_notices, log_info, redirect_notices, show_notice


class JobRunner:
    """Runs batches of jobs, and keeps its workers and their programs from one to the next."""

    def __init__(
        self,
        jobs: int | None = None,
        arrays: Arrays | None = None,
        format_version: int = FORMAT_VERSION,
        total_steps: int = 0,
        total_jobs: int = 0,
        builder: ExperimentBuilder | None = None,
    ) -> None:
        """Starts no process yet.

        Args:
            jobs: The number of concurrent runs, by default the fastest for each batch.
            arrays: The data, if it was passed from Python.
            format_version: That of new runs.
            total_steps: The steps of all batches, for the progress bar.
            total_jobs: The jobs of all batches.
            builder: One for the same `arrays` and `format_version`, which has loaded the data.
        """
        check_job_count(jobs)
        self._requested_count = jobs
        self._arrays, self._format_version = arrays, format_version
        self._builder = builder or ExperimentBuilder(format_version, arrays)
        self._progress = ComparisonProgress(total_steps, total_jobs)
        self._pool: WorkerPool | None = None
        self._costs: dict[str, JobCost] = {}
        self._custom_programs: dict[str, CustomProgram | None] = {}
        self._pending_jobs: dict[int, Job] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(deduplicate_notices())
        self._stack.enter_context(self._progress)
        self._stack.callback(self._close_pool)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, jobs: Sequence[Job]) -> None:
        """Returns when each of `jobs` has finished or diverged, here or on another machine."""
        self._pending_jobs = {id(job): job for job in jobs}
        self._progress.add_jobs(jobs)
        # Without a claim, so that a finished comparison may be read-only.
        for job in filter(is_complete, jobs):
            self._train_in_process(job)
        if self._pending_jobs:
            try:
                self._run_in_workers(list(self._pending_jobs.values()))
            except WorkerSetupError as error:
                self._close_pool()
                self._requested_count = 1
                log_info(f"Training one run at a time, because a worker process failed: {error}")
        self._run_in_process()

    def _run_in_workers(self, jobs: Sequence[Job]) -> None:
        """Runs all of `jobs`, or none if this process alone is the better choice."""
        machine = None if self._requested_count == 1 else Machine.detect()
        worker_count = self._choose_worker_count(machine, jobs) if machine else 1
        if machine is None and (self._requested_count or 1) > 1:
            raise WorkerSetupError(f"this process cannot share its {jax.default_backend()} devices")
        if self._pool and self._pool.worker_count != worker_count:
            self._close_pool()
        log_info(f"Training {len(jobs):,} run{'s' * (len(jobs) > 1)}, {worker_count} at a time.")
        if machine is None or worker_count == 1:
            return
        self._describe_custom_programs(jobs)
        self._pool = self._pool or WorkerPool(
            machine, worker_count, self._arrays, self._format_version
        )
        try:
            self._pool.run(jobs, self._custom_programs, self._complete_job)
        except UserError as error:
            # A batch that is too large for one GPU may fit on all of them together.
            if machine.gpu_ids and self._requested_count is None:
                raise WorkerSetupError(str(error)) from error
            raise

    def _choose_worker_count(self, machine: Machine, jobs: Sequence[Job]) -> int:
        current_count = self._pool.worker_count if self._pool else 1
        if self._requested_count:
            return min(self._requested_count, max(len(jobs), current_count))
        # These settings are for a debugger, which a worker does not have.
        if any(jax.config.values[name] for name in ("jax_disable_jit", "jax_debug_nans")):
            return 1
        for job in jobs:
            if job.program_key not in self._costs:
                self._costs[job.program_key] = JobCost.estimate(self._builder.build_job(job))
        step_count = sum(job.step_count for job in jobs)
        batch_fraction = step_count / max(1, step_count + self._progress.later_steps)
        costs = [self._costs[job.program_key] for job in jobs]
        return choose_worker_count(machine, costs, current_count, batch_fraction)

    def _describe_custom_programs(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.program_key not in self._custom_programs:
                self._custom_programs[job.program_key] = describe_custom_program(job, self._builder)

    def _run_in_process(self) -> None:
        queue = JobQueue(self._pending_jobs.values())
        while queue:
            if (job := queue.take(self)) is None:
                time.sleep(RETRY_SECONDS / 4)
            elif (claim := claim_job(job)) is None:
                queue.defer(job)
            else:
                with claim:
                    self._train_in_process(job)

    def _train_in_process(self, job: Job) -> None:
        with redirect_notices(show_notice):
            train_job(job, self._builder.build_job(job))
        self._complete_job(job)

    def _complete_job(self, job: Job) -> None:
        del self._pending_jobs[id(job)]
        self._progress.complete_job(job)

    def _close_pool(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.close()
