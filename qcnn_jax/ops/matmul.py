"""The batched matrix product of every CPU algorithm, by a block matrix or by a decomposition.

A decomposition of rank R turns features of n adjacent channels into R planes, multiplies each plane
by a matrix of its own, and combines the products into features again.
"""

import functools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from qcnn_jax.ops.custom_derivatives import attach_adjoint
from qcnn_jax.ops.decompositions import Decomposition

# Writing one element to memory and reading it back takes about as long as this many multiply-adds.
MEMORY_COST = 32
# The same for an element of a plane, beside the n multiply-adds that compute it.
_PLANE_COST = 28
# XLA's product is up to 3 times slower when its contracted axis is far longer than this.
_CHUNK_SIZE = 320
_MIN_CHUNKED_ROW_COUNT = 1024


def has_full_precision(dtype: DTypeLike) -> bool:
    """Returns whether `dtype` is float32 or float64."""
    return dtype in (np.float32, np.float64)


def count_weights(block_weight_count: int, decomposition: Decomposition | None) -> int:
    """Returns the number of weights of `multiply_rows`, from the size of the block matrix."""
    if decomposition is None:
        return block_weight_count
    return block_weight_count * decomposition.rank // decomposition.size**2


def estimate_row_cost(
    in_channels: int, out_channels: int, decomposition: Decomposition | None
) -> int:
    """Estimates the time of `multiply_rows` for one row, in multiply-adds."""
    cost = count_weights(in_channels * out_channels, decomposition)
    if decomposition:
        feature_count = (in_channels + out_channels) // decomposition.size
        cost += (_PLANE_COST + decomposition.size) * decomposition.rank * feature_count
    return cost


def count_gradient_chunks(row_count: int, in_channels: int, out_channels: int) -> int:
    """Returns the number of equal chunks of rows whose weight gradients are summed."""
    # The chunks' gradients should not be larger than the operands.
    target = max(_CHUNK_SIZE, in_channels * out_channels // max(1, in_channels + out_channels))
    if row_count < max(_MIN_CHUNKED_ROW_COUNT, 2 * target) or not in_channels * out_channels:
        return 1
    sizes = [size for size in range(target // 3, 3 * target) if row_count % size == 0]
    return row_count // min(sizes, key=lambda size: abs(math.log(size / target)), default=row_count)


def combine_components(components: Array, decomposition: Decomposition) -> Array:
    """Returns the weights of each plane: (B, n, I, O) -> (B R, I, O)."""
    flattened = components.reshape(*components.shape[:2], -1)
    planes = _broadcast_factors(decomposition.weight_factors, flattened) @ flattened
    return planes.reshape(-1, *components.shape[2:])


def prepare_weights(matrices: Array, decomposition: Decomposition | None) -> Array:
    """Returns the weights of `multiply_rows`, for real or packed (B, I n, O) `matrices`."""
    if decomposition is None:
        return matrices
    components = matrices.reshape(len(matrices), -1, decomposition.size, matrices.shape[-1])
    return combine_components(components.swapaxes(1, 2), decomposition)


def multiply_rows(rows: Array, weights: Array, decomposition: Decomposition | None = None) -> Array:
    """Multiplies (B, M, I n) `rows` by (B R, I, O) `weights`, to give (B, M, O n).

    Without a `decomposition`, n and R are 1.
    """
    if decomposition is None:
        return _multiply_matrices(rows, weights)
    batch_size, row_count, _ = rows.shape
    plane_count, in_features, out_features = weights.shape
    inputs, outputs = decomposition.input_factors, decomposition.output_factors
    split = attach_adjoint(partial(_split_features, inputs), partial(_merge_planes, inputs))
    merge = attach_adjoint(partial(_merge_planes, outputs), partial(_split_features, outputs))
    # With a batch axis of size 1, XLA would transpose the gradient's planes in a separate pass.
    batch_shape = (batch_size,) if batch_size > 1 else ()
    planes = split(rows.reshape(*batch_shape, row_count * in_features, decomposition.size))
    products = _multiply_matrices(planes.reshape(plane_count, row_count, in_features), weights)
    y = merge(products.reshape(*batch_shape, decomposition.rank, row_count * out_features))
    return y.reshape(batch_size, row_count, out_features * decomposition.size)


def _broadcast_factors(factors: np.ndarray, operand: Array) -> Array:
    return jnp.broadcast_to(factors.astype(operand.dtype), (*operand.shape[:-2], *factors.shape))


def _split_features(factors: np.ndarray, features: Array) -> Array:
    """Applies (R, n) `factors`: (..., N, n) -> (..., R, N)."""
    batch_axes, last_axis = tuple(range(features.ndim - 2)), (features.ndim - 1,)
    dimension_numbers = (last_axis, last_axis), (batch_axes, batch_axes)
    return lax.dot_general(_broadcast_factors(factors, features), features, dimension_numbers)


def _merge_planes(factors: np.ndarray, planes: Array) -> Array:
    """The adjoint of `_split_features`. A matrix product with n columns takes twice as long."""
    rows = np.expand_dims(factors.astype(planes.dtype), tuple(range(1, planes.ndim)))
    pairs = zip(jnp.unstack(planes, axis=-2), rows, strict=True)
    terms = (plane[..., None] * row for plane, row in pairs)
    # XLA does not vectorize this loop once it has fused a reshape into it.
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


def _multiply_matrices(rows: Array, weights: Array) -> Array:
    if count_gradient_chunks(rows.shape[1], *weights.shape[1:]) == 1:
        return rows @ weights
    return _multiply_with_chunked_gradient(rows, weights)


@jax.custom_jvp
def _multiply_with_chunked_gradient(rows: Array, weights: Array) -> Array:
    return rows @ weights


@partial(_multiply_with_chunked_gradient.defjvp, symbolic_zeros=True)
def _differentiate_in_chunks(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (rows, weights), (row_tangent, weight_tangent) = primals, tangents
    # Without the barriers, XLA computes `rows` and the cotangent once for each of their two shapes.
    rows = lax.optimization_barrier(rows)
    terms = []
    if not isinstance(row_tangent, SymbolicZero):
        terms.append(row_tangent @ weights)
    if not isinstance(weight_tangent, SymbolicZero):
        terms.append(_multiply_chunks(rows, weight_tangent))
    tangent = lax.optimization_barrier(functools.reduce(jnp.add, terms))
    return _multiply_with_chunked_gradient(rows, weights), tangent


def _multiply_chunks(rows: Array, weights: Array) -> Array:
    """Returns `rows @ weights`, in the form whose transpose is the chunked weight gradient."""
    batch_size, row_count, _ = rows.shape
    _, in_channels, out_channels = weights.shape
    chunk_count = count_gradient_chunks(row_count, in_channels, out_channels)
    # The gradient transposes the operand that supplies its rows, so that is the narrower one.
    layout = "oi" if out_channels < in_channels else "io"
    weights = jnp.einsum(f"bio->b{layout}", weights)
    # A broadcast, as a product: XLA would fuse the gradient of a broadcast into the chunks'
    # product, which undoes the gain. The row of zeros avoids its slow matrix-vector product.
    padded = jnp.pad(weights.reshape(batch_size, 1, -1), [(0, 0), (0, 1), (0, 0)])
    copies = jnp.ones((batch_size, chunk_count, 2), weights.dtype) @ padded
    products = lax.dot_general(
        rows.reshape(batch_size * chunk_count, -1, in_channels),
        copies.reshape(-1, *weights.shape[1:]),
        dimension_numbers=(((2,), (1 + layout.index("i"),)), ((0,), (0,))),
    )
    return products.reshape(batch_size, row_count, out_channels)
