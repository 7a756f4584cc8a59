"""Saving predictions without overwriting any other file."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from qcnn_jax.data.image_io import to_pillow
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.files import write_atomically

_SOFTWARE_TAG = "qcnn-jax"


def assign_output_paths(files: Sequence[tuple[str, Path]], output_directory: Path) -> list[Path]:
    """Returns each input's output path. Raises `UserError` if one would overwrite a user's file.

    `files` holds each input's path, and that of its output relative to `output_directory`.
    """
    if output_directory.is_file() or output_directory.suffix == ".npy":
        raise UserError(f"--output must be a directory, got {output_directory}.")
    output_paths = [output_directory / name for _, name in files]
    real_inputs = {os.path.realpath(path) for path, _ in files}
    input_by_output: dict[str, str] = {}
    for (input_path, _), path in zip(files, output_paths, strict=True):
        # Many file systems ignore letter case.
        other = input_by_output.setdefault(str(path).casefold(), input_path)
        if other != input_path:
            raise UserError(f"{other} and {input_path} would both be saved as {path}. Rename one.")
        if os.path.realpath(path) in real_inputs or (path.exists() and not _is_output(path)):
            raise UserError(f"{path} would be overwritten. Choose another --output.")
    return output_paths


def save_output(values: np.ndarray, path: Path, max_pixel: int = 0) -> None:
    """Writes a .npy file, or a PNG or TIFF image that is tagged so that it may be replaced.

    With `max_pixel`, the values are first rounded to integers from 0 to it.
    """
    if max_pixel:
        values = np.rint(values).clip(0, max_pixel).astype(np.min_scalar_type(max_pixel))
    buffer = io.BytesIO()
    if path.suffix == ".png":
        info = PngImagePlugin.PngInfo()
        info.add_text("Software", _SOFTWARE_TAG)
        to_pillow(values).save(buffer, "PNG", pnginfo=info, compress_level=3)
    elif path.suffix == ".tif":
        import tifffile

        has_bands = values.shape[2:] > (1,)
        tifffile.imwrite(
            buffer,
            values if has_bands else values.reshape(values.shape[:2]),
            photometric="minisblack",
            planarconfig="contig" if has_bands else None,
            software=_SOFTWARE_TAG,
        )
    else:
        np.save(buffer, values)
    write_atomically(path, buffer.getvalue())


def save_rows(rows: Iterator[np.ndarray], count: int, path: Path) -> tuple[int, ...]:
    """Writes `count` rows as one .npy file, which may exceed memory. Returns its shape."""
    first = np.asarray(next(rows))
    shape = (count, *first.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            header = np.lib.format.header_data_from_array_1_0(first)
            np.lib.format.write_array_header_1_0(
                file, header | {"shape": shape, "fortran_order": False}
            )
            file.writelines(row.tobytes() for row in itertools.chain([first], rows))
    except BaseException:
        path.unlink()
        raise
    return shape


def _is_output(path: Path) -> bool:
    """A .npy file has no tag, so it never counts as an earlier output."""
    try:
        if path.suffix == ".tif":
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                return tiff.pages.first.software == _SOFTWARE_TAG
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == _SOFTWARE_TAG
    except Exception:  # Other content fails in the parsers in many ways.
        return False
