"""On-device transforms of a batch: augmentation and pixel scaling."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from qcnn_jax import ops
from qcnn_jax.data.request import TargetKind
from qcnn_jax.data.spec import IGNORED_LABEL, DataSpec
from qcnn_jax.errors import get_choice

_PADDING_MODES = {"reflect": "reflect", "edge": "edge", "black": "constant"}


def scale_pixels(images: Array, pixel_range: tuple[float, float]) -> Array:
    """Maps pixel values from [0, 255] to `pixel_range`, in float32."""
    low, high = pixel_range
    return images.astype(jnp.float32) * ((high - low) / 255) + low


def scale_inputs(inputs: Array, config: ConfigDict, data: DataSpec) -> Array:
    """Converts the inputs of a batch to those of the model. Standardized ones already are."""
    return inputs if data.input_scaling else scale_pixels(inputs, config.data.pixel_range)


class _Example(NamedTuple):
    inputs: Array
    targets: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Augmentation:
    """The random transforms that the config's augment section enables, for data of one spec."""

    config: ConfigDict
    data: DataSpec
    target_kind: TargetKind = TargetKind.CLASS

    def __call__(self, inputs: Array, targets: Array, keys: Array) -> tuple[Array, Array]:
        """Returns the model's inputs and the targets of a batch, with a key for each example."""
        return jax.vmap(self._augment_example)(_Example(inputs, targets), keys)

    def find_inapplicable_keys(self) -> dict[str, str]:
        """Returns the reason why each key of the augment section does nothing on this data."""
        rank = len(self.data.spatial_shape)
        reasons: dict[str, str] = {}
        for names, is_applicable in (
            (
                ("shift", "fill"),
                min(self.data.spatial_shape, default=0) > self.config.augment.shift,
            ),
            # A signal that runs backward in time is not a plausible example.
            (("flip", "flip_vertical"), rank >= 2),
            (("crop", "crop_aspect"), rank == 2),
            (("colour_jitter",), self.data.is_image and self.data.input_shape[-1] <= 4),
        ):
            if not is_applicable:
                reason = f"the inputs are {self.data.describe_inputs()}"
                reasons |= {f"augment.{name}": reason for name in names}
        if rank and "augment.shift" in reasons:
            shift = self.config.augment.shift
            reasons["augment.shift"] += f", and augment.shift={shift} must be less than each size"
        if self.data.has_dense_targets and self.target_kind is TargetKind.VALUES:
            reasons["augment.colour_jitter"] = "a target image would keep its original colors"
        if not self.config.data.vectors:
            reasons["augment.rotate"] = "data.vectors is false"
        return reasons

    def _augment_example(self, example: _Example, key: Array) -> _Example:
        # One PRNG stream per transform, so that enabling one does not affect the others. The
        # order selects the streams, so append new transforms.
        transforms: dict[str, Callable[[_Example, Array], _Example]] = {
            "flip": lambda example, key: self._flip(example, key, axis=-1),
            "shift": self._shift,
            "flip_vertical": lambda example, key: self._flip(example, key, axis=-2),
            "crop": self._crop,
            "colour_jitter": self._jitter_colors,
            "rotate": self._rotate_vectors,
            "scale": self._scale_amplitude,
            "noise": self._add_noise,
        }
        inapplicable_keys = self.find_inapplicable_keys()
        for stream, (name, transform) in enumerate(transforms.items()):
            if name == "rotate":  # The remaining transforms act on the model's inputs.
                inputs = scale_inputs(example.inputs, self.config, self.data)
                example = example._replace(inputs=inputs)
            if self.config.augment[name] and f"augment.{name}" not in inapplicable_keys:
                example = transform(example, jax.random.fold_in(key, stream))
        return example

    def _flip(self, example: _Example, key: Array, axis: int) -> _Example:
        is_flipped = jax.random.bernoulli(key)

        def flip(values: Array) -> Array:
            return jnp.where(is_flipped, jnp.flip(values, axis % (example.inputs.ndim - 1)), values)

        targets = flip(example.targets) if self.data.has_dense_targets else example.targets
        return _Example(flip(example.inputs), targets)

    def _shift(self, example: _Example, key: Array) -> _Example:
        max_shift, space = self.config.augment.shift, example.inputs.shape[:-1]
        mode = get_choice(_PADDING_MODES, self.config.augment.fill, "augment.fill")
        if max_shift >= min(space):
            raise ValueError(f"augment.shift={max_shift} must be less than each size of {space}.")
        corner = jax.random.randint(key, (len(space),), 0, 2 * max_shift + 1, jnp.int32)

        def shift(values: Array, fill_value: float) -> Array:
            channel_axes = values.ndim - len(space)
            widths = [(max_shift, max_shift)] * len(space) + [(0, 0)] * channel_axes
            options = {"constant_values": fill_value} if mode == "constant" else {}
            start = (*corner, *[jnp.int32(0)] * channel_axes)
            return lax.dynamic_slice(jnp.pad(values, widths, mode, **options), start, values.shape)

        targets = example.targets
        if self.data.has_dense_targets:
            missing_values = {TargetKind.MASK: IGNORED_LABEL, TargetKind.VALUES: math.nan}
            targets = shift(targets, missing_values.get(self.target_kind, 0))
        return _Example(shift(example.inputs, 0), targets)

    def _crop(self, example: _Example, key: Array) -> _Example:
        """Resizes a random box, which excludes up to `augment.crop` of the area, to full size."""
        config, (image, targets) = self.config.augment, example
        samples = jax.random.uniform(key, (4,))
        area = 1 - config.crop * samples[0]
        # The aspect ratio is limited so that a large box still fits inside the image.
        max_log_aspect = jnp.minimum(math.log(config.crop_aspect), -jnp.log(area))
        log_aspect = (2 * samples[1] - 1) * max_log_aspect
        sides = jnp.sqrt(area * jnp.exp(jnp.stack([log_aspect, -log_aspect])))
        corner = samples[2:] * (1 - sides) * jnp.array(image.shape[:2])
        image = image.astype(jnp.float32)
        image = jax.image.scale_and_translate(
            image, image.shape, (0, 1), 1 / sides, -corner / sides, "linear", antialias=False
        )
        if self.data.has_dense_targets:
            # The nearest target, since interpolation would invent labels and spread NaNs.
            for axis in (0, 1):
                centers = corner[axis] + sides[axis] * (jnp.arange(image.shape[axis]) + 0.5)
                targets = jnp.take(targets, centers.astype(jnp.int32), axis, mode="clip")
        return _Example(image, targets)

    def _jitter_colors(self, example: _Example, key: Array) -> _Example:
        """Scales saturation, contrast and brightness, each by a factor within 1 ± the strength."""
        strength, scaling = self.config.augment.colour_jitter, self.data.input_scaling
        saturation, contrast, brightness = jax.random.uniform(
            key, (3,), minval=1 - strength, maxval=1 + strength
        )
        image = scaling.invert(example.inputs) if scaling else example.inputs
        color, alpha = image[..., :3].astype(jnp.float32), image[..., 3:]
        gray = color.mean(-1, keepdims=True)
        color = gray + saturation * (color - gray)
        color = gray.mean() + contrast * (color - gray.mean())
        image = jnp.concatenate([(brightness * color).clip(0, 255), alpha], axis=-1)
        return example._replace(inputs=self.data.prepare_inputs(image))

    def _rotate_vectors(self, example: _Example, key: Array) -> _Example:
        """Rotates every vector by r, and a sensor-to-world target q to q r*."""
        rotation, (inputs, targets) = ops.random_rotations(key, ()), example
        matrix = ops.to_rotation_matrix(rotation)
        vectors = jnp.matmul(inputs.reshape(-1, 3), matrix.T, precision="highest")
        if self.target_kind is TargetKind.ROTATION:
            targets = ops.hamilton_product(targets, ops.conjugate(rotation))
        return _Example(vectors.reshape(inputs.shape), targets)

    def _scale_amplitude(self, example: _Example, key: Array) -> _Example:
        strength = self.config.augment.scale
        factor = jax.random.uniform(key, minval=1 - strength, maxval=1 + strength)
        return example._replace(inputs=factor * example.inputs)

    def _add_noise(self, example: _Example, key: Array) -> _Example:
        noise = self.config.augment.noise * jax.random.normal(key, example.inputs.shape)
        return example._replace(inputs=example.inputs + noise)
