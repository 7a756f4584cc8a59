"""The JSON lines of `qcnn predict`, and the files that it saves."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qcnn_jax.data.image_io import format_decode_error
from qcnn_jax.errors import UserError
from qcnn_jax.inference.input_files import is_array_file
from qcnn_jax.inference.inputs import Examples, InputReader
from qcnn_jax.inference.output_files import assign_output_paths, save_output, save_rows
from qcnn_jax.runtime.files import PathLike, expand_path

type Record = dict[str, Any]
# Yields each example's prediction, or the exception that reading the example raised.
type Stream = Callable[[Examples], Iterator[Any]]


class RecordFormat(NamedTuple):
    """How predictions are printed and saved.

    Attributes:
        key: The JSON key of a prediction that is an array, or "" if it is a record already.
        image_suffix: The suffix of the file that is saved for an image.
        is_dense: Whether an image's prediction is as large as the image, so it is never printed.
        max_pixel: The value of white, if an image's prediction is rounded to pixels when saved.
    """

    key: str = ""
    image_suffix: str = ".npy"
    is_dense: bool = False
    max_pixel: int = 0


def create_records(
    reader: InputReader,
    stream: Stream,
    record_format: RecordFormat,
    files: Sequence[tuple[str, Path]],
    output_directory: PathLike | None,
) -> Iterator[Record | Exception]:
    """Yields the records of `Predictor.predict_files`."""
    if images := [path for path, _ in files if not is_array_file(path)]:
        try:
            reader.check_takes_images()
        except UserError as error:
            raise UserError(f"Cannot read {images[0]}: {error}.") from error
        if record_format.is_dense and not output_directory:
            raise UserError("This run predicts images. Name a directory with --output=DIRECTORY.")
    outputs = _assign_outputs(files, output_directory, record_format)
    jobs = zip((path for path, _ in files), outputs, strict=True)
    # Consecutive images share batches.
    for is_array, group in itertools.groupby(jobs, lambda job: is_array_file(job[0])):
        if is_array:
            for path, output in group:
                yield from _create_array_records(reader, stream, record_format.key, path, output)
        else:
            yield from _create_image_records(stream, record_format, list(group))


def _assign_outputs(
    files: Sequence[tuple[str, Path]],
    output_directory: PathLike | None,
    record_format: RecordFormat,
) -> Sequence[Path | None]:
    if not output_directory:
        return [None] * len(files)
    if not record_format.key:
        raise UserError("This run classifies, and writes no files. Omit --output.")
    names = [
        (path, name.with_suffix(".npy" if is_array_file(path) else record_format.image_suffix))
        for path, name in files
    ]
    return assign_output_paths(names, expand_path(output_directory))


def _create_image_records(
    stream: Stream, record_format: RecordFormat, jobs: list[tuple[str, Path | None]]
) -> Iterator[Record | Exception]:
    for (path, output), prediction in zip(jobs, stream(path for path, _ in jobs), strict=True):
        if isinstance(prediction, Exception):
            yield UserError(format_decode_error(path, prediction))
        elif output:
            save_output(prediction, output, record_format.max_pixel)
            yield {"path": path, "output": str(output)}
        else:
            yield {"path": path, **_to_record(prediction, record_format.key)}


def _create_array_records(
    reader: InputReader, stream: Stream, key: str, path: str, output: Path | None
) -> Iterator[Record]:
    examples = reader.read_array_file(path)
    if not examples:
        raise UserError(f"{path} holds no examples.")
    predictions = raise_first_error(stream(examples), lambda index: f"{path}[{index}]")
    if output:
        shape = save_rows(predictions, len(examples), output)
        yield {"path": path, "output": str(output), "shape": shape}
    else:
        for index, prediction in enumerate(predictions):
            yield {"path": path, "index": index, **_to_record(prediction, key)}


def raise_first_error(results: Iterator[Any], get_name: Callable[[int], object]) -> Iterator[Any]:
    """Yields `results` up to the first exception, which it raises with its example's name."""
    for index, result in enumerate(results):
        if isinstance(result, Exception):
            message = format_decode_error(get_name(index), result)
            raise UserError(f"Cannot read {message}") from result
        yield result


def _to_record(prediction: Any, key: str) -> Record:
    if not key:
        return prediction
    # JSON has no NaN or infinity.
    if not (is_finite := np.isfinite(prediction)).all():
        prediction = np.where(is_finite, prediction, np.array(None))
    return {key: prediction.tolist()}
