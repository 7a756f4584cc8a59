"""The interface of a task."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Set
from typing import Any, ClassVar

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from qcnn_jax.data import DataSpec, Split, TargetKind
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.reporting.examples import Predict, create_loss_section
from qcnn_jax.reporting.html import ReportSection

# Applies the model to a batch of scaled inputs, with any keyword arguments.
type Forward = Callable[..., Any]
# The scaled "inputs", the "targets", and a random "key" for each example.
type Batch = Mapping[str, Array]
# The values of `Task.compute_metrics` for a whole split, with examples on the first axis.
type ExampleMetrics = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """The loss, metrics and predictions of a run. `task=module:Class` names a subclass.

    Only `compute_metrics` is required.

    Attributes:
        config: The run's settings.
        data: The shapes, classes and preprocessing of the data.
        target_kind: How `y` is checked and prepared. By default it is left as it is.
        metric: The metric that is reported first, and that selects the best checkpoint.
        higher_is_better: The direction of that metric.
        other_metrics: The direction of each other one that `train.metric` may name.
        prediction_type: The key of the predictor that `load` returns for it.
        needs_pixels: Whether it relies on inputs in `data.pixel_range`.
        mixes_examples: Whether an example's loss may depend on the rest of its batch.
        config_keys: The dotted keys that it reads. Assigning another task's key is an error.
        evaluation_keys: Those that change the test problem, so compared runs must agree on them.
        captions: The caption of each of its visualizations.

    Example:
        ```py
        class MedianRegression(Task):
            def compute_metrics(self, forward, batch, *, train):
                outputs = forward(batch["inputs"])
                return {"loss": abs(outputs - batch["targets"].reshape(outputs.shape)).mean(-1)}
        ```
    """

    target_kind: ClassVar[TargetKind] = TargetKind.RAW
    metric: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False
    other_metrics: ClassVar[Mapping[str, bool]] = {}
    prediction_type: ClassVar[str] = "values"
    needs_pixels: ClassVar[bool] = False
    mixes_examples: ClassVar[bool] = False
    config_keys: ClassVar[Set[str]] = frozenset()
    evaluation_keys: ClassVar[Set[str]] = frozenset()
    captions: ClassVar[Mapping[str, str]] = {}

    config: ConfigDict
    data: DataSpec

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class, if the targets have classes."""
        return self.data.class_names

    @property
    def outputs(self) -> OutputSpec:
        """What the model must return: one value for each class, or else for each target value."""
        data = self.data
        shape = data.target_shape[len(data.spatial_shape) if data.has_dense_targets else 0 :]
        return OutputSpec(len(self.class_names) or math.prod(shape), data.has_dense_targets)

    @abc.abstractmethod
    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        """Returns "loss" and any other values, each with examples on its first axis.

        In training each is one number per example, and its mean is logged. In evaluation they go
        to `reduce_metrics` and `create_report_section`, and may have any trailing shape.
        """

    def reduce_metrics(self, examples: ExampleMetrics) -> dict[str, float]:
        """Returns "loss", `metric` and any other metrics of a split. By default they are means.

        It receives the whole split, so a metric that is no mean is exact at any batch size.
        """
        return {name: values.mean(dtype=float).item() for name, values in examples.items()}

    def predict(self, forward: Forward, inputs: Array) -> Array:
        """Returns what a loaded or an exported model gives. By default it is the model's output."""
        return forward(inputs)

    @classmethod
    def get_selection_metric(cls, config: ConfigDict) -> tuple[str, bool]:
        """Returns the metric that selects the best checkpoint, and whether higher is better."""
        directions = {"loss": False, **cls.other_metrics, cls.metric: cls.higher_is_better}
        name = config.train.metric or cls.metric
        return name, get_choice(directions, name, "train.metric")

    @classmethod
    def describe_metric(cls, config: ConfigDict) -> dict[str, Any]:
        """Returns what a run records, so that a comparison need not import its task."""
        name, higher_is_better = cls.get_selection_metric(config)
        keys = sorted(cls.evaluation_keys)
        return {"name": name, "higher_is_better": higher_is_better, "evaluation_keys": keys}

    @functools.cached_property
    def class_weights(self) -> np.ndarray | None:
        """The factor on each class's training loss, unless `train.class_weights` is none."""
        weights = self.config.train.class_weights
        if weights == "none":
            return None
        if isinstance(weights, str):
            exponent = 0.5 if weights == "sqrt_balanced" else 1
            frequencies = np.array(self.data.class_frequencies or [1.0] * len(self.class_names))
            with np.errstate(divide="ignore"):
                weights = np.nan_to_num(self._balance_classes(frequencies), posinf=1) ** exponent
        if len(weights) != len(self.class_names):
            raise UserError(
                f"train.class_weights has {len(weights):,} numbers, but the data has "
                f"{len(self.class_names):,} classes."
            )
        return np.array(weights, np.float32)

    def _balance_classes(self, frequencies: np.ndarray) -> np.ndarray:
        return 1 / (frequencies * np.count_nonzero(frequencies))

    def compute_outputs(self, forward: Forward, inputs: Array, description: str) -> Array:
        """Applies the model. Raises `ValueError` unless the result has the shape of `outputs`."""
        leading_shape = inputs.shape[:-1] if self.outputs.is_dense else inputs.shape[:1]
        output, shape = forward(inputs), (*leading_shape, self.outputs.count)
        output_shape = getattr(output, "shape", ())
        if output_shape[:-1] in {inputs.shape[:1], inputs.shape[:-1]} - {leading_shape}:
            remedy = (
                "The targets have a value at each position, so use the preset `segmentation`."
                if self.outputs.is_dense
                else "For targets at each position, give y a channel axis: (N, *space, K). For "
                "other targets, use a preset such as `signals` or `photos`."
            )
            raise ValueError(
                f"It must return {description} of shape {shape}, not {output_shape}. {remedy}"
            )
        return validate_output(output, description, shape)

    def describe_predictions(self) -> dict[str, Any]:
        """Returns what the caller of an exported model needs to interpret `predict`."""
        return {"class_names": list(self.class_names) or None}

    def get_visualization_count(self, input_shape: tuple[int, ...]) -> int:
        """Returns the number of test examples that `create_visualizations` takes."""
        return 10

    def create_visualizations(self, forward: Forward, batch: Batch) -> dict[str, Array]:
        """Returns named grids (rows, columns, height, width, channels) of values from 0 to 1."""
        return {}

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        """Returns the task's part of `report.html`. By default it shows the highest losses.

        `predict` maps indices into `test` to the results of `Task.predict`. Its first call compiles
        the model, so a section that `examples` suffice for should not call it.
        """
        if "loss" not in examples:
            return []
        return create_loss_section(test, compute_example_losses(examples))

    def unscale_pixels(self, images: Array) -> Array:
        """Maps the model's input images to values from 0 to 1."""
        if self.data.input_scaling:
            return self.data.input_scaling.invert(images) / 255
        low, high = self.config.data.pixel_range
        return (images - low) / (high - low)


