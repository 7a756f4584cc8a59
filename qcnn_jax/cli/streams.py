"""The command's stdout and stderr, either of which may be closed, full or a broken pipe."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from qcnn_jax.runtime.console import BestEffortStream
from qcnn_jax.runtime.files import attach_path_to_os_error

STDOUT_NAME = "<stdout>"


class _NamedStdout:
    """Sets `STDOUT_NAME` as the filename of write errors, to tell them from those of a socket."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with attach_path_to_os_error(STDOUT_NAME):
            return self._stream.write(text)

    def flush(self) -> None:
        with attach_path_to_os_error(STDOUT_NAME):
            self._stream.flush()


@contextlib.contextmanager
def guard_standard_streams() -> Iterator[None]:
    """Ignores write errors on stderr, and names those on stdout, whichever library writes."""
    _open_closed_descriptors()
    with open(os.devnull, "w", errors="replace") as null_stream:
        stdout, stderr = sys.stdout or null_stream, sys.stderr or null_stream
        try:
            with (
                contextlib.redirect_stdout(cast(TextIO, _NamedStdout(stdout))),
                contextlib.redirect_stderr(cast(TextIO, BestEffortStream(lambda: stderr))),
            ):
                yield
        finally:
            for stream in (stdout, stderr):
                try:
                    stream.flush()
                except OSError:
                    # Python would fail to flush it again at exit, and set the status to 120.
                    os.dup2(null_stream.fileno(), stream.fileno())


def _open_closed_descriptors() -> None:
    # Otherwise a file of the run would get descriptor 1 or 2, and receive XLA's log messages.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
