"""Operations that commute with the rotation `q -> r q r*` of every quaternion feature.

That rotation keeps a feature's scalar part `s` and rotates its vector part `v`. The functions take
adjacent channels (..., 4n), but compute on contiguous planes of r, i, j and k, which vectorize
well. Under `jit`, XLA cancels the conversions between consecutive functions.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qcnn_jax.ops.arrays import promote_to_float, promote_to_float32
from qcnn_jax.ops.convolution import conv
from qcnn_jax.ops.convolution.geometry import Padding, PerAxis, resolve_geometry
from qcnn_jax.ops.normalization import compute_channel_moments
from qcnn_jax.ops.products import Product, validate_kernel
from qcnn_jax.ops.quaternions import multiply_components, reshape_to_quaternions
from qcnn_jax.ops.rotations import from_rotation_matrix, orthonormalize_frame
from qcnn_jax.ops.sharding import broadcast_like, map_batch_shards


def _split_parts(x: Array) -> tuple[Array, Array]:
    """(..., 4n) -> the scalar parts (..., n) and the vector parts (3, ..., n)."""
    planes = jnp.moveaxis(reshape_to_quaternions(promote_to_float(x)), -1, 0)
    scalars, vectors = jnp.split(planes, [1])
    return scalars.squeeze(0), vectors


def _interleave_planes(planes: Array) -> Array:
    """(k, ..., n) -> (..., k n)."""
    return jnp.moveaxis(planes, 0, -1).reshape(*planes.shape[1:-1], len(planes) * planes.shape[-1])


def _merge_parts(scalars: Array, vectors: Array) -> Array:
    return _interleave_planes(jnp.concatenate([scalars[None], vectors]))


def _compute_squared_norms(vectors: Array) -> Array:
    i, j, k = jnp.unstack(vectors)
    return i * i + j * j + k * k


def _compute_safe_sqrt(squares: Array) -> Array:
    """Returns the square root, with a gradient of zero at zero."""
    is_zero = squares < jnp.finfo(squares.dtype).tiny
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares)))


def _add_bias(scalars: Array, bias: Array | None) -> Array:
    return scalars if bias is None else scalars + broadcast_like(bias, scalars)


@jax.jit
def encode_vectors(x: Array) -> Array:
    """Encodes each 3-D vector `v` as the quaternion feature `(|v|, v)`.

    Args:
        x: Input of shape `(..., 3n)`, in which every three adjacent channels are a vector.

    Returns:
        An array of shape `(..., 4n)`.

    Examples:
        >>> ops.encode_vectors(jnp.array([3.0, 0.0, 4.0])).tolist()
        [5.0, 3.0, 0.0, 4.0]
    """
    if x.ndim == 0 or x.shape[-1] % 3:
        raise ValueError(
            f"A vector is 3 channels, so the last axis must be a multiple of 3, got {x.shape}."
        )
    vectors = jnp.moveaxis(promote_to_float(x).reshape(*x.shape[:-1], x.shape[-1] // 3, 3), -1, 0)
    return _merge_parts(_compute_safe_sqrt(_compute_squared_norms(vectors)), vectors)


@partial(jax.jit, static_argnames="precision")
def equivariant_dense(
    x: Array, kernel: Array, bias: Array | None = None, *, precision: lax.PrecisionLike = None
) -> Array:
    """Applies one real matrix to the scalar parts, and another to each of i, j and k.

    Every linear map that commutes with all rotations has this form.

    Args:
        x: Input of shape `(..., 4I)`.
        kernel: The matrices for the scalar and for the vector parts, of shape `(2, I, O)`.
        bias: Added to the scalar parts, of shape `(O,)`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., 4O)`.

    Examples:
        >>> kernel = jnp.array([2.0, -1.0]).reshape(2, 1, 1)
        >>> ops.equivariant_dense(jnp.array([1.0, 2.0, 3.0, 4.0]), kernel).tolist()
        [2.0, -2.0, -3.0, -4.0]
    """
    scalars, vectors = _split_parts(x)
    if kernel.shape[:-1] != (2, scalars.shape[-1]):
        raise ValueError(
            f"kernel must have shape (2, {scalars.shape[-1]}, out) for x of shape {x.shape}, got "
            f"{kernel.shape}."
        )
    scalar_kernel, vector_kernel = jnp.unstack(kernel)
    scalars = _add_bias(jnp.matmul(scalars, scalar_kernel, precision=precision), bias)
    return _merge_parts(scalars, jnp.matmul(vectors, vector_kernel, precision=precision))


def equivariant_conv(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Convolves the scalar parts with one real kernel, and each of i, j and k with another.

    It commutes with rotations of the features, not of the spatial axes.

    Args:
        x: Input of shape `(batch, *spatial, 4I)`.
        kernel: The kernels for the scalar and for the vector parts, of shape
            `(2, *kernel_size, I / groups, O)`.
        bias: Added to the scalar parts, of shape `(O,)`.
        strides: Step between windows.
        padding: As in `conv`.
        dilation: Step between the taps of the kernel.
        input_dilation: Step between the elements of `x`.
        groups: Number of groups of whole features.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 4O)`.

    Examples:
        >>> ops.equivariant_conv(jnp.ones((1, 10, 8)), jnp.ones((2, 3, 2, 5)), strides=2).shape
        (1, 5, 20)
    """
    # The geometry is a hashable form of the options.
    geometry = resolve_geometry(
        reshape_to_quaternions(x).shape[:-1],
        validate_kernel(kernel, 2, "An equivariant").shape[1:],
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
    )
    return map_batch_shards(
        _convolve_parts,
        (x,),
        (kernel, bias),
        strides=geometry.strides,
        padding=geometry.padding,
        dilation=geometry.dilation,
        input_dilation=geometry.input_dilation,
        groups=groups,
        precision=precision,
    )


def _convolve_parts(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
    scalars, vectors = _split_parts(x)
    scalar_kernel, vector_kernel = jnp.unstack(kernel)
    scalars = _add_bias(conv(scalars, scalar_kernel, **options), bias)
    # The planes of i, j and k are three times the batch.
    vectors = conv(vectors.reshape(3 * len(x), *vectors.shape[2:]), vector_kernel, **options)
    return _merge_parts(scalars, vectors.reshape(3, *scalars.shape))


class _EquivariantProduct(Product):
    """Skips the zeros that are three quarters of the real kernel, and takes the scalar bias."""

    dense = staticmethod(equivariant_dense)  # type: ignore[assignment]
    conv = staticmethod(equivariant_conv)  # type: ignore[assignment]


EQUIVARIANT = _EquivariantProduct.from_rule(
    np.array([np.diag([1, 0, 0, 0]), np.diag([0, 1, 1, 1])]), "An equivariant"
)


@jax.jit
def multiply_features(x: Array, y: Array) -> Array:
    """Computes the Hamilton product of each feature of `x` with the same feature of `y`.

    Args:
        x: Left factors `(s, v)`, of shape `(..., 4n)`.
        y: Right factors `(t, w)`, of the same shape.

    Returns:
        `(s t - v·w, s w + t v + cross(v, w))`, of the same shape.

    Examples:
        >>> one, i, j, k = jnp.eye(4)
        >>> ops.multiply_features(jnp.hstack([i, one]), jnp.hstack([j, i])).tolist()
        [0.0, 0.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.0]
    """
    if x.shape != y.shape:
        raise ValueError(f"x and y must have the same shape, got {x.shape} and {y.shape}.")
    left, right = ([s, *jnp.unstack(v)] for s, v in map(_split_parts, (x, y)))
    scalars, *vectors = multiply_components(left, right)
    return _merge_parts(scalars, jnp.stack(vectors))


@partial(jax.jit, static_argnames="precision")
def equivariant_gate(
    x: Array, kernel: Array, bias: Array | None = None, *, precision: lax.PrecisionLike = None
) -> Array:
    """Activates each feature `(s, v)` by a learned function `z` of all the features' invariants.

    Args:
        x: Input of shape `(..., 4n)`.
        kernel: Weights of shape `(2n, n)`, for `z = invariant_readout(x) @ kernel + bias`.
        bias: Biases of shape `(n,)`.
        precision: As in `jax.lax`.

    Returns:
        `(relu(z), sigmoid(z) v / sqrt(1 + |v|²))`, with the shape of `x`. Bounded vectors keep a
        stack of Hamilton products from overflowing.
    """
    scalars, vectors = _split_parts(x)
    count = scalars.shape[-1]
    if kernel.shape != (2 * count, count):
        raise ValueError(
            f"kernel must have shape {2 * count, count} for x of shape {x.shape}, got "
            f"{kernel.shape}."
        )
    squares = _compute_squared_norms(vectors)
    invariants = jnp.concatenate([scalars, _compute_safe_sqrt(squares)], axis=-1)
    logits = _add_bias(jnp.matmul(invariants, kernel, precision=precision), bias)
    factors = jax.nn.sigmoid(logits) * lax.rsqrt(1 + squares)
    return _merge_parts(jax.nn.relu(logits), vectors * factors[None])


def equivariant_moments(x: Array, axis_name: Any = None) -> tuple[Array, Array]:
    """Computes the rotation-invariant statistics of each feature, for `equivariant_standardize`.

    Args:
        x: Input of shape `(..., 4n)`. The statistics span all the leading axes.
        axis_name: A mapped axis that the statistics also span.

    Returns:
        The means of the scalar parts, of shape `(n,)`, and variances of shape `(2, n)`: those of
        the scalar parts, and the mean squares of the vector parts' components.
    """
    scalars, vectors = _split_parts(promote_to_float32(x))
    mean, variance = compute_channel_moments(scalars, axis_name)
    mean_square, _ = compute_channel_moments(_compute_squared_norms(vectors), axis_name)
    return mean, jnp.stack([variance, mean_square / 3])


def equivariant_standardize(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
) -> Array:
    """Standardizes the scalar parts, and scales each vector part without centering it.

    Args:
        x: Input of shape `(..., 4n)`.
        mean: Means of the scalar parts, of shape `(n,)`.
        variance: Variances of the scalar and of the vector parts, of shape `(2, n)`.
        scale: Factors of the scalar and of the vector parts, of shape `(2, n)`.
        bias: Added to the scalar parts, of shape `(n,)`.
        epsilon: Added to `variance`.

    Returns:
        `scale (s - mean, v) / sqrt(variance + epsilon) + (bias, 0)`, with the shape of `x`.

    Examples:
        >>> x = 5 * jax.random.normal(jax.random.key(0), (100, 8)) + 2
        >>> y = ops.equivariant_standardize(x, *ops.equivariant_moments(x))
        >>> bool(jnp.allclose(ops.equivariant_moments(y)[1], 1, atol=1e-3))
        True
    """
    scalars, vectors = _split_parts(x)
    factors = lax.rsqrt(promote_to_float(variance) + epsilon)
    scalar_factor, vector_factor = jnp.unstack(factors if scale is None else factors * scale)
    scalars = (scalars - broadcast_like(mean, scalars)) * broadcast_like(scalar_factor, scalars)
    return _merge_parts(_add_bias(scalars, bias), vectors * broadcast_like(vector_factor, vectors))


@jax.jit
def invariant_readout(x: Array) -> Array:
    """Returns the values of each feature `(s, v)` that no rotation changes.

    Args:
        x: Input of shape `(..., 4n)`.

    Returns:
        All `s` and then all `|v|`, of shape `(..., 2n)`. The gradient of `|v|` at zero is zero.

    Examples:
        >>> ops.invariant_readout(jnp.array([-1.0, 3.0, 0.0, 4.0])).tolist()
        [-1.0, 5.0]
    """
    scalars, vectors = _split_parts(x)
    return jnp.concatenate([scalars, _compute_safe_sqrt(_compute_squared_norms(vectors))], axis=-1)


@partial(jax.jit, static_argnames="precision")
def vector_readout(x: Array, kernel: Array, *, precision: lax.PrecisionLike = None) -> Array:
    """Combines the vector parts linearly into 3-D vectors that rotate with the input.

    Args:
        x: Input of shape `(..., 4I)`.
        kernel: Weights of shape `(I, O)`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., 3O)`, in which every three adjacent channels are a vector.

    Examples:
        >>> ops.vector_readout(jnp.array([9.0, 1.0, 2.0, 3.0]), jnp.array([[1.0, 2.0]])).tolist()
        [1.0, 2.0, 3.0, 2.0, 4.0, 6.0]
    """
    _, vectors = _split_parts(x)
    if kernel.shape[:-1] != vectors.shape[-1:]:
        raise ValueError(
            f"kernel must have shape ({vectors.shape[-1]}, out) for x of shape {x.shape}, got "
            f"{kernel.shape}."
        )
    return _interleave_planes(jnp.matmul(vectors, kernel, precision=precision))


@partial(jax.jit, static_argnames="precision")
def rotation_readout(x: Array, kernel: Array, *, precision: lax.PrecisionLike = None) -> Array:
    """Predicts the rotation from the input's coordinates to a fixed frame.

    Two vectors of `vector_readout` become the first two rows of its matrix, by
    `orthonormalize_frame`. So rotating the input by `r` changes the result `q` to `±q r*`, unless
    those vectors are parallel.

    Args:
        x: Input of shape `(..., 4I)`.
        kernel: Weights of shape `(I, 2)`.
        precision: As in `jax.lax`.

    Returns:
        Unit quaternions of shape `(..., 4)`.
    """
    if kernel.shape[1:] != (2,):
        raise ValueError(f"kernel must have shape (in, 2), got {kernel.shape}.")
    vectors = vector_readout(x, kernel, precision=precision)
    return from_rotation_matrix(orthonormalize_frame(vectors.reshape(*x.shape[:-1], 2, 3)))
