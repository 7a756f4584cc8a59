"""Activations of each quaternion's magnitude, and the quadratic activation of two units."""

import jax
import jax.numpy as jnp
from jax import Array

from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.custom_derivatives import unstack_pair
from qcnn_jax.ops.quaternions import decompose_polar, norm, reshape_to_quaternions
from qcnn_jax.ops.sharding import broadcast_like


def magnitude(x: Array) -> Array:
    """Maps each quaternion of a channel axis to its norm.

    Args:
        x: Input of shape `(..., 4n)`.

    Returns:
        `|q|` for each quaternion, of shape `(..., n)`.

    Examples:
        >>> ops.magnitude(jnp.array([3.0, 0, 4, 0, 0, -1, 0, 0])).tolist()
        [5.0, 1.0]
    """
    return norm(reshape_to_quaternions(x))


@jax.jit
def mod_relu(x: Array, bias: Array) -> Array:
    """Applies modReLU (Arjovsky, Shah and Bengio, 2016), which keeps each quaternion's direction.

    Args:
        x: Input of shape `(..., 4n)`.
        bias: A scalar, or one value per quaternion, of shape `(n,)`.

    Returns:
        `relu(|q| + bias) q / |q|`, with the shape of `x`. Zero maps to zero.
    """
    length, unit = decompose_polar(reshape_to_quaternions(x))
    bias = broadcast_like(bias, length[..., 0])[..., None]
    return (jax.nn.relu(length + bias) * unit).reshape(x.shape)


def quadratic(x: Array, coefficients: Array, *, axis: int = -1, adjacent: bool = False) -> Array:
    """Applies the quadratic activation of Lorber and Koszykowski (2020) to pairs of units.

    Each pair `(u, v)` maps to `A u² + B v² + C u v + D u + E v + F`.

    Args:
        x: Input of any shape, with an even size n on `axis`.
        coefficients: A to F, of shape `(..., 6)`. The leading axes broadcast to the result.
        axis: The axis whose units are paired.
        adjacent: Whether unit 2m pairs with 2m + 1, rather than m with m + n / 2.

    Returns:
        An array with the shape of `x`, but size n / 2 on `axis`.

    Examples:
        >>> product = jnp.array([0.0, 0, 1, 0, 0, 0])
        >>> ops.quadratic(jnp.array([1.0, 2, 3, 4]), product).tolist()
        [3.0, 8.0]
    """
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for x of shape {x.shape}.")
    axis %= x.ndim
    if x.shape[axis] % 2:
        raise ValueError(f"A quadratic activation needs an even width, got {x.shape[axis]}.")
    if coefficients.shape[-1:] != (6,):
        raise ValueError(f"coefficients must have the shape (..., 6), got {coefficients.shape}.")
    pair_count = x.shape[axis] // 2
    pair_shape = (pair_count, 2) if adjacent else (2, pair_count)
    pairs = promote_to_float(x).reshape(*x.shape[:axis], *pair_shape, *x.shape[axis + 1 :])
    u, v = unstack_pair(pairs, axis + 1 if adjacent else axis)
    a, b, c, d, e, f = (broadcast_like(k, u) for k in jnp.unstack(coefficients, axis=-1))
    return (a * u + c * v + d) * u + (b * v + e) * v + f
