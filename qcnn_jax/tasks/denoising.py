"""Denoising: an image from a noisy copy of it (Zhu et al., 2018)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from qcnn_jax.data import Split, TargetKind
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.reporting.examples import Predict
from qcnn_jax.reporting.html import ReportSection
from qcnn_jax.tasks.base import Batch, ExampleMetrics, Forward, Task, validate_output


class Denoising(Task):
    """Mean squared error against the clean image, on the scale of `data.pixel_range`."""

    target_kind = TargetKind.NONE
    metric = "psnr"
    higher_is_better = True
    prediction_type = "image"
    needs_pixels = True
    config_keys = evaluation_keys = frozenset({"noise.salt_and_pepper", "noise.gaussian"})
    captions: ClassVar = {"denoised": "Test images: noisy, denoised and clean."}

    @property
    def outputs(self) -> OutputSpec:
        return OutputSpec(self.data.input_shape[-1], is_dense=True)

    def compute_metrics(self, forward: Forward, batch: Batch, *, train: bool) -> dict[str, Array]:
        clean = batch["inputs"]
        noisy = jax.vmap(self._add_noise)(clean, batch["key"])
        denoised = validate_output(forward(noisy), "images", noisy.shape)
        metrics = {
            "loss": jnp.square(denoised - clean).mean((1, 2, 3)),
            "psnr": self._compute_psnr(denoised, clean),
        }
        return metrics if train else metrics | {"noisy_psnr": self._compute_psnr(noisy, clean)}

    def predict(self, forward: Forward, inputs: Array) -> Array:
        denoised = validate_output(forward(inputs), "images", inputs.shape)
        return self._quantize_pixels(denoised).astype(jnp.uint8)

    def create_visualizations(self, forward: Forward, batch: Batch) -> dict[str, Array]:
        clean = batch["inputs"][:4]
        noisy = jax.vmap(self._add_noise)(clean, batch["key"][:4])
        return {"denoised": self.unscale_pixels(jnp.stack([noisy, forward(noisy), clean], axis=1))}

    def create_report_section(
        self, test: Split, examples: ExampleMetrics, predict: Predict
    ) -> ReportSection:
        """There is none, since the visualization shows the results."""
        return []

    def _add_noise(self, image: Array, key: Array) -> Array:
        """Sets a fraction of the values to black or white, then adds Gaussian noise and clips."""
        low, high = self.config.data.pixel_range
        noise = self.config.noise
        uniform_key, gaussian_key = jax.random.split(key)
        uniform = jax.random.uniform(uniform_key, image.shape, image.dtype)
        extreme = jnp.where(uniform < noise.salt_and_pepper / 2, low, high)
        image = jnp.where(uniform < noise.salt_and_pepper, extreme, image)
        gaussian = jax.random.normal(gaussian_key, image.shape, image.dtype)
        return (image + noise.gaussian * (high - low) * gaussian).clip(low, high)

    def _quantize_pixels(self, images: Array) -> Array:
        """Returns the integer values from 0 to 255 that a saved image would hold."""
        return (255 * self.unscale_pixels(images)).round().clip(0, 255)

    def _compute_psnr(self, images: Array, clean: Array) -> Array:
        difference = self._quantize_pixels(images) - self._quantize_pixels(clean)
        error = jnp.square(difference).mean((1, 2, 3))
        # At least the quantization error, or one flat image would make the mean infinite.
        return 10 * jnp.log10(255**2 / jnp.maximum(error, 1 / 12))
