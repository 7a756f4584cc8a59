"""Tuning of glibc's allocator. It has no effect on import, or with another C library."""

import ctypes
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_MAX_GROWTH_FACTOR = 1.15


def keep_freed_memory() -> None:
    """Makes malloc reuse freed memory, which avoids page faults on each dispatch's buffers."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        # XLA allocates from its own threads, whose arenas would map large blocks regardless.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class HeapTrimmer:
    """Returns freed memory to the system when fragmentation has grown the resident set."""

    def __init__(self) -> None:
        # None after a trim: the next call measures the baseline.
        self._baseline_pages: int | None = 0

    def __call__(self) -> None:
        """Trims if necessary. Call it between equal units of work. The first call always trims."""
        if not _GLIBC:
            return
        try:
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        except OSError:  # /proc is not mounted.
            return
        if self._baseline_pages is None:
            self._baseline_pages = resident_pages
        elif resident_pages > _MAX_GROWTH_FACTOR * self._baseline_pages:
            _GLIBC.malloc_trim(0)
            self._baseline_pages = None
