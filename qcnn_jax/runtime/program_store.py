"""The files of the program cache. Any failure is a cache miss, which costs only time.

An entry is a pickle that contains executable code. So it is loaded only if it matches its
checksum, belongs to this user and cannot be written by another.
"""

import contextlib
import hashlib
import os
import pickle
import re
import stat
import tempfile
import zlib
from pathlib import Path
from typing import Any

import jax

from qcnn_jax.runtime.files import get_cache_directory

MAX_STORE_BYTES = 2**30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}|\.\w+\.tmp")


def get_store_directory() -> Path:
    """Returns the directory of the entries, in the user's cache."""
    return get_cache_directory() / "programs"


def read_entry(key: str) -> Any:
    """Returns the value stored under `key`, or None."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    path = get_store_directory() / key
    # Unpickling raises any type, for example if a class no longer exists.
    with contextlib.suppress(Exception):
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _compute_checksum(key, content):
            with contextlib.suppress(OSError):
                os.utime(path)  # Eviction takes the least recently used entries.
            return pickle.loads(zlib.decompress(content))
    return None


def write_entry(key: str, value: object) -> None:
    """Stores `value` atomically, if it can be pickled and the directory is usable."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    directory = get_store_directory()
    with contextlib.suppress(OSError, pickle.PicklingError, TypeError, AttributeError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            return
        content = zlib.compress(pickle.dumps(value), level=1)
        if len(content) + _CHECKSUM_BYTES > MAX_STORE_BYTES:
            return
        # It has mode 0o600. There is no fsync, because the checksum detects a partial write.
        descriptor, temporary_name = tempfile.mkstemp(".tmp", ".", directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(key, content) + content)
            os.replace(temporary_name, directory / key)
        finally:
            Path(temporary_name).unlink(missing_ok=True)
        _evict_entries(directory)


def _compute_checksum(key: str, content: bytes) -> bytes:
    # With the key, so that an entry under another's name is invalid too.
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # On Windows, a user's profile is private through its access list.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _evict_entries(directory: Path) -> None:
    """Deletes the least recently used entries beyond `MAX_STORE_BYTES`."""
    statuses = {}
    for name in filter(_ENTRY_NAME.fullmatch, os.listdir(directory)):
        with contextlib.suppress(FileNotFoundError):  # Another process has deleted it.
            statuses[name] = (directory / name).stat()
    total_bytes = 0
    for name in sorted(statuses, key=lambda name: -statuses[name].st_mtime_ns):
        total_bytes += statuses[name].st_size
        if total_bytes > MAX_STORE_BYTES:
            (directory / name).unlink(missing_ok=True)
