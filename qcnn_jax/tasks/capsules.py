"""Classification by the longest capsule, with a reconstruction of the image from it."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from qcnn_jax import ops
from qcnn_jax.models import CapsuleOutput
from qcnn_jax.models.capsnet import CAPSULE_SIZE, pad_centered
from qcnn_jax.tasks.base import Batch, Forward, validate_output
from qcnn_jax.tasks.classification import ClassScoreTask

# The offsets with which the paper visualizes each dimension of a capsule.
_OFFSETS = tuple(step / 20 for step in range(-5, 6))


class CapsuleClassification(ClassScoreTask):
    """The margin loss, plus the weighted mean squared error of the reconstruction."""

    needs_pixels = True
    config_keys = frozenset({"train.reconstruction_weight", "train.class_weights"})
    captions: ClassVar = {
        "reconstructions": "Test images, each above the reconstruction from its longest capsule.",
        "capsule_dimensions": "Each row perturbs one dimension of a capsule from -0.25 to 0.25.",
    }

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        images, labels = batch["inputs"], batch["targets"]
        # Only training may give the decoder the true label.
        options = {"labels": labels} if train else {}
        lengths, reconstruction = self._apply_model(forward, images, **options)
        margin_loss = ops.margin_loss(lengths, labels)
        if train and self.class_weights is not None:
            margin_loss *= jnp.asarray(self.class_weights)[labels]
        metrics = self.compute_accuracy(lengths, labels, train=train) | {"margin_loss": margin_loss}
        if reconstruction is None:
            return metrics | {"loss": margin_loss}
        # A mean, so that the weight keeps its meaning at any image size.
        error = jnp.square(reconstruction - self._get_target(images, reconstruction))
        reconstruction_loss = error.mean((1, 2, 3))
        loss = margin_loss + self.config.train.reconstruction_weight * reconstruction_loss
        return metrics | {"reconstruction_loss": reconstruction_loss, "loss": loss}

    def predict(self, forward: Forward, inputs: Array) -> Array:
        return self._apply_model(forward, inputs).lengths

    def create_visualizations(self, forward: Forward, batch: Batch) -> dict[str, Array]:
        images = batch["inputs"]
        reconstruction = self._apply_model(forward, images).reconstruction
        if reconstruction is None:
            return {}
        perturbation = jnp.eye(CAPSULE_SIZE)[:, None] * jnp.array(_OFFSETS)[None, :, None]
        perturbed = self._apply_model(
            forward, images[:1], perturbation=perturbation.reshape(-1, CAPSULE_SIZE)
        ).reconstruction
        assert perturbed is not None
        target = self._get_target(images, reconstruction)
        return {
            "reconstructions": jnp.stack([target, reconstruction]),
            "capsule_dimensions": perturbed.reshape(CAPSULE_SIZE, -1, *perturbed.shape[1:]),
        }

    def _get_target(self, images: Array, reconstruction: Array) -> Array:
        return self.unscale_pixels(pad_centered(images, reconstruction.shape[1:3]))

    def _apply_model(self, forward: Forward, images: Array, **options: Array) -> CapsuleOutput:
        output = forward(images, **options)
        if not isinstance(output, CapsuleOutput):
            raise ValueError(
                "It must return a `qcnn_jax.models.CapsuleOutput`. Check that `task` suits it."
            )
        shape = (len(images), len(self.class_names))
        return output._replace(lengths=validate_output(output.lengths, "lengths", shape))
