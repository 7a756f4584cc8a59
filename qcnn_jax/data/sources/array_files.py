"""Named arrays in an .npz file, in a directory of .npy files, or in a Python mapping."""

import os
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from qcnn_jax.data.request import Arrays
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.files import expand_path

# An .npz file is held in memory. A directory of .npy files has no such limit.
_MAX_BYTES = 2**34

# A function that reads each array, so that unused ones are never read.
type ArrayReaders = dict[str, Callable[[], np.ndarray]]


def find_array_path(directory: str) -> Path:
    """Returns the .npz file or the directory of .npy files that `data.dir` names."""
    path = expand_path(directory)
    archives = [path] if path.is_file() else _list_files(path, ".npz")
    has_inputs = any(file.name.lower().startswith("x") for file in _list_files(path, ".npy"))
    if directory and len(archives) == 1 and archives[0].suffix != ".npy" and not has_inputs:
        return archives[0]
    if directory and not archives and _list_files(path, ".npy"):
        return path
    raise UserError(
        "Set data.dir to an .npz file, to a directory with exactly one, or to a directory of x.npy "
        f"and y.npy. Got {directory!r}{'' if path.exists() else ', which does not exist'}."
    )


def open_arrays(source: Path | Arrays) -> ArrayReaders:
    """Lists the arrays of `source`. Those of .npy files are memory-mapped."""
    if not isinstance(source, Path):
        return {str(key): partial(_convert_array, value, key) for key, value in source.items()}
    if source.is_dir():
        return {path.stem: partial(map_array, path) for path in _list_files(source, ".npy")}
    return {
        name.removesuffix(".npy"): partial(_read_member, source, name)
        for name in _list_members(source)
    }


def map_array(path: Path) -> np.ndarray:
    """Memory-maps a .npy file."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise _create_format_error(path.name) from error


def _list_files(directory: Path, suffix: str) -> list[Path]:
    # macOS copies a hidden "._name" beside each file.
    return sorted(path for path in directory.glob(f"*{suffix}") if not path.name.startswith("."))


def _convert_array(value: ArrayLike, name: str) -> np.ndarray:
    array = value if isinstance(value, np.memmap) else np.asarray(value)
    if array.dtype.kind == "O":  # A pandas column of strings, for example.
        array = np.array(array.tolist())
    if array.dtype.kind == "O":
        raise UserError(f"{name} must hold only numbers or only strings, in one rectangular shape.")
    # NumPy does not count bfloat16 as a number.
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _list_members(path: Path) -> list[str]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        # zipfile ignores the member count in the end record, so corruption could hide a split.
        end_record = struct.Struct("<4s6xH10x")
        file.seek(-end_record.size, os.SEEK_END)
        signature, member_count = end_record.unpack(file.read())
    if signature == b"PK\5\6" and member_count != min(len(members), 0xFFFF):
        raise UserError("its list of arrays is corrupt.")
    if sum(member.file_size for member in members) > _MAX_BYTES:
        raise UserError(
            f"it unpacks to over {_MAX_BYTES // 2**30} GiB. Unzip it to a directory of .npy files."
        )
    return [member.filename for member in members]


def _read_member(path: Path, name: str) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(name) as member:
            array = np.lib.format.read_array(member)
            # A corrupt header may declare too few bytes, and the CRC is verified only at the end.
            if member.read(1):
                raise ValueError
        return array
    except ValueError as error:
        raise _create_format_error(name.removesuffix(".npy")) from error


def _create_format_error(name: str) -> UserError:
    return UserError(
        f"{name} is corrupt or holds Python objects. Save text with .astype(str), and examples of "
        "different sizes padded or cut to one shape, or as an image directory."
    )
