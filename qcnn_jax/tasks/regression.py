"""Regression: a number, a vector, or either at each position."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from qcnn_jax.data import Split, TargetKind
from qcnn_jax.data.spec import Scaling
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.reporting.regression import create_dense_regression_section, create_regression_section
from qcnn_jax.tasks.base import (
    Batch,
    ExampleMetrics,
    Forward,
    Task,
    compute_example_losses,
    compute_mean_loss,
    reduce_masked_loss,
)


class Regression(Task):
    """The mean squared error of standardized targets. Metrics and predictions are in their unit."""

    target_kind = TargetKind.VALUES
    metric = "rmse"
    higher_is_better = False
    other_metrics: ClassVar = {"mae": False}

    @property
    def _scaling(self) -> Scaling:
        return self.data.target_scaling or Scaling((0.0,), (1.0,))

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        predictions = self.compute_outputs(forward, batch["inputs"], "values")
        targets = batch["targets"].reshape(predictions.shape)
        is_valid = ~jnp.isnan(targets)
        errors = jnp.where(is_valid, predictions - jnp.nan_to_num(targets), 0)
        metrics = reduce_masked_loss(jnp.square(errors), is_valid, train=train)
        if train:
            return metrics
        # For each channel, since the host converts them to their own units in float64.
        errors = errors.reshape(len(errors), -1, errors.shape[-1])
        return metrics | {
            "squared_errors": jnp.square(errors).sum(1),
            "absolute_errors": abs(errors).sum(1),
        }

    def reduce_metrics(self, examples: ExampleMetrics) -> dict[str, float]:
        scale, count = np.array(self._scaling.scale), examples["valid_count"].sum(dtype=np.int64)
        squared_error = (examples["squared_errors"].sum(0, dtype=float) * scale**2).sum()
        absolute_error = (examples["absolute_errors"].sum(0, dtype=float) * scale).sum()
        return {
            "loss": compute_mean_loss(examples),
            "rmse": float(np.sqrt(squared_error / count)),
            "mae": float(absolute_error / count),
        }

    def predict(self, forward: Forward, inputs: Array) -> Array:
        values = self._scaling.invert(self.compute_outputs(forward, inputs, "values"))
        has_channel_axis = values.ndim == 1 + len(self.data.target_shape)
        return (values if has_channel_axis else values[..., 0]).astype(jnp.float32)

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        losses = compute_example_losses(examples)
        if self.data.has_dense_targets:
            return create_dense_regression_section(test, losses, predict)
        return create_regression_section(test, losses, predict)
