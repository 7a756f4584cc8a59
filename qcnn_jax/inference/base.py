"""What every loaded model has."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qcnn_jax.inference.batching import Batching, Results, choose_cpu_batching, map_in_batches
from qcnn_jax.inference.compilation import StagedFunction, is_on_cpu
from qcnn_jax.inference.features import compute_features
from qcnn_jax.inference.inputs import Examples, InputReader, Inputs, name_example
from qcnn_jax.inference.records import RecordFormat, Stream, create_records, raise_first_error
from qcnn_jax.inference.tiling import apply_tiled
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime.files import PathLike
from qcnn_jax.tasks.task_model import TaskModel


class Predictor(abc.ABC):
    """A run's model with its weights and its preprocessing. `load` creates one.

    Its methods take one example or several. An array has the layout and the unit of the run's
    data, and several examples are a list or an array with a batch axis. An image is also a path, a
    file's bytes or a Pillow image, at any size.

    Attributes:
        module: The Flax module, which takes standardized inputs, or pixels in `data.pixel_range`.
        variables: Its collections.
        config: The run's settings.
    """

    def __init__(self, model: TaskModel, variables: Variables, *, quantizes: bool = False) -> None:
        self.module = model.module
        self.variables = jax.device_put(variables)
        self.config = model.config
        self._model = model
        self._reader = InputReader(model.data, model.config.data, quantizes=quantizes)
        self._predict = StagedFunction(model.predict)
        self._compute_features = StagedFunction(functools.partial(compute_features, model))

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes in the order of the scores, if the task has classes."""
        return self._model.task.class_names

    def __call__(self, inputs: Inputs) -> Any:
        """Computes what evaluation computes: probabilities, or values in the unit of the targets.

        Args:
            inputs: One example or several.

        Returns:
            An array, which has a batch axis if there are several examples.
        """
        return self._stack_results(inputs, self._stream_outputs)

    def predict(self, inputs: Inputs) -> Any:
        """Computes the labels, the values, the mask or the image, as the subclass describes.

        Args:
            inputs: One example or several.

        Returns:
            The prediction of one example. For several, an array with a batch axis, or a list if
            the predictions are dicts or have the sizes of separate images.
        """
        examples, is_single = self._reader.list_examples(inputs)
        predictions = _collect_results(examples, self._stream_predictions)
        if is_single:
            return predictions[0]
        record_format = self._record_format
        is_list = not record_format.key or (record_format.is_dense and isinstance(examples, list))
        return predictions if is_list else self._stack_rows(predictions, self._stream_predictions)

    def stream(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """Runs `predict` on any number of examples, in bounded memory.

        Args:
            inputs: An iterable of single examples.

        Yields:
            For each, what `predict` returns, or the exception that reading it raised.
        """
        yield from self._stream_predictions(iter(inputs))

    def features(self, inputs: Inputs) -> np.ndarray:
        """Computes the activations before the head: the input of the layer named "head".

        Args:
            inputs: One example or several.

        Returns:
            A float32 array, which has a batch axis if there are several examples. For a capsule
            network, it holds the concatenated capsules of the classes.

        Raises:
            UserError: The model has no such layer.
        """
        return self._stack_results(inputs, self._stream_features)

    def predict_files(
        self,
        files: Sequence[tuple[str, Path]],
        output_directory: PathLike | None = None,
        *,
        features: bool = False,
    ) -> Iterator[dict[str, Any] | Exception]:
        """Predicts for image, .npy and .npz files, as `qcnn predict` does.

        Args:
            files: Each input's path, and its path relative to `output_directory`.
            output_directory: Where to save predictions that are arrays.
            features: Whether to give `features` instead of predictions.

        Yields:
            A JSON object for each image, each row of an array or each saved file, or an exception
            for an image that cannot be read.
        """
        stream = self._stream_features if features else self._stream_predictions
        record_format = RecordFormat("features") if features else self._record_format
        yield from create_records(self._reader, stream, record_format, files, output_directory)

    @functools.cached_property
    def _batching(self) -> Batching:
        if is_on_cpu(self.variables):
            return choose_cpu_batching(self._model, self.variables)
        return Batching(self.config.train.batch_size)

    @property
    def _record_format(self) -> RecordFormat:
        return RecordFormat()

    @abc.abstractmethod
    def _stream_predictions(self, examples: Examples) -> Iterator[Any]:
        """Yields each example's result of `predict`, or the exception that reading it raised."""

    def _stream_outputs(self, examples: Examples) -> Results:
        return self._map_function(self._predict, self._reader.prepare_examples(examples))

    def _stream_features(self, examples: Examples) -> Results:
        return self._map_function(self._compute_features, self._reader.prepare_examples(examples))

    def _stream_dense(
        self,
        examples: Examples,
        finish: Callable[[np.ndarray, tuple[int, ...]], np.ndarray],
        *,
        keeps_size: bool = False,
    ) -> Results:
        """Yields `finish` of the model's output for each whole input, and of the input's size."""
        reader, spec = self._reader, self._model.data
        if reader.has_input_shape(examples) or not reader.takes_images:
            outputs = self._map_function(self._predict, reader.prepare_examples(examples))
            yield from map_results(lambda output: finish(output, spec.spatial_shape), outputs)
            return

        def predict_tile(tile: np.ndarray) -> Any:
            return next(self._map_function(self._predict, [tile]))

        yield from map_results(
            lambda image: finish(apply_tiled(predict_tile, image[0], spec.input_shape), image[1]),
            reader.prepare_uncropped(examples, keeps_size=keeps_size),
        )

    def _map_function(
        self, function: StagedFunction, rows: Iterable[np.ndarray | Exception]
    ) -> Results:
        bind = functools.partial(function.bind, self.variables)
        return map_in_batches(bind, rows, self._batching)

    def _stack_results(self, inputs: Inputs, stream: Stream) -> np.ndarray:
        examples, is_single = self._reader.list_examples(inputs)
        results = self._stack_rows(_collect_results(examples, stream), stream)
        return results[0] if is_single else results

    def _stack_rows(self, rows: list[np.ndarray], stream: Stream) -> np.ndarray:
        if rows:
            return np.array(rows)
        # A placeholder gives the empty result its shape and its type.
        return np.array(list(stream(self._reader.create_placeholder())))[:0]


def map_results(function: Callable[[Any], Any], results: Iterable[Any]) -> Iterator[Any]:
    """Applies `function` to each of `results` that is not an exception."""
    return (result if isinstance(result, Exception) else function(result) for result in results)


def _collect_results(examples: Any, stream: Stream) -> list[Any]:
    return list(raise_first_error(stream(examples), functools.partial(name_example, examples)))
