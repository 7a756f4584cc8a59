"""Direct convolutions: im2col, kn2row and depthwise. Each output reads only its own window."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.convolution.geometry import Geometry
from qcnn_jax.ops.convolution.windows import (
    extract_spatial_taps,
    extract_window_taps,
    map_batch_chunks,
)
from qcnn_jax.ops.decompositions import Decomposition
from qcnn_jax.ops.matmul import multiply_rows, prepare_weights


def im2col_conv(
    x: Array, kernel: Array, geometry: Geometry, decomposition: Decomposition | None = None
) -> Array:
    """Convolves a padded (B, *spatial, I) input with a (*kernel_size, I / groups, O) kernel.

    With a `decomposition`, the kernel is from `DecomposedKernel.pack`.
    """
    tap_count = math.prod(geometry.kernel_size)
    groups = geometry.groups
    in_channels = kernel.shape[-2]
    matrices = kernel.reshape(tap_count * in_channels, groups, -1).swapaxes(0, 1)
    matrices = prepare_weights(matrices, decomposition)

    def convolve(x: Array) -> Array:
        batch_size = len(x)
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, in_channels), -2, 0)
        # Starting from the last axis leaves each patch in the kernel's order.
        for axis in reversed(range(len(geometry.kernel_size))):
            x = jnp.concatenate(extract_spatial_taps(x, geometry, axis, first_axis=2), axis=-1)
        y = multiply_rows(x.reshape(groups, -1, tap_count * in_channels), matrices, decomposition)
        return y.swapaxes(0, 1).reshape(batch_size, *geometry.output_size, groups * y.shape[-1])

    scratch_size = math.prod(geometry.output_size) * tap_count * x.shape[-1]
    return map_batch_chunks(convolve, x, scratch_size=scratch_size)


def kn2row_conv(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Multiplies by every tap, then shifts and sums. This moves less data than im2col if O < I.

    The shapes are those of `im2col_conv`. Strides and dilation must be 1.
    """
    groups = geometry.groups
    in_channels, out_channels = kernel.shape[-2:]
    kernel = kernel.reshape(-1, in_channels, groups, out_channels // groups)
    matrices = jnp.einsum("tigo->gito", kernel)

    def convolve(x: Array) -> Array:
        rows = x.reshape(-1, groups, in_channels).swapaxes(0, 1)
        y = multiply_rows(rows, matrices.reshape(groups, in_channels, -1))
        y = y.reshape(groups, *x.shape[:-1], *geometry.kernel_size, out_channels // groups)
        for axis, size in enumerate(geometry.output_size):
            shifted_taps = (
                lax.slice_in_dim(tap, offset, offset + size, axis=2 + axis)
                for offset, tap in enumerate(jnp.unstack(y, axis=x.ndim))
            )
            y = functools.reduce(jnp.add, shifted_taps)
        return jnp.moveaxis(y, 0, -2).reshape(len(x), *geometry.output_size, out_channels)

    scratch_size = math.prod((*x.shape[1:-1], *geometry.kernel_size, out_channels))
    return map_batch_chunks(convolve, x, scratch_size=scratch_size)


def depthwise_conv(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Convolves a padded (B, *spatial, C) input per channel, with a (*kernel_size, 1, C) kernel."""

    def convolve(x: Array) -> Array:
        pairs = zip(extract_window_taps(x, geometry), kernel.reshape(-1, x.shape[-1]), strict=True)
        terms = (tap * jnp.broadcast_to(weights, tap.shape) for tap, weights in pairs)
        return functools.reduce(jnp.add, terms)

    # The kernel's gradient stores every tap at once.
    scratch_size = math.prod((*geometry.output_size, *kernel.shape))
    return map_batch_chunks(convolve, x, scratch_size=scratch_size)
