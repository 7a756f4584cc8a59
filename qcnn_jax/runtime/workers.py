"""Worker processes that have their own cores, and do not outlive their parent.

A worker imports this module before it is pinned, so it must import no library that starts threads.
"""

import _thread
import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

import loky

from qcnn_jax.runtime.allocator import keep_freed_memory

_CHECKPOINT_TIMEOUT_SECONDS = 120.0
_THREAD_COUNT_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_WORKER_ENVIRONMENT = {
    # loky would take compiled programs for a leak, and restart the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    # Otherwise JAX takes 75% of a GPU, of which the parent or another worker may hold a part.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

_call_lock = threading.Lock()


class Worker:
    """A process that runs calls in order. Unlike `multiprocessing`, loky needs no main guard."""

    def __init__(self, thread_count: int, cores: Collection[int] = ()) -> None:
        """The process is pinned to `cores`, if there are any."""
        # The worker sees the end of this pipe when it is closed, or when this process dies.
        self._stop_reader, self._stop_writer = multiprocessing.Pipe(duplex=False)
        self._executor = loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=_initialize_worker,
            initargs=(cores, self._stop_reader),
            env=_WORKER_ENVIRONMENT | dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count)),
        )

    def submit[T](self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Schedules a call. Its future raises `loky.BrokenProcessPool` if the process dies."""
        return self._executor.submit(_run_call, function, *arguments)

    def request_stop(self) -> None:
        """Makes the process exit, after it has left any `defer_interrupts` block."""
        self._stop_writer.close()

    def join(self, *, kill: bool = False) -> None:
        """Waits for the process to exit."""
        self._executor.shutdown(kill_workers=kill)
        self._stop_reader.close()


def stop_workers(workers: Sequence[Worker]) -> None:
    """Lets each worker save its checkpoint and exit. Ctrl-C during the wait kills them."""
    for worker in workers:
        worker.request_stop()
    try:
        for worker in workers:
            worker.join()
    finally:
        for worker in workers:
            worker.join(kill=True)
    # Both hold semaphores, which loky reports as leaked if SIGTERM ends this process first.
    multiprocessing.active_children()
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(timeout=1)


def can_start_workers() -> bool:
    """Returns whether the platform has signal masks, and this process may have children."""
    return os.name == "posix" and not multiprocessing.current_process().daemon


def assign_cores(worker_count: int, core_count: int) -> list[list[int]]:
    """Returns equally many cores for each worker, or none where pinning would not help."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    # Under a cgroup quota, other containers may use the cores that this one would select.
    share = core_count // worker_count if len(cores) == core_count else 0
    ordered_cores = sorted(cores, key=_locate_core)
    return [ordered_cores[index * share : (index + 1) * share] for index in range(worker_count)]


def _locate_core(core: int) -> tuple[int, ...]:
    """Returns a sort key under which the hardware threads of a physical core are adjacent."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return *(int((topology / x).read_text()) for x in ("physical_package_id", "core_id")), core
    except OSError:
        return (core,)


def _initialize_worker(cores: Collection[int], stop_reader: Connection) -> None:
    # A terminal and SLURM signal every process. With the parent's request to stop, that would be
    # a second interrupt, which skips the checkpoint. Later threads inherit the mask and the cores.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if cores:
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_exit_on_stop_request, args=(stop_reader,), daemon=True).start()
    keep_freed_memory()
    # Importing and tracing create many objects and little garbage.
    gc.set_threshold(100_000)
    # Orbax logs each failure that it also raises, and the parent reports that.
    logging.disable(logging.ERROR)


def _run_call[T](function: Callable[..., T], *arguments: object) -> T:
    with _call_lock:
        try:
            return function(*arguments)
        finally:
            # `os._exit` would discard what a custom model has printed.
            with contextlib.suppress(OSError, AttributeError):
                sys.stdout.flush()


def _exit_on_stop_request(stop_reader: Connection) -> None:
    with contextlib.suppress(EOFError):
        stop_reader.recv_bytes()
    # Outside `defer_interrupts` there is no progress to save, and a compilation may take minutes.
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        _thread.interrupt_main()
        _call_lock.acquire(timeout=_CHECKPOINT_TIMEOUT_SECONDS)
    os._exit(0)
