"""Classification: one class for each example."""

import functools
import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from qcnn_jax.data import Split, TargetKind
from qcnn_jax.models import LogitsWithAuxiliary
from qcnn_jax.reporting.classification import create_classification_section
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.tasks.base import Batch, ExampleMetrics, Forward, Task, validate_output

# An image of two pixels is a point of the plane, so the whole input space can be plotted.
_POINT_SHAPE = (1, 2, 1)
_CLASS_COLORS = ((0.0, 0.45, 0.9), (1.0, 0.45, 0.0), (0.0, 0.7, 0.4), (0.7, 0.2, 0.8))


def compute_cross_entropy(task: Task, logits: Array, labels: Array, *, train: bool) -> Array:
    """Only training smooths and weights the labels, so that test losses compare across recipes."""
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    targets = optax.smooth_labels(targets, task.config.train.label_smoothing if train else 0.0)
    loss = optax.softmax_cross_entropy(logits, targets)
    if train and task.class_weights is not None:
        loss *= jnp.asarray(task.class_weights)[labels]
    return loss


def compute_balanced_accuracy(correct_counts: np.ndarray, true_counts: np.ndarray) -> float:
    """Returns the mean recall of the classes that occur."""
    return float((correct_counts[true_counts > 0] / true_counts[true_counts > 0]).mean())


class ClassScoreTask(Task):
    """The metrics and report of any task that predicts a score for each class."""

    target_kind = TargetKind.CLASS
    metric = "accuracy"
    higher_is_better = True
    other_metrics: ClassVar = {"balanced_accuracy": True}
    prediction_type = "class_scores"

    def compute_accuracy(self, scores: Array, labels: Array, *, train: bool) -> dict[str, Array]:
        """Returns each example's "accuracy" and, in evaluation, its prediction for the report."""
        predicted_labels = scores.argmax(-1)
        metrics = {"accuracy": (predicted_labels == labels).astype("float32")}
        if train:
            return metrics
        return metrics | {
            "label": labels,
            "predicted_label": predicted_labels,
            "confidence": scores.max(-1),
        }

    def reduce_metrics(self, examples: ExampleMetrics) -> dict[str, float]:
        unaveraged = ("label", "predicted_label", "confidence")
        averaged = {name: values for name, values in examples.items() if name not in unaveraged}
        correct_counts = np.bincount(examples["label"], examples["accuracy"])
        balanced = compute_balanced_accuracy(correct_counts, np.bincount(examples["label"]))
        return super().reduce_metrics(averaged) | {"balanced_accuracy": balanced}

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        return create_classification_section(
            test, self.class_names, examples["predicted_label"], examples["confidence"]
        )


class Classification(ClassScoreTask):
    """Cross-entropy on logits. Outputs beyond the classes are trained, but never predicted."""

    config_keys = frozenset(
        {"train.label_smoothing", "train.auxiliary_weight", "train.class_weights"}
    )
    captions: ClassVar = {"decision_boundary": "The class of every point, and the test points."}

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        labels = batch["targets"]
        logits, *auxiliary = self._compute_logits(forward, batch["inputs"])
        metrics = self.compute_accuracy(self._to_probabilities(logits), labels, train=train)
        loss = compute_cross_entropy(self, logits, labels, train=train)
        for head_logits in auxiliary if train else ():
            head_loss = compute_cross_entropy(self, head_logits, labels, train=train)
            loss += self.config.train.auxiliary_weight * head_loss
        return metrics | {"loss": loss}

    def predict(self, forward: Forward, inputs: Array) -> Array:
        return self._to_probabilities(self._compute_logits(forward, inputs)[0])

    def get_visualization_count(self, input_shape: tuple[int, ...]) -> int:
        return 1000 if input_shape == _POINT_SHAPE else 1

    def create_visualizations(self, forward: Forward, batch: Batch) -> dict[str, Array]:
        if batch["inputs"].shape[1:] != _POINT_SHAPE or self.data.input_scaling:
            return {}
        low, high = self.config.data.pixel_range
        levels = jnp.linspace(low, high, 256)
        plane = jnp.stack(jnp.meshgrid(levels, levels), -1).reshape(256, 256, *_POINT_SHAPE)
        # A row at a time, so that a wide model needs little memory.
        probabilities = jax.lax.map(functools.partial(self.predict, forward), plane)
        colors = jnp.array(_CLASS_COLORS)[jnp.arange(len(self.class_names)) % len(_CLASS_COLORS)]
        plot = 0.65 + 0.35 * probabilities @ colors
        x, y = (255 * self.unscale_pixels(batch["inputs"][:, 0, :, 0])).round().astype(int).T
        for dx, dy in itertools.product((0, 1), repeat=2):
            plot = plot.at[y + dy, x + dx].set(0.8 * colors[batch["targets"]], mode="drop")
        return {"decision_boundary": plot[None, None, ::-1]}

    def _to_probabilities(self, logits: Array) -> Array:
        return jax.nn.softmax(logits[:, : len(self.class_names)])

    def _compute_logits(self, forward: Forward, inputs: Array) -> list[Array]:
        """Returns the logits, then those of any auxiliary heads."""
        output = forward(inputs)
        if not isinstance(output, LogitsWithAuxiliary):
            output = LogitsWithAuxiliary(output, ())
        output_counts = (len(self.class_names), self.config.model.head_features)
        shapes = [(len(inputs), count) for count in output_counts]
        return [validate_output(x, "logits", *shapes) for x in (output.logits, *output.auxiliary)]
