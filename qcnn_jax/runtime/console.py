"""Log messages and progress bars on stderr. Stdout is reserved for results."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from tqdm import tqdm


class BestEffortStream:
    """A text stream that discards its output when the target is closed, full or `None`."""

    def __init__(self, get_target: Callable[[], TextIO | None]) -> None:
        self._get_target = get_target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get_target(), name)

    def _call(self, method: str, *arguments: str) -> Any:
        target = self._get_target()
        if target is not None:
            # A closed file object raises ValueError.
            with contextlib.suppress(OSError, ValueError):
                return getattr(target, method)(*arguments)
        return None

    def write(self, text: str) -> int:
        self._call("write", text)
        return len(text)

    def flush(self) -> None:
        self._call("flush")

    def isatty(self) -> bool:
        return bool(self._call("isatty"))


# `sys.stderr` is looked up at each write, because callers redirect it.
_STDERR = cast(TextIO, BestEffortStream(lambda: sys.stderr))

_notice_handler = contextvars.ContextVar[Callable[[str], None] | None]("handler", default=None)
_shown_notices = contextvars.ContextVar[set[str] | None]("shown_notices", default=None)


class ProgressBar(tqdm):
    """A tqdm bar on stderr that ignores write errors. By default only a terminal shows it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        disable = True if _notice_handler.get() else None
        defaults: dict[str, Any] = {"file": _STDERR, "disable": disable, "dynamic_ncols": True}
        super().__init__(*arguments, **defaults | options)


# tqdm's multiprocessing lock starts a resource tracker, which reports a leak after a signal.
ProgressBar.set_lock(threading.RLock())


def log_info(message: str) -> None:
    """Writes a line to stderr, above any progress bar. Ignores write errors."""
    if handle_notice := _notice_handler.get():
        handle_notice(message)
    else:
        show_notice(message)


def log_progress(message: str) -> None:
    """Like `log_info`, for a routine step of a run. `redirect_notices` discards it."""
    if not _notice_handler.get():
        ProgressBar.write(message, file=_STDERR)


def show_notice(message: str) -> None:
    """Like `log_info`, but never redirected."""
    if (shown_notices := _shown_notices.get()) is not None:
        if message in shown_notices:
            return
        shown_notices.add(message)
    ProgressBar.write(message, file=_STDERR)


@contextlib.contextmanager
def deduplicate_notices() -> Iterator[None]:
    """Shows each distinct `log_info` message of this thread once. Nested blocks count as one."""
    shown_notices = _shown_notices.get()
    token = _shown_notices.set(set() if shown_notices is None else shown_notices)
    try:
        yield
    finally:
        _shown_notices.reset(token)


@contextlib.contextmanager
def redirect_notices(handle_notice: Callable[[str], None]) -> Iterator[None]:
    """Passes this thread's `log_info` messages to `handle_notice`, and hides its progress."""
    token = _notice_handler.set(handle_notice)
    try:
        yield
    finally:
        _notice_handler.reset(token)
