"""The files of decoded images, which training reads through a memory map."""

import contextlib
import hashlib
import itertools
import math
import mmap
import os
import shutil
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.cache_directory import lock_cache_directory
from qcnn_jax.data.encoded_dataset import EncodedDataset
from qcnn_jax.data.image_io import decode_in_threads, format_decode_error
from qcnn_jax.data.row_conversion import Row, RowConverter, RowFormat
from qcnn_jax.data.target_images import PaletteChecker
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import ProgressBar, log_info
from qcnn_jax.runtime.files import (
    attach_path_to_os_error,
    expand_path,
    get_cache_directory,
    read_arrays,
    write_arrays,
)

# Increment this when decoding or the digests change, to invalidate existing caches.
_CACHE_VERSION = 3
_MAX_LISTED_ERRORS = 10
# After this many errors and no success, the other files most likely have the same fault.
_MAX_LEADING_ERRORS = 100
_REMEDY = "Repair or remove them, or set data.skip_unreadable=True."
# The files of the inputs, and of any dense targets.
_ROW_SUFFIXES = (".pixels", ".targets")


class CacheIndex(NamedTuple):
    """The metadata of the row files.

    Attributes:
        labels: The label of each row.
        digests: The digests of each row.
        original_sizes: The (height, width) of each row before resizing, or zeros if unreadable.
        errors: A message for each unreadable image.
        is_image: Whether the inputs are pixels on the scale 0 to 255.
        target_max_value: The value of white in the target images, or 0 if they have none.
        input_template: An array without rows that has the shape and type of the inputs.
        target_template: The same for the dense targets, or of shape (0,) without them.
    """

    labels: np.ndarray
    digests: np.ndarray
    original_sizes: np.ndarray
    errors: np.ndarray
    is_image: np.ndarray
    target_max_value: np.ndarray
    input_template: np.ndarray
    target_template: np.ndarray


class MappedRows:
    """The rows in a file, which stays readable after the cache replaces it."""

    def __init__(self, path: Path, row_count: int, template: np.ndarray) -> None:
        self.shape, self.dtype = (row_count, *template.shape[1:]), template.dtype
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if path.stat().st_size != row_count * self._row_bytes:
            raise UserError(f"{path} is incomplete.")
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.shape[0]))
        # A new mapping for each read keeps touched pages out of the process's resident set.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            # Prefetching avoids the readahead of one page fault per row. Windows has no madvise.
            if hasattr(mmap, "MADV_WILLNEED"):
                for start in (np.ravel(rows) * self._row_bytes).tolist():
                    offset = start % mmap.PAGESIZE
                    mapping.madvise(mmap.MADV_WILLNEED, start - offset, offset + self._row_bytes)
            return np.frombuffer(mapping, self.dtype).reshape(self.shape).take(rows, axis=0)


class CachedRows(NamedTuple):
    """The content of a cache."""

    metadata: CacheIndex
    inputs: MappedRows
    targets: MappedRows | None = None


