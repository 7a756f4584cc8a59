"""The files that `qcnn predict` reads: images, and arrays in .npy and .npz files."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from qcnn_jax.data.file_discovery import find_images
from qcnn_jax.data.sources.array_files import map_array, open_arrays
from qcnn_jax.data.sources.npz import ROLE_WORDS
from qcnn_jax.data.sources.split_names import split_words
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.runtime.files import expand_path

# FILE.npz:KEY names one array of an archive.
_ARCHIVE_MEMBER = re.compile(r"(.*\.npz):([^/\\]+)", re.IGNORECASE | re.DOTALL)


def find_input_files(paths: Sequence[str]) -> list[tuple[str, Path]]:
    """Returns each file of `paths` and each image under its directories, with its output name."""
    if not paths:
        raise UserError("Name image files, directories of images, or .npy or .npz files.")
    files = []
    for path, name in find_images(paths):
        archive, key = _split_key(path)
        files.append((path, Path(f"{Path(archive).stem}_{key}.npy") if key else name))
    return files


def is_array_file(path: str) -> bool:
    """Returns whether `path` names a .npy file, an .npz file, or an array in one."""
    return _split_key(path)[0].lower().endswith((".npy", ".npz"))


def read_array_file(path: str) -> np.ndarray:
    """Memory-maps a .npy file, or reads the inputs of an .npz file."""
    file, key = _split_key(path)
    try:
        if file.lower().endswith(".npy"):
            return map_array(expand_path(file))
        readers = open_arrays(expand_path(file))
        return get_choice(readers, key or _find_input_key(readers, file), "array")()
    except Exception as error:  # A corrupt file raises any of a dozen exception types.
        raise UserError(
            f"Cannot read {file}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _split_key(path: str) -> tuple[str, str]:
    member = _ARCHIVE_MEMBER.fullmatch(path)
    return (member[1], member[2]) if member and not os.path.exists(path) else (path, "")


def _find_input_key(keys: Collection[str], file: str) -> str:
    input_keys = [key for key in keys if "images" in map(ROLE_WORDS.get, split_words(key))]
    candidates = input_keys or list(keys)
    if len(candidates) != 1:
        raise ValueError(f"it has the arrays {list(keys)}. Name the inputs as {file}:NAME.")
    return candidates[0]
