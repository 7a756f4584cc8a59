"""`load`, and the predictor of each kind of task."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qcnn_jax.data import TargetKind
from qcnn_jax.data.image_resizing import resize_measurements, resize_values
from qcnn_jax.errors import get_choice
from qcnn_jax.inference.base import Predictor, map_results
from qcnn_jax.inference.batching import Results
from qcnn_jax.inference.compilation import StagedFunction
from qcnn_jax.inference.inputs import Examples, Inputs
from qcnn_jax.inference.records import RecordFormat
from qcnn_jax.models.custom import Factory
from qcnn_jax.runs.model_file import open_saved_run
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime.files import PathLike
from qcnn_jax.tasks import Regression
from qcnn_jax.tasks.saved_model import CustomCode, restore_saved_model
from qcnn_jax.tasks.task_model import TaskModel

# The value of white and the channel count of the target images that Pillow saves as PNG.
_PNG_FORMATS = {(255, 1), (255, 3), (65535, 1)}


class Classifier(Predictor):
    """A trained model that returns a score for each class.

    Scores are probabilities, except that a capsule network's are capsule lengths. `predict` gives
    the class with the highest score.

    Example:
        ```py
        model = qcnn_jax.load("runs/flowers")
        model.predict("photo.jpg")  # {"label": ..., "score": ...}
        model(["a.jpg", "b.png"])  # (2, classes), in the order of model.class_names
        ```
    """

    def _stream_predictions(self, examples: Examples) -> Iterator[Any]:
        return map_results(self._get_top_class, self._stream_outputs(examples))

    def _get_top_class(self, scores: np.ndarray) -> dict[str, Any]:
        index = scores.argmax()
        return {"label": self.class_names[index], "score": scores[index].item()}


class MultilabelClassifier(Predictor):
    """A trained model that returns an independent probability for each class.

    `predict` gives the classes whose probability is above 0.5, and the probability of every class.

    Example:
        ```py
        model = qcnn_jax.load("runs/tags")
        model.predict(x[0])  # {"labels": [...], "scores": {name: probability, ...}}
        ```
    """

    def _stream_predictions(self, examples: Examples) -> Iterator[Any]:
        return map_results(self._get_labels, self._stream_outputs(examples))

    def _get_labels(self, probabilities: np.ndarray) -> dict[str, Any]:
        scores = dict(zip(self.class_names, probabilities.tolist(), strict=True))
        return {"labels": [name for name, score in scores.items() if score > 0.5], "scores": scores}


class Regressor(Predictor):
    """A trained model that returns values: those of `y`, unit quaternions, or a custom task's.

    `predict` gives the same, except that values at each position of an image cover the whole
    image, at its own size.

    Example:
        ```py
        model = qcnn_jax.load("runs/speed")
        model(x)  # in the shape and the unit of y
        ```
    """

    def __init__(self, model: TaskModel, variables: Variables, *, quantizes: bool = False) -> None:
        super().__init__(model, variables, quantizes=quantizes)
        self._moves_channels = has_channels_first_targets(model)
        self._scaling = None
        if type(model.task).predict is Regression.predict:
            # The host restores the unit in float64, where a large offset costs no precision.
            self._scaling = model.data.target_scaling
            data = dataclasses.replace(model.data, target_scaling=None)
            self._predict = StagedFunction(dataclasses.replace(model, data=data).predict)

    @functools.cached_property
    def _record_format(self) -> RecordFormat:
        spec = self._model.data
        if not (spec.has_dense_targets and self._reader.takes_images):
            return RecordFormat("value")
        output = jax.eval_shape(self._model.predict, self.variables, self._model.abstract_inputs)
        if output.shape[1:3] != spec.spatial_shape or output.ndim > 4 or output.dtype != "float32":
            return RecordFormat("value")
        is_picture = (spec.target_max_value, output.shape[-1]) in _PNG_FORMATS
        if is_picture and self._scaling:
            return RecordFormat("value", ".png", is_dense=True, max_pixel=spec.target_max_value)
        return RecordFormat("value", ".npy" if self._moves_channels else ".tif", is_dense=True)

    def _stream_outputs(self, examples: Examples) -> Results:
        return map_results(self._restore_targets, super()._stream_outputs(examples))

    def _stream_predictions(self, examples: Examples) -> Results:
        if not self._record_format.is_dense:
            return self._stream_outputs(examples)
        return map_results(self._restore_targets, self._stream_dense(examples, _resize_targets))

    def _restore_targets(self, values: np.ndarray) -> np.ndarray:
        if self._scaling:
            values = self._scaling.invert(values[None])[0]
        return np.moveaxis(values, -1, 0) if self._moves_channels else values


class Segmenter(Predictor):
    """A trained model that returns the probability of each class at each position.

    `predict` gives a mask in the label values of the training masks. That of an image covers the
    whole image, at its own size.

    Example:
        ```py
        model = qcnn_jax.load("runs/streets")
        model("street.jpg")  # (height, width, classes), at the size of training
        model.predict("street.jpg")  # (height, width), at the size of the file
        ```
    """

    @property
    def mask_values(self) -> tuple[int, ...]:
        """The label value of each class."""
        return self._model.data.mask_values or tuple(range(self._model.task.outputs.count))

    @functools.cached_property
    def _label_values(self) -> np.ndarray:
        return np.array(
            self.mask_values, np.result_type(*map(np.min_scalar_type, self.mask_values))
        )

    @property
    def _record_format(self) -> RecordFormat:
        suffix = ".png" if self._label_values.dtype in (np.uint8, np.uint16) else ".tif"
        return RecordFormat("mask", suffix, is_dense=self._reader.takes_images)

    def _stream_predictions(self, examples: Examples) -> Results:
        return self._stream_dense(examples, self._create_mask)

    def _create_mask(self, scores: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        if scores.shape[:-1] == size:
            return self._label_values[scores.argmax(-1)]
        # One class at a time, since all their scores at full size may not fit in memory.
        mask, best = np.zeros(size, self._label_values.dtype), np.full(size, -np.inf, np.float32)
        for index, value in enumerate(self._label_values):
            resized = resize_values(scores[..., index, None], size, "squash")[..., 0]
            mask[resized > best] = value
            np.maximum(best, resized, out=best)
        return mask


class Denoiser(Predictor):
    """A trained model that returns an image for an image. Large ones run in overlapping tiles.

    Example:
        ```py
        model = qcnn_jax.load("runs/denoiser")
        pixels = model("noisy.png")
        ```
    """

    def __call__(self, inputs: Inputs) -> np.ndarray | list[np.ndarray]:
        """Denoises images at their own size.

        Args:
            inputs: One image or several.

        Returns:
            (height, width, channels) in uint8 for one image, or a list of them.
        """
        pixels = self.predict(inputs)
        return list(pixels) if getattr(pixels, "ndim", 0) == 4 else pixels

    @property
    def _record_format(self) -> RecordFormat:
        is_picture = self._model.data.input_shape[-1] in (1, 3, 4)
        return RecordFormat("pixels", ".png" if is_picture else ".tif", is_dense=True)

    def _stream_predictions(self, examples: Examples) -> Results:
        return self._stream_dense(examples, lambda pixels, _: pixels.copy(), keeps_size=True)


# `Task.prediction_type` -> its predictor.
_PREDICTORS: dict[str, type[Predictor]] = {
    "class_scores": Classifier,
    "label_scores": MultilabelClassifier,
    "values": Regressor,
    "mask_scores": Segmenter,
    "image": Denoiser,
}


def load(
    workdir: PathLike,
    *,
    checkpoint: str = "best",
    model: str | Factory | None = None,
    task: str | None = None,
    algebra: str | None = None,
) -> Predictor:
    """Loads the model of a saved run. It needs none of the run's data.

    Args:
        workdir: The run directory, or a .safetensors file that `export` wrote.
        checkpoint: "best" or "last". A file holds only the one that was exported.
        model: For a run of a custom model, its factory or its "module:factory".
        task: For a run of a custom task, its "module:Class".
        algebra: For a run of a custom algebra, its "module:name".

    Returns:
        The predictor of the run's task.

    Raises:
        UserError: The run has no such checkpoint, is corrupt, or its custom code has changed.

    Example:
        ```py
        model = qcnn_jax.load("runs/flowers")
        model.predict("photo.jpg")
        ```
    """
    run = open_saved_run(workdir)
    task_model, variables = restore_saved_model(run, checkpoint, CustomCode(model, task, algebra))
    predictor_type = get_choice(_PREDICTORS, task_model.task.prediction_type, "prediction_type")
    return predictor_type(
        task_model, variables, quantizes=run.read_manifest()["format_version"] < 3
    )


def has_channels_first_targets(model: TaskModel) -> bool:
    """Returns whether training moved the channels of `y` from its second axis to its last."""
    spec = model.data
    return (
        spec.layout == "channels_first"
        and model.task.target_kind is TargetKind.VALUES
        and len(spec.target_shape) == len(spec.input_shape) > 1
    )


def _resize_targets(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if values.shape[:2] == size:
        return values.copy()
    resized = resize_measurements(np.atleast_3d(values), size, "squash")
    return resized.reshape(*size, *values.shape[2:])
