"""The file system beneath Orbax: paths that it can open, and I/O errors that it obscures."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qcnn_jax.runtime.files import attach_path_to_os_error

# Orbax and TensorStore misread glob characters, backslashes, ":/", bytes that are not UTF-8, the
# suffix ".__lock", and the root directories that stand for cloud storage.
_SAFE_PATH = re.compile(r"(?!/(gs|s3|az|hf)/)(?!.*\.__lock)([A-Za-z]:)?[\w /.,=+@~()-]+")
_MANIFEST = "manifest.ocdbt"
# These mean that a file is missing from the checkpoint, which is corruption.
_MISSING_FILE_ERRORS = FileNotFoundError, NotADirectoryError, IsADirectoryError


@contextlib.contextmanager
def alias_checkpoint(path: Path) -> Iterator[Path]:
    """Yields a path by which Orbax can save or load the checkpoint `path`.

    That is `path` itself if it is safe, and otherwise a path through a temporary symbolic link.
    """
    if _is_safe_path(path):
        yield path
        return
    with _create_link_directory() as link_directory:
        link = link_directory / "checkpoints"
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name


@contextlib.contextmanager
def alias_checkpoint_for_reading(path: Path) -> Iterator[Path]:
    """Like `alias_checkpoint`, but also opens a checkpoint that has no merged manifest.

    Version 0.1 saved those under paths with brackets. Only one process writes, so that process's
    own database has every array. Links present it as the merged one, and `path` is not modified.
    """
    # A single process saves the tree in `state`, and several save it at the top level.
    for tree_name in ("state", "."):
        process_directory = path / tree_name / "ocdbt.process_0"
        if os.path.isdir(process_directory) and not os.path.exists(path / tree_name / _MANIFEST):
            with _create_link_directory() as link_directory:
                (link_directory / tree_name).mkdir(exist_ok=True)
                for entry in path.iterdir():
                    if entry.name not in (tree_name, _MANIFEST, "d"):
                        (link_directory / entry.name).symlink_to(entry)
                for name in (_MANIFEST, "d"):
                    (link_directory / tree_name / name).symlink_to(process_directory / name)
                if tree_name == "state":
                    (link_directory / "state/_METADATA").symlink_to(path / "state/_METADATA")
                yield link_directory
            return
    with alias_checkpoint(path) as alias:
        yield alias


def raise_if_io_error(error: BaseException, path: Path) -> None:
    """Raises `OSError` if the system, not the content of the checkpoint `path`, caused `error`."""
    cause: BaseException | None = error
    while cause is not None:
        # TensorStore raises ValueError, with the errno in its message.
        if match := re.search(r"os_error_code='(\d+)'", str(cause)):
            system_error: BaseException = OSError(int(match[1]), os.strerror(int(match[1])))
        else:
            system_error = cause
        if isinstance(system_error, OSError) and not isinstance(system_error, _MISSING_FILE_ERRORS):
            reason = system_error.strerror or str(system_error)
            raise OSError(system_error.errno or errno.EIO, reason, str(path)) from error
        cause = cause.__cause__ or cause.__context__


def check_files_readable(path: Path) -> None:
    """Reads every file under `path`, and raises the first `OSError` other than a missing file."""
    with contextlib.suppress(*_MISSING_FILE_ERRORS), attach_path_to_os_error(path):
        if path.is_dir():
            for entry in path.iterdir():
                check_files_readable(entry)
        else:
            with path.open("rb") as file:
                while file.read(2**20):
                    pass


def _is_safe_path(path: Path) -> bool:
    return bool(_SAFE_PATH.fullmatch(path.as_posix()))


@contextlib.contextmanager
def _create_link_directory() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    if not _is_safe_path(Path(parent)):
        parent = "/tmp"
    with tempfile.TemporaryDirectory(prefix="qcnn-", dir=parent) as directory:
        yield Path(directory)
