"""Activations of each quaternion's magnitude, and quadratic activations with learned weights."""

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array

from qcnn_jax import ops
from qcnn_jax.nn.initializers import nearly_linear
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.quaternions import reshape_to_quaternions


class ModReLU(nn.Module):
    """Computes `relu(|q| + bias) q / |q|` by `ops.mod_relu`, with a learned bias per quaternion.

    Attributes:
        bias_init: Initializer of the bias, of shape `(n,)`. Zeros make the layer the identity.
        param_dtype: The dtype of the bias.
    """

    bias_init: Initializer = nn.initializers.zeros_init()
    param_dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the activation.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            An array with the shape of `x`.
        """
        count = reshape_to_quaternions(x).shape[-2]
        bias = self.param("bias", self.bias_init, (count,), self.param_dtype)
        return ops.mod_relu(x, bias.astype(jnp.result_type(x, float)))


class Magnitude(nn.Module):
    """Maps each quaternion to its norm by `ops.magnitude`, for example before a real head.

    It maps `(..., 4n)` to `(..., n)`, and has no attributes or parameters.
    """

    def __call__(self, x: Array) -> Array:
        """Computes the norms.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            An array of shape `(..., n)`.
        """
        return ops.magnitude(x)


class _Quadratic(nn.Module):
    """The fields and the parameter of both quadratic activations."""

    per_neuron: bool = False
    coefficient_init: Initializer = nearly_linear()
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32

    def _apply_quadratic(
        self, x: Array, neuron_shape: tuple[int, ...], *, axis: int = -1, adjacent: bool = False
    ) -> Array:
        shape = (*neuron_shape, 6) if self.per_neuron else (6,)
        coefficients = self.param("coefficients", self.coefficient_init, shape, self.param_dtype)
        x, coefficients = promote_dtype(promote_to_float(x), coefficients, dtype=self.dtype)
        return ops.quadratic(x, coefficients, axis=axis, adjacent=adjacent)


# Flax derives layer names from the class names below, so they are part of the checkpoint format.
class DenseQuadratic(_Quadratic):
    """Applies `ops.quadratic` with learned coefficients to channels m and m + n / 2.

    Attributes:
        per_neuron: Whether each output has its own six coefficients, rather than the layer.
        coefficient_init: Initializer of the parameter `coefficients`.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the coefficients.

    Examples:
        >>> y, _ = nn.DenseQuadratic().init_with_output(jax.random.key(0), jnp.ones((5, 64)))
        >>> y.shape
        (5, 32)
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the activation.

        Args:
            x: Input of shape `(..., n)`, where n is even.

        Returns:
            An array of shape `(..., n / 2)`.
        """
        return self._apply_quadratic(x, (x.shape[-1] // 2,))


class ConvQuadratic(_Quadratic):
    """Applies `ops.quadratic` with learned coefficients to pairs of columns or of channels.

    Attributes:
        per_neuron: Whether each output position has its own six coefficients, which its channels
            share. With `pairing="channels"`, each output channel has its own instead.
        coefficient_init: Initializer of the parameter `coefficients`.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the coefficients.
        pairing: `"columns"` pairs columns 2m and 2m + 1. `"channels"` pairs as `DenseQuadratic`.
    """

    pairing: str = "columns"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the activation.

        Args:
            x: Input of shape `(..., height, width, channels)`.

        Returns:
            An array with half the width, or half the channels.
        """
        *_, height, width, channels = x.shape
        if self.pairing == "channels":
            return self._apply_quadratic(x, (channels // 2,))
        if self.pairing != "columns":
            raise ValueError(f'pairing must be "columns" or "channels", got {self.pairing!r}.')
        return self._apply_quadratic(x, (height, width // 2, 1), axis=-2, adjacent=True)
