"""The order in which workers take the jobs of a comparison."""

import collections
import time
from collections.abc import Hashable, Iterable

from qcnn_jax.comparison.jobs import Job

RETRY_SECONDS = 2.0


class JobQueue:
    """Keeps each worker on one program while that has jobs, so that few workers compile it."""

    def __init__(
        self, jobs: Iterable[Job], current_keys: dict[Hashable, str] | None = None
    ) -> None:
        """`current_keys` has each worker's last program, and is updated."""
        self._jobs: dict[str, collections.deque[Job]] = {}
        for job in jobs:
            self._jobs.setdefault(job.program_key, collections.deque()).append(job)
        self._deferred_jobs: collections.deque[tuple[float, Job]] = collections.deque()
        self._current_keys = {} if current_keys is None else current_keys

    def __len__(self) -> int:
        return sum(map(len, self._jobs.values())) + len(self._deferred_jobs)

    def take(self, worker: Hashable) -> Job | None:
        """Removes the next job for `worker`. Returns None if none is due yet."""
        key = self._current_keys.get(worker)
        if key not in self._jobs:
            worker_counts = collections.Counter(self._current_keys.values())
            # The program with the most jobs for each of its workers.
            shares = {x: len(jobs) / (1 + worker_counts[x]) for x, jobs in self._jobs.items()}
            key = max(shares, key=lambda x: (not worker_counts[x], shares[x]), default=None)
        if key is None:
            is_due = self._deferred_jobs and self._deferred_jobs[0][0] <= time.monotonic()
            return self._deferred_jobs.popleft()[1] if is_due else None
        self._current_keys[worker] = key
        job = self._jobs[key].popleft()
        if not self._jobs[key]:
            del self._jobs[key]
        return job

    def defer(self, job: Job) -> None:
        """Puts back a job that another process holds. It is due after all others, and a delay."""
        self._deferred_jobs.append((time.monotonic() + RETRY_SECONDS, job))