class Cache:
    """The row files and index of one source, as one converter decodes it."""

    def __init__(self, source: EncodedDataset, converter: RowConverter, config: ConfigDict) -> None:
        self._source, self._converter = source, converter
        self._skip_unreadable = config.skip_unreadable
        self._row_count = sum(source.split_sizes.values())
        root = expand_path(config.cache_dir or get_cache_directory())
        self._directory = root / "decoded" / _hash_values([source.origin, *converter.settings])
        version = _hash_values(itertools.chain([_CACHE_VERSION], source.iterate_version()))
        self._index_path = self._directory / f"{version}.npz"
        self._row_paths = [self._index_path.with_suffix(suffix) for suffix in _ROW_SUFFIXES]

    def load(self) -> CachedRows:
        """Returns the cached rows, after decoding them if necessary."""
        # A complete cache needs no lock, so it may be read-only.
        if cached := self._read():
            return cached
        # Owner-only, because the images may be private.
        with lock_cache_directory(self._directory, mode=0o700):
            if cached := self._read():
                return cached
            self._remove_files()
            try:
                index = self._write_examples()
            except UserError:
                self._remove_files()
                raise
            # The index is written last and atomically: it marks the row files as complete.
            write_arrays(self._index_path, **index._asdict())
            return self._open_rows(index)

    def _read(self) -> CachedRows | None:
        with contextlib.suppress(UserError, OSError):
            index = CacheIndex(*read_arrays(self._index_path, *CacheIndex._fields))
            if self._skip_unreadable or not index.errors.size:
                return self._open_rows(index)
        return None

    def _open_rows(self, index: CacheIndex) -> CachedRows:
        input_path, target_path = self._row_paths
        inputs = MappedRows(input_path, self._row_count, index.input_template)
        if index.target_template.ndim == 1:
            return CachedRows(index, inputs)
        targets = MappedRows(target_path, self._row_count, index.target_template)
        return CachedRows(index, inputs, targets)

    def _remove_files(self) -> None:
        for path in list(self._directory.iterdir()):
            if path.suffix in (".npz", *_ROW_SUFFIXES):
                # Windows cannot delete a file that another run has open.
                with contextlib.suppress(PermissionError):
                    path.unlink()

    def _write_examples(self) -> CacheIndex:
        # Assuming the format of the first image saves a pass over the headers of all files.
        result: CacheIndex | RowFormat | None = None
        while not isinstance(result, CacheIndex):
            self._remove_files()
            first_row = self._convert_first_readable(result)
            result = self._write_rows(result or first_row.format, first_row.arrays)
        return result

    def _convert_first_readable(self, row_format: RowFormat | None) -> Row:
        errors = []
        for example in self._source.iterate_examples():
            try:
                return self._converter.convert_example(example, row_format)
            except Exception as error:  # Decoders raise many types on a corrupt file.
                errors.append(format_decode_error(example.name, error))
            if len(errors) == _MAX_LEADING_ERRORS and not self._skip_unreadable:
                raise UserError(f"The source begins with {format_errors(errors)}\n{_REMEDY}")
        raise UserError(f"Found {format_errors(errors)}\nNo image is readable.")

    def _write_rows(
        self, row_format: RowFormat, first_arrays: Sequence[np.ndarray]
    ) -> CacheIndex | RowFormat:
        """Writes the row files, or returns a wider format if `row_format` cannot hold an image."""
        count, blank_arrays = self._row_count, [np.zeros_like(array) for array in first_arrays]
        self._check_free_space(count * sum(array.nbytes for array in blank_arrays))
        shape_text = "x".join(map(str, blank_arrays[0].shape))
        precision = "" if blank_arrays[0].dtype == np.uint8 else " float32 values"
        log_info(f"Decoding {count:,} images to {shape_text}{precision} in {self._directory}")
        labels, sizes = np.zeros(count, np.int32), np.zeros((count, 2), np.int64)
        digests, errors, composited_count, palette_checker = [], [], 0, PaletteChecker()
        examples, lookahead = itertools.tee(self._source.iterate_examples())
        rows = decode_in_threads(
            lambda example: self._converter.convert_example(example, row_format), lookahead
        )
        with contextlib.ExitStack() as stack:
            progress = ProgressBar(rows, total=count, unit=" images", leave=False)
            stack.callback(progress.close)
            stack.enter_context(attach_path_to_os_error(self._row_paths[0]))
            paths = self._row_paths[: len(blank_arrays)]
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for index, (example, row) in enumerate(zip(examples, iter(progress), strict=True)):
                labels[index] = example.label
                if isinstance(row, Exception):
                    errors.append(format_decode_error(example.name, row))
                    arrays = blank_arrays
                elif arrays := row.arrays:
                    palette_checker.check_mask(example.target, row.palette_indices or {})
                    digests.append(row.digests)
                    sizes[index] = row.original_size
                    composited_count += row.is_composited
                else:
                    return row_format.merge(row.format)
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.tobytes())
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        if errors and not self._skip_unreadable:
            raise UserError(f"Found {format_errors(errors)}\n{_REMEDY}")
        if composited_count:
            log_info(
                f"Composited {composited_count:,} image(s) with an alpha channel on white. Set "
                "data.channels=4 to keep that channel."
            )
        digest_matrix = np.zeros((count, len(digests[0])), np.uint64)
        digest_matrix[sizes[:, 0] > 0] = np.array(digests, np.uint64)
        templates = [*(array[None][:0] for array in blank_arrays), np.empty(0)][:2]
        scales = np.array(row_format.is_image), np.array(row_format.target_max_value or 0)
        return CacheIndex(labels, digest_matrix, sizes, np.array(errors, str), *scales, *templates)

    def _check_free_space(self, byte_count: int) -> None:
        if byte_count > shutil.disk_usage(self._directory).free:
            raise UserError(
                f"The decoded images need {byte_count / 1e9:,.1f} GB, more than is free in "
                f"{self._directory}. Set data.cache_dir to a larger disk, or lower data.image_size."
            )


def format_errors(errors: list[str]) -> str:
    """Returns the count of the unreadable images, and the first few messages."""
    lines = [f"{len(errors):,} unreadable image(s):", *errors[:_MAX_LISTED_ERRORS]]
    if len(errors) > _MAX_LISTED_ERRORS:
        lines.append(f"and {len(errors) - _MAX_LISTED_ERRORS:,} more")
    return "\n  ".join(lines)


def _hash_values(values: Iterable[object]) -> str:
    sha256 = hashlib.sha256()
    for value in values:
        sha256.update(f"{value!a}\n".encode())
    return sha256.hexdigest()[:24]