def validate_output(output: Any, description: str, *shapes: tuple[int, ...]) -> Array:
    """Returns a model's `output` in float32. Raises `ValueError` unless it has one of `shapes`."""
    shape: tuple[int, ...] = getattr(output, "shape", ())
    if shape not in shapes:
        raise ValueError(
            f"It must return {description} of shape {shapes[0]}, not {shape or type(output)}. "
            "Check that `task` suits it."
        )
    return output.astype("float32")


def sum_per_example(values: Array) -> Array:
    """Sums over all axes but the first."""
    return values.reshape(len(values), -1).sum(1)


def reduce_masked_loss(losses: Array, is_valid: Array, *, train: bool) -> dict[str, Array]:
    """Returns each example's "loss" from that of its values, leaving out the invalid ones.

    Every valid value has the same weight, whichever example holds it. In evaluation the result
    is a sum, and `compute_mean_loss` divides it by "valid_count".
    """
    total = sum_per_example(losses * is_valid)
    if train:
        return {"loss": total / math.prod(losses.shape[1:])}
    return {"loss": total, "valid_count": sum_per_example(is_valid.astype("int32"))}


def compute_example_losses(examples: ExampleMetrics) -> np.ndarray:
    """Returns one loss for each example: that per valid value, if they were counted."""
    losses = examples["loss"] / np.maximum(examples.get("valid_count", 1), 1)
    return losses.reshape(len(losses), -1).mean(1)


def compute_mean_loss(examples: ExampleMetrics) -> float:
    """Returns the loss per valid value of a split, from the results of `reduce_masked_loss`."""
    return float(examples["loss"].sum(dtype=float) / examples["valid_count"].sum(dtype=np.int64))
