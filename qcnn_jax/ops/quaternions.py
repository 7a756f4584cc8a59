"""Arithmetic on quaternions of shape (..., 4), whose components are (r, i, j, k).

Zero is a common value after ReLU or padding. Wherever a formula divides by a norm, the branch that
is not selected gets a safe argument, which keeps derivatives of any order finite.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qcnn_jax.ops.arrays import convert_to_array, promote_to_float


def multiply_components(p: Iterable[Array], q: Iterable[Array]) -> list[Array]:
    """Returns the components (r, i, j, k) of the Hamilton product, from those of its factors."""
    a, b, c, d = p
    r, i, j, k = q
    return [
        a * r - b * i - c * j - d * k,
        a * i + b * r + c * k - d * j,
        a * j - b * k + c * r + d * i,
        a * k + b * j - c * i + d * r,
    ]


# Entry [m, n] is the product of the basis elements m and n.
MULTIPLICATION_TABLE = np.array(
    [[multiply_components(m, n) for n in np.eye(4)] for m in np.eye(4)], int
)


def validate_quaternions(q: Array) -> Array:
    """Returns `q` in a float dtype. Raises `ValueError` unless its last axis has size 4."""
    if q.shape[-1:] != (4,):
        raise ValueError(f"Quaternions need a last axis of 4, got shape {q.shape}.")
    return promote_to_float(q)


def reshape_to_quaternions(x: Array) -> Array:
    """Groups adjacent channels into quaternions: (..., 4n) -> (..., n, 4)."""
    if x.ndim == 0 or x.shape[-1] % 4:
        raise ValueError(
            f"A quaternion is 4 channels, so the last axis must be a multiple of 4, got {x.shape}."
        )
    return x.reshape(*x.shape[:-1], x.shape[-1] // 4, 4)


def decompose_polar(x: Array) -> tuple[Array, Array]:
    """Returns each vector's norm (..., 1) and direction. At zero, values and gradients are 0."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    # Scaled first, so that the squares neither overflow nor underflow.
    max_abs = lax.stop_gradient(abs(x).max(-1, keepdims=True))
    is_zero = max_abs < jnp.finfo(x.dtype).tiny
    scaled = jnp.where(is_zero, 1, x / jnp.where(is_zero, 1, max_abs))
    length = jnp.sqrt((scaled * scaled).sum(-1, keepdims=True))
    return jnp.where(is_zero, 0, max_abs * length), jnp.where(is_zero, 0, scaled / length)


@jax.jit
def hamilton_product(p: Array, q: Array) -> Array:
    """Multiplies quaternions by Hamilton's rules, `i² = j² = k² = ijk = -1`.

    Args:
        p: Left factors of shape `(..., 4)`.
        q: Right factors of shape `(..., 4)`. The leading axes broadcast with those of `p`.

    Returns:
        `p q`, of shape `(..., 4)`.

    Examples:
        >>> one, i, j, k = jnp.eye(4)
        >>> ops.hamilton_product(i, j).tolist()
        [0.0, 0.0, 0.0, 1.0]
    """
    p, q = validate_quaternions(p), validate_quaternions(q)
    # Each component of the product broadcasts on its own, which preserves sharding.
    rank = max(p.ndim, q.ndim)
    p, q = (jnp.moveaxis(lax.broadcast_to_rank(factor, rank), -1, 0) for factor in (p, q))
    return jnp.stack(multiply_components(p, q), axis=-1)


@jax.jit
def conjugate(q: Array) -> Array:
    """Negates the vector part of each quaternion.

    Args:
        q: Quaternions of shape `(..., 4)`.

    Returns:
        `q* = (r, -i, -j, -k)`, of shape `(..., 4)`.
    """
    q = validate_quaternions(q)
    return jnp.concatenate([q[..., :1], -q[..., 1:]], axis=-1)


@jax.jit
def norm(q: Array) -> Array:
    """Computes the norm of each quaternion, without overflow or underflow.

    Args:
        q: Quaternions of shape `(..., 4)`.

    Returns:
        `|q| = sqrt(r² + i² + j² + k²)`, of shape `(...)`. Its gradient at zero is zero.

    Examples:
        >>> float(ops.norm(jnp.array([0.0, 3.0, 0.0, 4.0])))
        5.0
    """
    length, _ = decompose_polar(validate_quaternions(q))
    return length[..., 0]


@jax.jit
def normalize(q: Array) -> Array:
    """Scales each quaternion to unit norm.

    Args:
        q: Quaternions of shape `(..., 4)`.

    Returns:
        `q / |q|`, of shape `(..., 4)`. At zero, the result and its gradient are zero.
    """
    _, unit = decompose_polar(validate_quaternions(q))
    return unit


@jax.jit
def inverse(q: Array) -> Array:
    """Computes the multiplicative inverse of each quaternion.

    Args:
        q: Quaternions of shape `(..., 4)`.

    Returns:
        `q* / |q|²`, of shape `(..., 4)`. Zero is a pole, and gives NaN.
    """
    length, unit = decompose_polar(conjugate(q))
    return unit / length


