"""Running tasks in order on another thread, while this one keeps the devices busy."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class TaskQueue:
    """Runs tasks one at a time. After one fails, the later ones are skipped."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise."""
        return self._error is not None

    def submit(self, task: Callable[..., object], *arguments: Any) -> None:
        """Queues `task(*arguments)`."""
        self._executor.submit(self._run_task, task, arguments)

    def wait(self) -> None:
        """Blocks until the queue is empty. Raises the exception of a task that failed."""
        self._executor.submit(lambda: None).result()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Finishes the queued tasks and ends the thread. It reports no failure."""
        self._executor.shutdown()

    def _run_task(self, task: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        if not self.has_failed:
            try:
                task(*arguments)
            except BaseException as error:
                self._error = error
