"""Initializers for kernels of shape `(components, *kernel_size, in, out)`, and for other weights.

The quaternion initializers draw `w = m (cos t + u sin t)`, with t uniform in (-π, π) and u a random
axis. Fans count features times taps. The gain is the output's variance for input of variance 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

__all__ = ["grey_axis", "nearly_linear", "phm_rule", "polar_glorot", "polar_he", "uniform_modulus"]

# (key, shape, fan_in, fan_out) -> the signed modulus of each weight.
type _ModulusSampler = Callable[[Array, Sequence[int], int, int], Array]


def polar_he() -> Initializer:
    """Creates the polar initializer with He's criterion (Gaudet and Maida, 2018).

    The modulus is chi-distributed with 4 degrees of freedom, and the gain is 2.

    Returns:
        An initializer for kernels of shape `(4, ..., in, out)`.

    Examples:
        >>> nn.initializers.polar_he()(jax.random.key(0), (4, 8, 16)).shape
        (4, 8, 16)
    """
    return _create_polar_initializer(
        lambda key, shape, fan_in, _: _sample_chi4(key, shape, fan_in), axis_norm_order=2
    )


def polar_glorot() -> Initializer:
    """Creates the polar initializer with Glorot's criterion (Gaudet and Maida, 2018).

    The modulus is chi-distributed with 4 degrees of freedom, and the gain is
    `2 fan_in / (fan_in + fan_out)`.

    Returns:
        An initializer for kernels of shape `(4, ..., in, out)`.
    """
    return _create_polar_initializer(
        lambda key, shape, fan_in, fan_out: _sample_chi4(key, shape, fan_in + fan_out),
        axis_norm_order=2,
    )


def uniform_modulus() -> Initializer:
    """Creates the polar initializer of the `:published` recipes.

    The modulus is uniform in `±sqrt(6 / (fan_in + fan_out))`. The axis has unit L1 norm, so the
    gain is about 0.71 times that of `polar_glorot`.

    Returns:
        An initializer for kernels of shape `(4, ..., in, out)`.
    """

    def sample_modulus(key: Array, shape: Sequence[int], fan_in: int, fan_out: int) -> Array:
        limit = math.sqrt(6 / (fan_in + fan_out))
        return jax.random.uniform(key, shape, minval=-limit, maxval=limit)

    return _create_polar_initializer(sample_modulus, axis_norm_order=1)


def grey_axis(scale: Initializer | None = None) -> Initializer:
    """Creates the initializer of grey-axis kernels, whose angles are uniform in ±π / 2.

    Args:
        scale: Initializer of the scales, which sets the gain. The default is Glorot uniform, as in
            Zhu et al. (2018).

    Returns:
        An initializer for kernels of shape `(2, ..., in, out)`.
    """
    scale_init = scale or jax.nn.initializers.glorot_uniform()

    def init(
        key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> Array:
        if len(shape) < 3 or shape[0] != 2:
            raise ValueError(f"A grey-axis kernel has shape (2, ..., in, out), got {shape}.")
        scale_key, angle_key = jax.random.split(key)
        angle = jax.random.uniform(angle_key, shape[1:], minval=-math.pi / 2, maxval=math.pi / 2)
        return jnp.stack([scale_init(scale_key, tuple(shape[1:])), angle]).astype(dtype or float)

    return init


def phm_rule() -> Initializer:
    """Creates the initializer of a PHM layer's structure constants.

    They are normal, and then normalized over the first axis, so each entry of the real kernel has
    the variance of the PHM kernel.

    Returns:
        An initializer for rules of shape `(n, n, n)`.
    """

    def init(
        key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> Array:
        rule = jax.random.normal(key, shape)
        return (rule / jnp.linalg.norm(rule, axis=0, keepdims=True)).astype(dtype or float)

    return init


def nearly_linear(curvature: float = 0.1) -> Initializer:
    """Creates the initializer that starts a quadratic activation as `(u + v) / 2 + curvature u v`.

    The mean halves the variance, as ReLU does, so He initialization keeps the variance constant at
    any depth. The product has zero mean, and avoids the saddle point of a linear initialization.

    Args:
        curvature: The coefficient of the product.

    Returns:
        An initializer for coefficients of shape `(..., 6)`.
    """

    def init(
        key: Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None
    ) -> Array:
        return jnp.broadcast_to(jnp.array([0, 0, curvature, 0.5, 0.5, 0], dtype), shape)

    return init


def scale_initializer(base_init: Initializer, factor: float) -> Initializer:
    """Returns the initializer that multiplies the values of `base_init` by `factor`."""
    return lambda key, shape, dtype=None, out_sharding=None: factor * base_init(key, shape, dtype)


def _sample_chi4(key: Array, shape: Sequence[int], fan: int) -> Array:
    return jnp.linalg.norm(jax.random.normal(key, (4, *shape)), axis=0) / math.sqrt(2 * fan)


def _create_polar_initializer(sample_modulus: _ModulusSampler, axis_norm_order: int) -> Initializer:
    def init(
        key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> Array:
        if len(shape) < 3 or shape[0] != 4:
            raise ValueError(f"A quaternion kernel has shape (4, ..., in, out), got {shape}.")
        # Flat samples compile several times faster than samples with the kernel's axes.
        count = math.prod(shape[1:])
        modulus_key, angle_key, axis_key = jax.random.split(key, 3)
        angle = jax.random.uniform(angle_key, (1, count), minval=-math.pi, maxval=math.pi)
        axis = jax.random.uniform(axis_key, (3, count), minval=-1, maxval=1)
        axis /= jnp.linalg.norm(axis, ord=axis_norm_order, axis=0, keepdims=True)
        modulus = sample_modulus(modulus_key, (1, count), count // shape[-1], count // shape[-2])
        weights = modulus * jnp.concatenate([jnp.cos(angle), axis * jnp.sin(angle)])
        return weights.reshape(shape).astype(dtype or float)

    return init
