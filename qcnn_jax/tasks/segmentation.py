"""Segmentation: one class at each position."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qcnn_jax.data import Split, TargetKind
from qcnn_jax.data.spec import IGNORED_LABEL
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.reporting.segmentation import create_segmentation_section
from qcnn_jax.tasks.base import (
    Batch,
    ExampleMetrics,
    Forward,
    Task,
    compute_mean_loss,
    reduce_masked_loss,
)
from qcnn_jax.tasks.classification import compute_balanced_accuracy, compute_cross_entropy


class Segmentation(Task):
    """Cross-entropy at each position whose label is not `data.ignore_label`."""

    target_kind = TargetKind.MASK
    metric = "mean_iou"
    higher_is_better = True
    other_metrics: ClassVar = {"accuracy": True, "balanced_accuracy": True}
    prediction_type = "mask_scores"
    config_keys = frozenset({"data.ignore_label", "train.class_weights", "train.label_smoothing"})
    evaluation_keys = frozenset({"data.ignore_label"})

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        logits, labels = self.compute_outputs(forward, batch["inputs"], "logits"), batch["targets"]
        is_valid = labels != IGNORED_LABEL
        losses = compute_cross_entropy(self, logits, labels, train=train)
        metrics = reduce_masked_loss(losses, is_valid, train=train)
        if train:
            return metrics
        predicted_labels = logits.argmax(-1)
        return metrics | {
            "true_counts": self._count_classes(labels, is_valid),
            "predicted_counts": self._count_classes(predicted_labels, is_valid),
            "correct_counts": self._count_classes(labels, predicted_labels == labels),
        }

    def reduce_metrics(self, examples: ExampleMetrics) -> dict[str, float]:
        """The mean IoU is over the classes that the split has, or that are predicted on it."""
        true, predicted, correct = (
            examples[f"{name}_counts"].sum(0, dtype=np.int64)
            for name in ("true", "predicted", "correct")
        )
        union = true + predicted - correct
        return {
            "loss": compute_mean_loss(examples),
            "mean_iou": float((correct[union > 0] / union[union > 0]).mean()),
            "accuracy": float(correct.sum() / true.sum()),
            "balanced_accuracy": compute_balanced_accuracy(correct, true),
        }

    def predict(self, forward: Forward, inputs: Array) -> Array:
        return jax.nn.softmax(self.compute_outputs(forward, inputs, "logits"))

    def describe_predictions(self) -> dict[str, Any]:
        return super().describe_predictions() | {"mask_values": list(self.data.mask_values)}

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        counts = [examples[f"{name}_counts"] for name in ("true", "predicted", "correct")]
        return create_segmentation_section(test, self.class_names, counts, predict)

    def _count_classes(self, labels: Array, is_counted: Array) -> Array:
        """Returns (batch, classes), the number of positions with each label."""
        count = len(self.class_names)
        bins = jnp.where(is_counted, labels, count).reshape(len(labels), -1)
        return jax.vmap(lambda row: jnp.bincount(row, length=count + 1))(bins)[:, :count]
