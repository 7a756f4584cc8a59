"""Giving arrays that were passed from Python to workers, as memory maps of one copy."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from loky.backend import resource_tracker
from numpy.typing import ArrayLike

from qcnn_jax.data.request import Arrays


class _ArrayFile(NamedTuple):
    """The arguments of `np.memmap`."""

    filename: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    order: str


type SharedArrays = dict[str, _ArrayFile | np.ndarray]


@contextlib.contextmanager
def share_arrays(arrays: Arrays) -> Iterator[SharedArrays]:
    """Yields a small, picklable form of `arrays`, whose temporary files last for the block."""
    with tempfile.TemporaryDirectory(prefix="qcnn-") as directory:
        # loky's tracker deletes the directory if this process is killed.
        resource_tracker.register(directory, "folder")
        try:
            yield {
                name: _share_array(value, Path(directory, str(index)))
                for index, (name, value) in enumerate(arrays.items())
            }
        finally:
            resource_tracker.unregister(directory, "folder")


def open_shared_arrays(arrays: SharedArrays) -> Arrays:
    """Maps the result of `share_arrays`, in any process of this machine."""
    return {
        name: np.memmap(mode="r", **value._asdict()) if isinstance(value, _ArrayFile) else value
        for name, value in arrays.items()
    }


def _share_array(value: ArrayLike, path: Path) -> _ArrayFile | np.ndarray:
    if _maps_whole_file(value):
        mapped: Any = value
        order = "C" if mapped.flags.c_contiguous else "F"
        return _ArrayFile(str(mapped.filename), mapped.dtype, mapped.offset, mapped.shape, order)
    array = np.asarray(value)
    if array.dtype.hasobject or array.nbytes < mmap.PAGESIZE:
        return array
    array.tofile(path)
    return _ArrayFile(str(path), array.dtype, 0, array.shape, "C")


def _maps_whole_file(value: object) -> bool:
    """A view keeps the `offset` of its base, and a copy-on-write map may differ from its file."""
    return (
        isinstance(value, np.memmap)
        and isinstance(value.base, mmap.mmap)
        and value.mode != "c"
        and os.path.isfile(value.filename or "")
    )
