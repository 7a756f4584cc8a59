"""Deferral of SIGINT and SIGTERM until a checkpoint is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def defer_interrupts() -> Iterator[list[int]]:
    """Yields a list that receives the first SIGINT or SIGTERM, and raises it after the block.

    A second signal is handled immediately.
    """
    received_signals: list[int] = []
    original_handlers = {}
    # Only the main thread may set handlers.
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(signal_number)
            # An ignored signal stays ignored. None is a C handler, which cannot be restored.
            if handler not in (signal.SIG_IGN, None):
                original_handlers[signal_number] = handler

    def restore_handlers() -> None:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _: FrameType | None) -> None:
        received_signals.append(signal_number)
        restore_handlers()

    for signal_number in original_handlers:
        signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()
    if received_signals:
        signal.raise_signal(received_signals[0])
        # The original handler returned, but the block ended early and its work is incomplete.
        raise KeyboardInterrupt
