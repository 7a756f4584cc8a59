"""Multilabel classification: any number of classes for each example."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from qcnn_jax.data import Split, TargetKind
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.reporting.multilabel import create_multilabel_section
from qcnn_jax.tasks.base import (
    Batch,
    ExampleMetrics,
    Forward,
    Task,
    compute_mean_loss,
    reduce_masked_loss,
)


class Multilabel(Task):
    """Binary cross-entropy for each class. A class's weight applies to its positive examples."""

    target_kind = TargetKind.INDICATORS
    metric = "mean_average_precision"
    higher_is_better = True
    other_metrics: ClassVar = {"macro_f1": True}
    prediction_type = "label_scores"
    config_keys = frozenset({"train.class_weights"})

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        logits = self.compute_outputs(forward, batch["inputs"], "logits")
        is_valid, is_positive = ~jnp.isnan(batch["targets"]), batch["targets"] == 1
        losses = optax.sigmoid_binary_cross_entropy(logits, is_positive)
        if train and self.class_weights is not None:
            losses *= jnp.where(is_positive, self.class_weights[None], 1)
        metrics = reduce_masked_loss(losses, is_valid, train=train)
        # Logits, since probabilities would tie once they round to 1.
        return metrics if train else metrics | {"logits": logits, "targets": batch["targets"]}

    def reduce_metrics(self, examples: ExampleMetrics) -> dict[str, float]:
        """The means are over the classes that have a positive example in the split."""
        precisions, f1_scores = compute_class_metrics(examples["logits"], examples["targets"])
        has_positives = ~np.isnan(precisions)
        count = max(int(has_positives.sum()), 1)
        return {
            "loss": compute_mean_loss(examples),
            "mean_average_precision": float(precisions[has_positives].sum()) / count,
            "macro_f1": float(f1_scores[has_positives].sum()) / count,
        }

    def predict(self, forward: Forward, inputs: Array) -> Array:
        return jax.nn.sigmoid(self.compute_outputs(forward, inputs, "logits"))

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        logits, targets = examples["logits"], examples["targets"]
        class_metrics = compute_class_metrics(logits, targets)
        return create_multilabel_section(test, self.class_names, logits, targets, class_metrics)

    def _balance_classes(self, frequencies: np.ndarray) -> np.ndarray:
        return np.where(frequencies < 1, 1 / frequencies - 1, 1)


def compute_class_metrics(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each class's average precision and F1 score, or NaN if it has no positive example."""
    precisions, f1_scores = np.full((2, targets.shape[1]), np.nan)
    for index, (scores, labels) in enumerate(zip(logits.T, targets.T, strict=True)):
        scores, is_positive = scores[~np.isnan(labels)], labels[~np.isnan(labels)] == 1
        if positive_count := is_positive.sum():
            # The precision at each positive's score, with all the examples that tie with it.
            thresholds = np.sort(scores[is_positive])
            true_counts = positive_count - np.searchsorted(thresholds, thresholds)
            selected_counts = len(scores) - np.searchsorted(np.sort(scores), thresholds)
            precisions[index] = (true_counts / selected_counts).mean()
            f1_scores[index] = 2 * (thresholds > 0).sum() / (positive_count + (scores > 0).sum())
    return precisions, f1_scores
