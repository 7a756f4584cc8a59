"""Rotations of 3-D space, as quaternions (..., 4) and as matrices (..., 3, 3).

As in `rotate`, a quaternion may have any norm, q and -q are one rotation, and zero is the identity.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from qcnn_jax.ops.arrays import promote_to_float, promote_to_float32
from qcnn_jax.ops.quaternions import (
    conjugate,
    decompose_polar,
    exp,
    hamilton_product,
    log,
    norm,
    normalize,
    rotate,
    validate_quaternions,
)

# Two directions are parallel if the sine of their angle is below this many machine epsilons.
_PARALLEL_TOLERANCE = 16


def _normalize_or_first_axis(x: Array) -> Array:
    """Returns the direction of each vector, or (1, 0, ...) for a zero vector."""
    length, unit = decompose_polar(x)
    return jnp.concatenate([jnp.where(length == 0, 1, unit[..., :1]), unit[..., 1:]], axis=-1)


def _normalize_rotations(*quaternions: Array) -> Sequence[Array]:
    """Returns unit quaternions, broadcast to one shape."""
    units = (_normalize_or_first_axis(validate_quaternions(q)) for q in quaternions)
    return jnp.broadcast_arrays(*units)


def _canonicalize_sign(q: Array) -> Array:
    """Returns whichever of q and -q has a non-negative real part."""
    return jnp.where(q[..., :1] < 0, -q, q)


def _convert_rotation_vectors(vectors: Array) -> Array:
    """Returns the unit quaternion of each rotation axis times its angle, (..., 3)."""
    return exp(jnp.concatenate([jnp.zeros_like(vectors[..., :1]), vectors / 2], axis=-1))


@jax.jit
def slerp(p: Array, q: Array, t: Array | float) -> Array:
    """Interpolates between two rotations along the shortest arc, at constant angular velocity.

    Args:
        p: The rotations at `t = 0`, of shape `(..., 4)`.
        q: The rotations at `t = 1`, of shape `(..., 4)`.
        t: Fractions of shape `(...)`, which extrapolate outside 0 to 1. The leading axes of all
            three arguments broadcast.

    Returns:
        Unit quaternions `p (p* q)^t` of shape `(..., 4)`, with the sign of `q` nearer to `p`.

    Examples:
        >>> identity, half_turn_about_z = jnp.eye(4)[0], jnp.eye(4)[3]
        >>> [round(c, 3) for c in ops.slerp(identity, half_turn_about_z, 0.5).tolist()]
        [0.707, 0.0, 0.0, 0.707]
    """
    p, q = _normalize_rotations(p, q)
    logarithm = log(_canonicalize_sign(hamilton_product(conjugate(p), q)))
    vector, t = jnp.broadcast_arrays(logarithm[..., 1:], jnp.asarray(t)[..., None])
    return hamilton_product(p, _convert_rotation_vectors(2 * vector * t))


@jax.jit
def geodesic_distance(p: Array, q: Array) -> Array:
    """Computes the angle of the rotation from `p` to `q`.

    Args:
        p: Rotations of shape `(..., 4)`.
        q: Rotations of shape `(..., 4)`. The leading axes broadcast with those of `p`.

    Returns:
        Radians from 0 to π, of shape `(...)`. The gradient is finite where `p` equals `q`.

    Examples:
        >>> quarter_turn_about_x = jnp.array([1.0, 1.0, 0.0, 0.0])
        >>> round(float(jnp.degrees(ops.geodesic_distance(jnp.eye(4)[0], quarter_turn_about_x))))
        90
    """
    p, q = _normalize_rotations(p, q)
    # In float32, the arccosine of the dot product cannot resolve angles below 0.04 degrees.
    difference, total = norm(p - q), norm(p + q)
    return 4 * jnp.arctan2(jnp.minimum(difference, total), jnp.maximum(difference, total))


@jax.jit
def to_rotation_matrix(q: Array) -> Array:
    """Converts quaternions to rotation matrices.

    Args:
        q: Rotations of shape `(..., 4)`.

    Returns:
        Matrices `m` of shape `(..., 3, 3)`, such that `m @ vector` is `rotate(q, vector)`.

    Examples:
        >>> half_turn_about_z = jnp.array([0.0, 0.0, 0.0, 1.0])
        >>> ops.to_rotation_matrix(half_turn_about_z).diagonal().tolist()
        [-1.0, -1.0, 1.0]
    """
    q = validate_quaternions(q)
    return jnp.stack([rotate(q, axis) for axis in jnp.eye(3, dtype=q.dtype)], axis=-1)


@jax.jit
def from_rotation_matrix(m: Array) -> Array:
    """Converts rotation matrices to quaternions, accurately at every angle.

    Args:
        m: Orthogonal matrices with determinant 1, of shape `(..., 3, 3)`. `orthonormalize_frame`
            makes one from the first two rows of any other matrix.

    Returns:
        Unit quaternions with a non-negative real part, of shape `(..., 4)`.

    Examples:
        >>> ops.from_rotation_matrix(jnp.diag(jnp.array([-1.0, -1.0, 1.0]))).tolist()
        [0.0, 0.0, 0.0, 1.0]
    """
    if m.shape[-2:] != (3, 3):
        raise ValueError(f"m must have shape (..., 3, 3), got {m.shape}.")
    rows = jnp.unstack(promote_to_float(m), axis=-2)
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (jnp.unstack(row, axis=-1) for row in rows)
    # This is 4 q qᵀ. Each row is a multiple of q, and the largest diagonal entry is at least 1.
    outer_product = [
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    ]
    pivot = jnp.stack([row[index] for index, row in enumerate(outer_product)]).argmax(0)
    multiple = jnp.stack([lax.select_n(pivot, *column) for column in outer_product], axis=-1)
    return _canonicalize_sign(normalize(multiple))


def random_rotations(key: Array, shape: Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Samples rotations from the uniform (Haar) distribution.

    Args:
        key: A random key.
        shape: The leading axes of the result.
        dtype: A float dtype.

    Returns:
        Unit quaternions of shape `(*shape, 4)`.

    Examples:
        >>> ops.random_rotations(jax.random.key(0), (5,)).shape
        (5, 4)
    """
    return _normalize_or_first_axis(jax.random.normal(key, (*shape, 4), dtype))


