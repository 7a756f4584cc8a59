"""Orientation: one rotation for each example."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from qcnn_jax import ops
from qcnn_jax.data import Split, TargetKind
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.reporting.rotation import create_rotation_section
from qcnn_jax.tasks.base import Batch, ExampleMetrics, Forward, Task


class Rotation(Task):
    """The squared Frobenius distance between rotation matrices.

    The model returns two vectors, which become the first two rows of the matrix. A quaternion
    would be a discontinuous output, since q and -q are one rotation. The rows rotate with the
    inputs' vectors, so an equivariant model can produce them.
    """

    target_kind = TargetKind.ROTATION
    metric = "angle_degrees"
    higher_is_better = False
    other_metrics: ClassVar = {"median_angle_degrees": False}

    @property
    def outputs(self) -> OutputSpec:
        return OutputSpec(6, is_vector=True)

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        matrices, targets = self._compute_matrices(forward, batch["inputs"]), batch["targets"]
        angles = ops.geodesic_distance(ops.from_rotation_matrix(matrices), targets)
        return {
            "loss": jnp.square(matrices - ops.to_rotation_matrix(targets)).sum((1, 2)),
            "angle_degrees": jnp.degrees(angles),
        }

    def reduce_metrics(self, examples: ExampleMetrics) -> dict[str, float]:
        median = float(np.median(examples["angle_degrees"]))
        return super().reduce_metrics(examples) | {"median_angle_degrees": median}

    def predict(self, forward: Forward, inputs: Array) -> Array:
        return ops.from_rotation_matrix(self._compute_matrices(forward, inputs))

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        return create_rotation_section(test, examples["angle_degrees"])

    def _compute_matrices(self, forward: Forward, inputs: Array) -> Array:
        vectors = self.compute_outputs(forward, inputs, "two 3-D vectors")
        return ops.orthonormalize_frame(vectors.reshape(-1, 2, 3))