def _get_series_threshold(dtype: jnp.dtype) -> float:
    """Returns the angle below which three terms of a Taylor series are exact to rounding."""
    return float(jnp.finfo(dtype).eps) ** (1 / 6)


@jax.jit
def exp(q: Array) -> Array:
    """Computes the exponential of each quaternion.

    Args:
        q: Quaternions `r + v` of shape `(..., 4)`, where `v` is the vector part.

    Returns:
        `e^r (cos |v| + v sin |v| / |v|)`, of shape `(..., 4)`.
    """
    q = validate_quaternions(q)
    r, v = q[..., :1], q[..., 1:]
    angle, axis = decompose_polar(v)
    use_series = angle < _get_series_threshold(angle.dtype)
    small_v = jnp.where(use_series, v, 0)
    t = (small_v * small_v).sum(-1, keepdims=True)
    cos = jnp.where(use_series, 1 - t / 2 + t * t / 24, jnp.cos(angle))
    sin = jnp.where(use_series, small_v * (1 - t / 6 + t * t / 120), axis * jnp.sin(angle))
    return jnp.exp(r) * jnp.concatenate([cos, sin], axis=-1)


@jax.jit
def log(q: Array) -> Array:
    """Computes the principal logarithm of each quaternion, which inverts `exp`.

    Args:
        q: Quaternions `r + v` of shape `(..., 4)`, where `v` is the vector part.

    Returns:
        `ln |q| + atan2(|v|, r) v / |v|`, of shape `(..., 4)`. A negative real number gets the axis
        i. Zero is a pole, and gives a real part of minus infinity.
    """
    length, unit = decompose_polar(validate_quaternions(q))
    r, v = unit[..., :1], unit[..., 1:]
    sin, axis = decompose_polar(v)
    use_series = (sin < _get_series_threshold(sin.dtype)) & (r >= 0)
    t = (v * v).sum(-1, keepdims=True)
    axis = jnp.concatenate([jnp.where(sin == 0, 1, axis[..., :1]), axis[..., 1:]], axis=-1)
    closed_form = axis * jnp.arctan2(sin, jnp.where(use_series, 1, r))
    vector = jnp.where(use_series, v * (1 + t / 6 + 3 * t * t / 40), closed_form)
    return jnp.concatenate([jnp.log(length), vector], axis=-1)


@jax.jit
def rotate(q: Array, vector: Array) -> Array:
    """Rotates 3-D vectors by quaternions of any norm.

    Args:
        q: Quaternions of shape `(..., 4)`. Zero acts as the identity.
        vector: Vectors of shape `(..., 3)`. The leading axes broadcast with those of `q`.

    Returns:
        `u vector u*` for `u = q / |q|`, of shape `(..., 3)`.

    Examples:
        >>> half_turn_about_z = jnp.array([0.0, 0.0, 0.0, 1.0])
        >>> ops.rotate(half_turn_about_z, jnp.array([1.0, 2.0, 3.0])).tolist()
        [-1.0, -2.0, 3.0]
    """
    if vector.shape[-1:] != (3,):
        raise ValueError(f"vector needs a last axis of 3, got shape {vector.shape}.")
    unit = normalize(q)
    r, axis, vector = jnp.broadcast_arrays(unit[..., :1], unit[..., 1:], promote_to_float(vector))
    cross = 2 * jnp.cross(axis, vector)
    return vector + r * cross + jnp.cross(axis, cross)


def to_blocks(x: Any, axis: int = -1, *, size: int = 4) -> Array:
    """Reorders adjacent quaternions into four blocks: all r, all i, all j, all k.

    Args:
        x: An array or a PyTorch CPU tensor, with a multiple of `size` channels on `axis`.
        axis: The channel axis.
        size: Number of components per feature, and so of blocks.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> ops.to_blocks(jnp.arange(8)).tolist()
        [0, 4, 1, 5, 2, 6, 3, 7]
    """
    return _transpose_channels(convert_to_array(x), axis, size, is_blocked=False)


def from_blocks(x: Any, axis: int = -1, *, size: int = 4) -> Array:
    """Reorders four blocks of channels into adjacent quaternions. This inverts `to_blocks`.

    Args:
        x: An array or a PyTorch CPU tensor, with a multiple of `size` channels on `axis`.
        axis: The channel axis.
        size: Number of components per feature, and so of blocks.

    Returns:
        An array with the shape and dtype of `x`.
    """
    return _transpose_channels(convert_to_array(x), axis, size, is_blocked=True)


def _transpose_channels(x: Array, axis: int, size: int, *, is_blocked: bool) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    if size < 1 or x.shape[-1] % size:
        raise ValueError(
            f"The length of axis {axis} must be a multiple of {size}, got {x.shape[-1]}."
        )
    count = x.shape[-1] // size
    matrix_shape = (size, count) if is_blocked else (count, size)
    transposed = x.reshape(*x.shape[:-1], *matrix_shape).swapaxes(-1, -2)
    return jnp.moveaxis(transposed.reshape(x.shape), -1, axis)
