"""Path expansion, and atomic reads and writes of small files."""

import contextlib
import io
import json
import os
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qcnn_jax.errors import UserError

type PathLike = str | os.PathLike[str]


def expand_path(path: PathLike) -> Path:
    """Expands a leading ~ as a shell does. `Path.expanduser` fails on a name such as "~draft"."""
    return Path(os.path.expanduser(path))


def get_absolute_path(path: PathLike) -> str:
    """Returns `path` as an absolute path string, or `""` if `path` is empty."""
    return str(expand_path(path).absolute()) if path else ""


def get_cache_directory() -> Path:
    """Returns this package's directory in the user's cache."""
    return expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "qcnn-jax"


@contextlib.contextmanager
def attach_path_to_os_error(path: PathLike) -> Iterator[None]:
    """Sets `path` as the filename of an `OSError` that has none, such as ENOSPC or EIO."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = error.filename or str(path)
        raise


def read_bytes(path: Path) -> bytes:
    """Returns the content of `path`. Any `OSError` has `path` as its filename."""
    with attach_path_to_os_error(path):
        return path.read_bytes()


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces `path` by a rename, so a kill or a concurrent writer never leaves a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not derived from `path.name`, which may already have the maximum length.
    temporary_path = path.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        # The caller does not know the temporary path.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_arrays(path: Path, **arrays: np.ndarray) -> None:
    """Writes an .npz file atomically."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_atomically(path, buffer.getvalue())


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    """Returns the arrays `names` of an .npz file.

    Raises:
        UserError: The file is missing or corrupt.
        OSError: The file cannot be read.
    """
    try:
        buffer = io.BytesIO(read_bytes(path))
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing.") from error
    try:
        # NumPy allocates what a header declares before it verifies the checksum.
        with zipfile.ZipFile(buffer) as archive:
            if member := archive.testzip():
                raise ValueError(f"the checksum of {member} does not match")
        buffer.seek(0)
        with np.load(buffer) as arrays:
            return [arrays[name] for name in names]
    except MemoryError:
        raise
    except Exception as error:  # Corruption raises any of a dozen types.
        raise UserError(f"{path} is corrupt: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file.

    Raises:
        UserError: The content is not a JSON object.
        OSError: The file is missing or cannot be read.
    """
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is corrupt: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is corrupt: expected a JSON object, got {type(content).__name__}")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON object atomically."""
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")
