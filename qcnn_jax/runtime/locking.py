"""Locks between processes: `flock` where the file system has it, and a lease file elsewhere."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import filelock

from qcnn_jax.runtime.console import log_info

# A lease expires when it is not renewed for this long. All contenders must use the same value.
LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 30
_FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}
# The process ID, host name and start time that version 0.1 writes where there is no `flock`.
_LEGACY_LOCK_CONTENT = re.compile(rb"\d+\n\S+\n(\d+\n)?")


class LockHeldError(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def acquire_lock(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Holds the lock file `path`, which stays empty. The lock does not outlive a killed process.

    Without `flock`, the lock is a lease in `<path>.lease`. Even a non-blocking call then waits
    until the holder renews the lease, or until it expires after `LEASE_SECONDS`.

    Raises:
        LockHeldError: Another process holds the lock, and `blocking` is false.
    """
    try:
        try:
            # filelock's own fallback never expires if its holder was on another host.
            lock = filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=blocking)
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            lock = _acquire_lease(path.with_name(f"{path.name}.lease"), blocking=blocking)
    except filelock.Timeout:
        raise LockHeldError(path) from None
    with lock:
        yield


def is_foreign_lock_file(path: Path) -> bool:
    """Returns whether `path` exists and is not a lock file of this package."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    if not stat.S_ISREG(status.st_mode) or status.st_size > 1024:
        return True
    return status.st_size > 0 and not _LEGACY_LOCK_CONTENT.fullmatch(path.read_bytes())


def _acquire_lease(path: Path, *, blocking: bool) -> filelock.AcquireReturnProxy:
    lease = filelock.SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / _RENEWALS_PER_LEASE,
        on_compromise=_exit_on_lost_lease,
    )
    if blocking:
        return lease.acquire()
    with contextlib.suppress(filelock.Timeout):
        return lease.acquire(blocking=False)
    log_info(f"Waiting up to {LEASE_SECONDS:.0f} s to see whether the holder of {path} is running.")
    renewal_times = set()

    def is_renewed() -> bool:
        with contextlib.suppress(FileNotFoundError):
            renewal_times.add(path.stat().st_mtime_ns)
        return len(renewal_times) > 1

    return lease.acquire(timeout=2 * LEASE_SECONDS, cancel_check=is_renewed)


def _exit_on_lost_lease(compromise: filelock.LeaseCompromise) -> None:
    log_info(
        f"Exiting: the lease {compromise.lock_file} was lost ({compromise.reason}), so another "
        "process may be writing to the same files."
    )
    # This runs in the renewal thread, and a graceful shutdown would write a checkpoint.
    os._exit(1)
