"""Exclusive write access to a directory under `data.cache_dir`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.locking import LockHeldError, acquire_lock


@contextlib.contextmanager
def lock_cache_directory(directory: Path, *, mode: int = 0o777) -> Iterator[None]:
    """Creates and locks `directory`. An `OSError` on a path in it becomes a `UserError`."""
    is_locked = False
    try:
        directory.mkdir(mode=mode, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(acquire_lock(directory / "lock", blocking=False))
            except LockHeldError:
                log_info(f"Waiting for another process to finish writing {directory}")
                stack.enter_context(acquire_lock(directory / "lock"))
            is_locked = True
            yield
    except OSError as error:
        if is_locked and not Path(os.fsdecode(error.filename or "")).is_relative_to(directory):
            raise
        raise UserError(
            f"Cannot write to the cache {directory}: {error.strerror or error}. Set "
            "data.cache_dir to a writable directory with enough free space."
        ) from error
