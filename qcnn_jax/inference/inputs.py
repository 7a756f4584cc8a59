"""Converting files, images and arrays to a model's inputs, exactly as its training did."""

import dataclasses
import io
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict
from PIL import Image

from qcnn_jax.data import DataSpec
from qcnn_jax.data.image_io import ImageSource, Preprocessing, decode_in_threads
from qcnn_jax.data.raster import Raster
from qcnn_jax.errors import UserError
from qcnn_jax.inference.array_examples import ArrayExamples, describe_shape, parse_array
from qcnn_jax.inference.batching import Results
from qcnn_jax.inference.input_files import is_array_file, read_array_file
from qcnn_jax.runtime.files import expand_path

# One example or several.
type Inputs = ImageSource | ArrayLike | Iterable[Any]
# The rows of one array, or separate files, images and arrays.
type Examples = ArrayExamples | Iterable[Any]

_IMAGE_TYPES = (str, bytes, os.PathLike, Image.Image, Raster, io.IOBase)


class InputReader:
    """The preprocessing of a run."""

    def __init__(self, spec: DataSpec, config: ConfigDict, *, quantizes: bool) -> None:
        """`config` is the data section. `quantizes` is true for runs of format 1 and 2."""
        self._spec, self._config, self._quantizes = spec, config, quantizes
        self.takes_images = len(spec.spatial_shape) == 2

    def list_examples(self, inputs: Inputs) -> tuple[ArrayExamples | list[Any], bool]:
        """Returns the examples of `inputs`, and whether a single one was given."""
        if isinstance(inputs, str | os.PathLike) and is_array_file(os.fspath(inputs)):
            examples = self.read_array_file(os.fspath(inputs))
            return examples, examples.is_single
        if isinstance(inputs, _IMAGE_TYPES):
            return [inputs], True
        is_array = hasattr(inputs, "__array__") or isinstance(inputs, numbers.Number)
        if not is_array and not isinstance(inputs, Iterable):
            raise UserError(
                f"Give a path, an image or an array, or a list of them, not {inputs!r}."
            )
        values: Any = inputs
        if not is_array or (self.takes_images and np.asarray(values).dtype.kind in "OU"):
            values = list(values)
            # Images may differ in size, so each is converted alone.
            if self.takes_images and not _is_nested_numbers(values):
                return values, False
        examples = parse_array(values, "inputs", self._spec, self._config)
        return examples, examples.is_single

    def read_array_file(self, path: str) -> ArrayExamples:
        """Returns the rows of a .npy file, or of an array in an .npz file."""
        return parse_array(read_array_file(path), path, self._spec, self._config)

    def create_placeholder(self) -> ArrayExamples:
        """Returns one example of zeros."""
        zeros = np.zeros((1, *self._spec.input_shape), self._spec.input_dtype)
        return ArrayExamples("zeros", zeros, False, None, self._spec.input_dtype)

    def check_takes_images(self) -> None:
        """Raises `UserError` unless the run's inputs have two spatial axes."""
        if not self.takes_images:
            raise UserError(
                "the model takes no images, but arrays or .npy or .npz files of shape "
                f"{describe_shape(self._spec)}"
            )

    def has_input_shape(self, examples: Examples) -> bool:
        """Returns whether `examples` are the rows of an array that needs no resizing."""
        return isinstance(examples, ArrayExamples) and examples.shape == self._spec.input_shape

    def prepare_examples(self, examples: Examples) -> Results:
        """Yields each example as a row of a batch."""
        if isinstance(examples, ArrayExamples) and self.has_input_shape(examples):
            return self._prepare_rows(examples)
        return decode_in_threads(self._prepare_example, examples)

    def prepare_uncropped(
        self, examples: Examples, *, keeps_size: bool = False
    ) -> Iterator[tuple[np.ndarray, tuple[int, ...]] | Exception]:
        """Yields each whole image at the scale of training or at its own, and its original size."""

        def prepare_image(example: Any) -> tuple[np.ndarray, tuple[int, ...]]:
            source, preprocessing = self._to_image_source(example), self._create_preprocessing()
            values = preprocessing.decode_full_size(source)
            size = values.shape[:2]
            if not keeps_size and (scaled_size := self._scale_size(size)) != size:
                shape = (*scaled_size, values.shape[2])
                values = dataclasses.replace(preprocessing, shape=shape)(source)
            return self._standardize(values, lambda _: "it"), size

        return decode_in_threads(prepare_image, examples, 1)

    def _create_preprocessing(self) -> Preprocessing:
        spec = self._spec
        return Preprocessing.from_config(
            self._config,
            spec.input_shape,
            dtype=spec.input_dtype,
            is_image=spec.is_image,
            quantizes=self._quantizes,
        )

    def _scale_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the size to which `data.resize` scales an image before it crops or pads it."""
        factor = min(old / new for old, new in zip(size, self._spec.spatial_shape, strict=True))
        if self._config.resize == "crop":
            return tuple(round(side / factor) for side in size)
        if self._config.resize == "centre":
            return tuple(side // max(int(factor), 1) for side in size)
        return self._spec.spatial_shape

    def _prepare_rows(self, examples: ArrayExamples) -> Iterator[np.ndarray]:
        start = 0

        def name_row(row: int) -> str:
            return examples.name if examples.is_single else f"{examples.name}[{start + row}]"

        for chunk in examples.iterate_chunks():
            yield from self._standardize(chunk, name_row)
            start += len(chunk)

    def _prepare_example(self, example: Any) -> np.ndarray:
        if not isinstance(example, _IMAGE_TYPES):
            rows = self._parse_example(example)
            if self.has_input_shape(rows):
                return next(self._prepare_rows(rows))
            (example,) = rows
        source = self._to_image_source(example)
        return self._standardize(self._create_preprocessing()(source), lambda _: "it")

    def _parse_example(self, values: Any) -> ArrayExamples:
        rows = parse_array(values, "array", self._spec, self._config)
        if not rows.is_single:
            raise UserError(
                f"its shape, {np.shape(values)}, is that of a batch, not of one example"
            )
        return rows

    def _to_image_source(self, example: Any) -> ImageSource:
        self.check_takes_images()
        if isinstance(example, str | os.PathLike):
            return expand_path(example)
        if isinstance(example, io.IOBase):
            return example.read()
        if isinstance(example, bytes | Image.Image | Raster):
            return example
        return next(iter(self._parse_example(example)))

    def _standardize(self, values: np.ndarray, name_row: Callable[[int], str]) -> np.ndarray:
        with np.errstate(over="ignore"):
            prepared = self._spec.prepare_inputs(values)
        if self._spec.input_scaling and not (is_finite := np.isfinite(prepared)).all():
            row = int(np.unravel_index(is_finite.argmin(), values.shape)[0])
            raise UserError(
                f"{name_row(row)} has the value {values[~is_finite][0]:g}, which overflows float32 "
                "when standardized. Give it in the unit of the training data."
            )
        return prepared


def name_example(examples: ArrayExamples | list[Any], index: int) -> str | Path:
    """Returns what an error calls one of `examples`."""
    if isinstance(examples, list) and isinstance(examples[index], str | os.PathLike):
        return expand_path(examples[index])
    return f"example {index}"


def _is_nested_numbers(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    return isinstance(values, numbers.Number)
