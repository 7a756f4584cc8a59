"""Process-wide settings of the command. The library changes none of them."""

import atexit
import gc
import logging
import sys
import warnings
from typing import Any

from qcnn_jax.runtime.allocator import keep_freed_memory


def configure_process() -> None:
    """Silences redundant library logs, and tunes memory for a process that runs one job."""
    # Orbax and its asyncio tasks log a traceback for each failure that they also raise.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable
    # Pillow warns about large images well below the size at which it raises an error.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    keep_freed_memory()
    # Importing and tracing create many objects and little garbage.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _report_unraisable(event: Any) -> None:
    # After a failed save, each of its pending writes calls back into a closed event loop.
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
