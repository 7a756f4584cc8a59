"""The progress of a whole comparison, read from the metrics files of its runs.

So it covers the runs of this process, of its workers and of other machines alike.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from qcnn_jax.comparison.jobs import Job
from qcnn_jax.runtime.console import ProgressBar, show_notice

_BAR_POLL_SECONDS = 1.0
_LINE_POLL_SECONDS = 10.0
_POLLS_PER_LINE = 3
_TAIL_BYTES = 2**13


class ComparisonProgress:
    """Shows the runs and the time left: as a bar on a terminal, else as lines."""

    def __init__(self, total_steps: int, total_jobs: int) -> None:
        """The totals include the jobs of later batches."""
        self._total_steps, self._total_jobs = total_steps, total_jobs
        self._added_steps = self._added_jobs = 0
        # The incomplete jobs by their directories, each with its last logged step.
        self._active_jobs: dict[Path, tuple[Job, int]] = {}
        self._trained_steps = 0
        # The time and the trained steps from which the speed is measured, so not the start-up.
        self._baseline: tuple[float, int] | None = None
        self._lock, self._is_closed = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        bar_format = "{percentage:3.0f}%|{bar}| {desc}"
        self._bar = ProgressBar(total=1, bar_format=bar_format, leave=False)
        self._thread = threading.Thread(target=self._refresh_until_closed, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._thread.join()
        self._bar.close()

    @property
    def later_steps(self) -> int:
        """The steps of the jobs that have not been added yet."""
        return max(0, self._total_steps - self._added_steps)

    def add_jobs(self, jobs: Iterable[Job]) -> None:
        """Follows `jobs`. The steps that they have already taken do not count toward the speed."""
        with self._lock:
            for job in jobs:
                self._active_jobs[job.run_directory.path] = job, _read_last_step(job)
                self._added_steps += job.step_count
                self._added_jobs += 1

    def complete_job(self, job: Job) -> None:
        """Counts all of the job's steps as done, also if it stopped early."""
        with self._lock:
            self._update_step(job)
            del self._active_jobs[job.run_directory.path]

    def measure(self) -> tuple[float, str]:
        """Returns the completed fraction, and a description with the time left."""
        with self._lock:
            left = [self._update_step(job) for job, _ in list(self._active_jobs.values())]
            steps_left = self.later_steps + sum(left)
            total_steps = self.later_steps + self._added_steps
            complete_count = self._added_jobs - sum(map(bool, left))
            text = f"{complete_count:,} of {max(self._total_jobs, self._added_jobs):,} runs"
            if self._baseline is None and self._trained_steps:
                self._baseline = time.monotonic(), self._trained_steps
            if self._baseline and (step_count := self._trained_steps - self._baseline[1]):
                step_seconds = (time.monotonic() - self._baseline[0]) / step_count
                text += f", {ProgressBar.format_interval(step_seconds * steps_left)} left"
        return 1 - steps_left / total_steps if total_steps else 0, text

    def _update_step(self, job: Job) -> int:
        """Returns the number of steps that `job` has left."""
        _, previous_step = self._active_jobs[job.run_directory.path]
        step = max(previous_step, _read_last_step(job))
        self._trained_steps += step - previous_step
        self._active_jobs[job.run_directory.path] = job, step
        return job.step_count - step

    def _refresh_until_closed(self) -> None:
        poll_seconds = _LINE_POLL_SECONDS if self._bar.disable else _BAR_POLL_SECONDS
        poll_count = 0
        while not self._is_closed.wait(poll_seconds):
            fraction, text = self.measure()
            poll_count += 1
            if not self._bar.disable:
                self._bar.n = fraction
                self._bar.set_description_str(text)
            elif poll_count % _POLLS_PER_LINE == 0:
                show_notice(f"{fraction:.0%}, {text}")


def _read_last_step(job: Job) -> int:
    """Returns the step of the last complete line of the run's metrics, or 0."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError),
        job.run_directory.metrics_path.open("rb") as file,
    ):
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return min(int(json.loads(file.read().split(b"\n")[-2])["step"]), job.step_count)
    return 0
