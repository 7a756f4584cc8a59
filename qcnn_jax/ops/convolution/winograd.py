"""Winograd (Toom-Cook) convolution: the CPU algorithm for small kernels at stride 1.

Along one axis, m outputs of a kernel of r taps take m + r - 1 products instead of m * r:
y = A [(G w) * (B x)] (Lavin and Gray, 2016). Over several axes each matrix becomes a Kronecker
product, and with channels each product becomes a matrix product.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from qcnn_jax.ops.convolution.geometry import Geometry, Shape, ceil_div_shape
from qcnn_jax.ops.convolution.windows import extract_axis_taps, map_batch_chunks, merge_tiles
from qcnn_jax.ops.decompositions import Decomposition
from qcnn_jax.ops.matmul import multiply_rows, prepare_weights

# The finite interpolation points of an input tile of each size, chosen for low rounding error.
# Infinity is the last point.
_POINTS = {size: (0, 1, -1, 2, -0.5, -2, 0.5)[: size - 1] for size in range(1, 9)}
_POINTS[7] = (0, 3 / 4, 4 / 3, -1, -0.5, -2)
_POINTS[10] = (0, 3 / 4, -3 / 4, 4 / 3, -4 / 3, 7 / 16, -16 / 7, -7 / 16, 16 / 7)
_POINTS[9] = _POINTS[10][:-1]


def get_input_size(output_size: Shape, kernel_size: Shape) -> Shape:
    """Returns the size of the input that `output_size` adjacent outputs read at stride 1."""
    return tuple(m + r - 1 for m, r in zip(output_size, kernel_size, strict=True))


def _compute_transforms(tile_size: int, kernel_size: int) -> tuple[np.ndarray, ...]:
    """Returns (A, G, B) for one axis: polynomial multiplication, transposed."""
    size = tile_size + kernel_size - 1
    points = np.array(_POINTS[size], float)

    def build_vandermonde(term_count: int) -> np.ndarray:
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    # G takes the Lagrange denominators, which leaves B with many ones. Rounding restores its zeros.
    interpolation = np.linalg.inv(build_vandermonde(size)).T
    scale = np.append((points[:, None] - points + np.eye(size - 1)).prod(axis=1), 1)[:, None]
    return (
        build_vandermonde(tile_size).T,
        build_vandermonde(kernel_size) / scale,
        (interpolation * scale).round(14),
    )


def _transform_input(
    x: Array, matrices: Sequence[np.ndarray], tile: Shape, tile_counts: Shape
) -> Array:
    """Applies B to every tile: (B, *spatial, C) -> (*input_tile, B, *tile_counts, C).

    Sums of strided slices, one axis at a time, are faster than a gather and a matrix product.
    """
    rank = len(tile)
    for axis in reversed(range(rank)):
        # Each pass adds a leading axis, so the next spatial axis is again at index `rank`.
        x = _transform_axis(x, rank, matrices[axis], tile[axis], tile_counts[axis])
    return x


def _transform_axis(
    x: Array, axis: int, matrix: np.ndarray, tile_size: int, tile_count: int
) -> Array:
    taps = extract_axis_taps(
        x, axis, kernel_size=len(matrix), output_size=tile_count, stride=tile_size
    )
    # XLA splits longer sums into loops that each read all of x, so a matrix product is faster.
    if len(taps) > 8:
        stacked = jnp.moveaxis(x, axis, 0) if tile_count == 1 else jnp.stack(taps)
        product = matrix.astype(stacked.dtype) @ stacked.reshape(len(taps), -1)
        return product.reshape(len(taps), *taps[0].shape)
    rows = (
        [weight * tap for weight, tap in zip(row, taps, strict=True) if weight]
        for row in matrix.tolist()
    )
    return jnp.stack([functools.reduce(jnp.add, terms) for terms in rows])


def winograd_conv(
    x: Array,
    kernel: Array,
    geometry: Geometry,
    tile: Shape,
    decomposition: Decomposition | None = None,
) -> Array:
    """Convolves a padded (B, *spatial, I) input with a (*kernel_size, I / groups, O) kernel.

    Strides and dilation must be 1. `tile` is the number of outputs computed together on each axis.
    With a `decomposition`, the kernel is from `DecomposedKernel.pack`.
    """
    axes = zip(tile, geometry.kernel_size, strict=True)
    a, g, b = zip(*(_compute_transforms(*sizes) for sizes in axes), strict=True)
    output_transform = functools.reduce(np.kron, a).astype(x.dtype)
    kernel_transform = functools.reduce(np.kron, g).astype(x.dtype)
    point_count = len(kernel_transform)
    groups = geometry.groups
    in_channels, out_channels = kernel.shape[-2:]
    tile_counts = ceil_div_shape(geometry.output_size, tile)
    tile_padding = [(0, -size % m) for size, m in zip(geometry.output_size, tile, strict=True)]

    kernel = kernel.reshape(-1, in_channels, groups, out_channels // groups)
    kernel = jnp.einsum("tigo->tgio", kernel).reshape(-1, in_channels, out_channels // groups)
    kernel = prepare_weights(kernel, decomposition)
    weights = kernel_transform @ kernel.reshape(kernel_transform.shape[1], -1)
    weights = weights.reshape(-1, *kernel.shape[1:])
    if decomposition:
        out_channels *= decomposition.size

    def convolve(x: Array) -> Array:
        tiles = _transform_input(jnp.pad(x, [(0, 0), *tile_padding, (0, 0)]), b, tile, tile_counts)
        tiles = tiles.reshape(point_count, -1, groups, in_channels).swapaxes(1, 2)
        rows = tiles.reshape(point_count * groups, -1, in_channels)
        products = multiply_rows(rows, weights, decomposition)
        products = products.reshape(*tiles.shape[:-1], -1).swapaxes(1, 2).reshape(point_count, -1)
        y = (output_transform @ products).reshape(*tile, len(x), *tile_counts, out_channels)
        return merge_tiles(y)[:, *map(slice, geometry.output_size)]

    scratch_size = math.prod(tile_counts) * point_count * (x.shape[-1] + out_channels)
    return map_batch_chunks(convolve, x, scratch_size=scratch_size)
