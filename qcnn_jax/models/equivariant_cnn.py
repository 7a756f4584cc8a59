"""A network for signals of 3-D vectors, whose output is invariant or equivariant to rotations."""

import math
from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array, lax

from qcnn_jax import nn, ops
from qcnn_jax.errors import UserError
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.models.outputs import OutputSpec

# In quaternions. Each convolution halves the length, so the later ones can be wider.
_FIRST_FEATURES = 8
_CONV_FEATURES = (12, 16)
_DENSE_FEATURES = (32, 32)
_REAL_WIDTHS = (64, 80)
# The smallest amplitude that the encoder resolves, relative to that of the training set.
_MIN_AMPLITUDE = 1e-3


def _normalize_amplitude(vectors: Array) -> tuple[Array, Array]:
    """Divides (batch, length, n, 3) by its root mean square, and returns that as a logarithm."""
    mean_square = jnp.square(vectors).sum((1, 3), keepdims=True) / vectors.shape[1]
    mean_square += _MIN_AMPLITUDE**2
    return vectors * lax.rsqrt(mean_square), jnp.log(mean_square) / 2


def _encode_signal(vectors: Array) -> tuple[Array, Array]:
    """Encodes (batch, length, n, 3) as a sequence (batch, length, 8n) and a summary (batch, 12n).

    A constant such as gravity can be hundreds of times the variation around it. So the sequence
    has the deviations from the mean and the first differences, each at unit amplitude. The summary
    has the direction of the mean, and the logarithms of all three amplitudes.
    """
    batch_size, length = vectors.shape[:2]
    mean = vectors.mean(1, keepdims=True)
    variations = [vectors - mean, jnp.diff(vectors, axis=1, prepend=vectors[:, :1])]
    sequence, variation_amplitudes = _normalize_amplitude(jnp.concatenate(variations, axis=2))
    directions, mean_amplitudes = _normalize_amplitude(mean)
    summary = [
        jnp.concatenate([mean_amplitudes, directions], axis=-1),
        jnp.pad(variation_amplitudes, [(0, 0), (0, 0), (0, 0), (0, 3)]),
    ]
    return (
        ops.encode_vectors(sequence.reshape(batch_size, length, -1)),
        jnp.concatenate(summary, axis=2).reshape(batch_size, -1),
    )


class EquivariantCNN(linen.Module):
    """Equivariant layers, each followed by a norm, a Hamilton product and a gate.

    Invariant outputs take three such convolutions, then two real convolutions of the invariants.
    Vector outputs take one convolution, the mean over time and two dense layers. They are in the
    sensor's coordinates at the central sample.
    """

    layers: LayerFactory
    outputs: OutputSpec
    kernel_size: int

    def __post_init__(self) -> None:
        if not self.layers.vectors:
            raise UserError(
                "model.name=equivariant_cnn needs every three adjacent channels to be a 3-D "
                "vector, but data.vectors=False. If they are, set data.vectors=True."
            )
        if self.outputs.is_dense:
            raise UserError(
                "model.name=equivariant_cnn has one output per example, but the targets have one "
                "per position."
            )
        super().__post_init__()

    @linen.compact
    def __call__(self, signals: Array, *, train: bool = False) -> Array:
        """Maps (batch, length, 3n) to (batch, outputs.count)."""
        vectors = signals.reshape(*signals.shape[:2], -1, 3)
        if self.outputs.is_vector:
            vectors = self._align_to_center(vectors)
        x, summary = _encode_signal(vectors)
        summary = self._normalize(summary, train, use_scale=False, use_bias=False)
        x = self._normalize(self._convolve(x, _FIRST_FEATURES), train)
        # This product splits each feature into components along and across the mean directions.
        factors = nn.EquivariantDense(x.shape[-1])(summary)
        x = nn.HamiltonProduct()(x, jnp.broadcast_to(factors[:, None], x.shape))
        compute = self._compute_vectors if self.outputs.is_vector else self._compute_invariants
        return compute(x, summary, train)

    def _align_to_center(self, vectors: Array) -> Array:
        """Rotates each sample's vectors into the sensor's coordinates at the central sample.

        The angular velocity is a learned combination of the vectors, so training finds a
        gyroscope among them, and its unit.
        """
        _, length, count, _ = vectors.shape
        # In turns per window, which keeps the optimizer's step size suitable at any length.
        weights = self.param("velocity_scale", linen.initializers.zeros_init(), (count,))
        velocity = (vectors * weights.reshape(1, 1, count, 1)).sum(2) * (2 * math.pi / length)
        orientations = ops.integrate_angular_velocity(velocity)
        center = orientations[:, length // 2, None]
        rotations = ops.hamilton_product(ops.conjugate(center), orientations)
        return ops.rotate(rotations[:, :, None], vectors)

    def _compute_invariants(self, x: Array, summary: Array, train: bool) -> Array:
        for count in _CONV_FEATURES:
            x = self._convolve(nn.EquivariantGate()(x), count)
            x = nn.HamiltonProduct()(self._normalize(x, train))
        x = self._normalize(ops.invariant_readout(x), train, nn.BatchNorm)
        for index, width in enumerate(_REAL_WIDTHS):
            x = nn.Conv(self._scale_width(width), self.kernel_size, strides=2, use_bias=False)(x)
            if index == 0:
                x += nn.Dense(x.shape[-1], use_bias=False)(summary[:, None, ::4])
            x = linen.relu(self._normalize(x, train, nn.BatchNorm))
        return nn.Dense(self.outputs.count, name="head")(x.mean(1))

    def _compute_vectors(self, x: Array, summary: Array, train: bool) -> Array:
        x = jnp.concatenate([nn.EquivariantGate()(x).mean(1), summary], axis=-1)
        for count in _DENSE_FEATURES:
            x = nn.EquivariantDense(4 * self._scale_width(count), use_bias=False)(x)
            x = nn.EquivariantGate()(nn.HamiltonProduct()(self._normalize(x, train)))
        return nn.VectorReadout(self.outputs.count, name="head")(x)

    def _convolve(self, x: Array, count: int) -> Array:
        features = 4 * self._scale_width(count)
        return nn.EquivariantConv(features, self.kernel_size, strides=2, use_bias=False)(x)

    def _normalize(
        self, x: Array, train: bool, layer_type: Any = nn.EquivariantBatchNorm, **options: Any
    ) -> Array:
        return layer_type(not train, momentum=0.9, axis_name=self.layers.axis_name, **options)(x)

    def _scale_width(self, width: int) -> int:
        return self.layers.real.round_up_channels(width * self.layers.width)