@jax.jit
def orthonormalize_frame(vectors: Array) -> Array:
    """Converts pairs of vectors to rotation matrices, by the Gram-Schmidt process.

    Unlike a quaternion, a pair of vectors is a continuous representation of a rotation, so a
    network can regress it. Rotating both vectors rotates all three rows of the result.

    Args:
        vectors: Pairs of shape `(..., 2, 3)`.

    Returns:
        Rotation matrices of shape `(..., 3, 3)`. The rows are the direction of the first vector,
        that of the second's orthogonal component, and their cross product. A coordinate axis
        replaces a vector that is zero or parallel to the first, so zeros give the identity.

    Examples:
        >>> ops.orthonormalize_frame(jnp.array([[0.0, 2.0, 0.0], [0.0, 1.0, 3.0]])).tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    if vectors.shape[-2:] != (2, 3):
        raise ValueError(f"vectors must have shape (..., 2, 3), got {vectors.shape}.")
    vectors = promote_to_float(vectors)
    first = _normalize_or_first_axis(vectors[..., 0, :])
    _, second = decompose_polar(vectors[..., 1, :])
    sine, normal = decompose_polar(jnp.cross(first, second))
    farthest_axis = jax.nn.one_hot(abs(first).argmin(-1), 3, dtype=first.dtype)
    is_parallel = sine < _PARALLEL_TOLERANCE * jnp.finfo(sine.dtype).eps
    normal = jnp.where(is_parallel, jnp.cross(first, farthest_axis), normal)
    # Cross products stay orthogonal for nearly parallel vectors, where a projection cancels.
    _, second = decompose_polar(jnp.cross(normal, first))
    return jnp.stack([first, second, jnp.cross(first, second)], axis=-2)


@jax.jit
def integrate_angular_velocity(velocity: Array) -> Array:
    """Integrates a body's angular velocity, as its gyroscope measures it, by the trapezoidal rule.

    Args:
        velocity: Radians per sample about the body's own axes, of shape `(..., length, 3)`.

    Returns:
        Unit quaternions of shape `(..., length, 4)`. Each rotates a vector from the body's
        coordinates at that sample to its coordinates at the first sample.

    Examples:
        >>> orientations = ops.integrate_angular_velocity(jnp.tile(jnp.eye(3)[2] / 10, (6, 1)))
        >>> round(float(ops.geodesic_distance(orientations[0], orientations[5])), 3)
        0.5
    """
    if velocity.ndim < 2 or velocity.shape[-1] != 3 or velocity.shape[-2] == 0:
        raise ValueError(f"velocity must have shape (..., length >= 1, 3), got {velocity.shape}.")
    velocity = jnp.moveaxis(promote_to_float32(velocity), -2, 0)
    angles = jnp.concatenate([jnp.zeros_like(velocity[:1]), (velocity[:-1] + velocity[1:]) / 2])
    steps = _convert_rotation_vectors(angles)

    def append_step(orientation: Array, step: Array) -> tuple[Array, Array]:
        orientation = hamilton_product(orientation, step)
        return orientation, orientation

    # The first step is the identity. A parallel scan would compile a product for each level.
    _, orientations = lax.scan(append_step, steps[0], steps)
    return normalize(jnp.moveaxis(orientations, 0, -2))
