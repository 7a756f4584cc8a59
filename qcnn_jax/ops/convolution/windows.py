"""Window slices, output tiles and batch chunks, as slices that XLA fuses into their consumers."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.convolution.geometry import Geometry, ceil_div

# In array elements. Chunking recomputes the windows in the backward pass, so the limit is high.
SCRATCH_LIMIT = 2**26


def pad_axes(x: Array, widths: Sequence[tuple[int, int]], first_axis: int = 1) -> Array:
    """Pads the axes from `first_axis` on with zeros, or crops them by negative `widths`."""
    config = [(0, 0, 0)] * x.ndim
    config[first_axis : first_axis + len(widths)] = [(before, after, 0) for before, after in widths]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def extract_axis_taps(
    x: Array, axis: int, *, kernel_size: int, output_size: int, stride: int, dilation: int = 1
) -> list[Array]:
    """Returns, for each tap of a window, that element of all `output_size` windows on `axis`."""
    if output_size == 1:
        stride = (kernel_size - 1) * dilation + 1
    # Split into the stride's phases first. The gradient of a strided slice is a full-size array
    # that is mostly zeros, and XLA would write one for each tap.
    length = output_size + (kernel_size - 1) * dilation // stride
    x = pad_axes(x, [(0, length * stride - x.shape[axis])], axis)
    x = x.reshape(*x.shape[:axis], length, stride, *x.shape[axis + 1 :])
    phases = jnp.unstack(x, axis=axis + 1)
    offsets = (divmod(tap * dilation, stride) for tap in range(kernel_size))
    return [
        lax.slice_in_dim(phases[phase], start, start + output_size, axis=axis)
        for start, phase in offsets
    ]


def extract_spatial_taps(
    x: Array, geometry: Geometry, spatial_axis: int, first_axis: int = 1
) -> list[Array]:
    """Returns the taps of `geometry` on one spatial axis. Those of `x` start at `first_axis`."""
    return extract_axis_taps(
        x,
        first_axis + spatial_axis,
        kernel_size=geometry.kernel_size[spatial_axis],
        output_size=geometry.output_size[spatial_axis],
        stride=geometry.strides[spatial_axis],
        dilation=geometry.dilation[spatial_axis],
    )


def extract_window_taps(x: Array, geometry: Geometry) -> list[Array]:
    """Returns the taps over all the spatial axes of a padded input, in row-major order."""
    taps = [x]
    for axis in range(len(geometry.kernel_size)):
        taps = [tap for row in taps for tap in extract_spatial_taps(row, geometry, axis)]
    return taps


def merge_tiles(tiles: Array) -> Array:
    """Joins adjacent tiles: (*tile, B, *tile_counts, C) -> (B, *spatial, C)."""
    rank = tiles.ndim // 2 - 1
    axes = (index for axis in range(rank) for index in (rank + 1 + axis, axis))
    sizes = (tiles.shape[axis] * tiles.shape[rank + 1 + axis] for axis in range(rank))
    return tiles.transpose(rank, *axes, -1).reshape(tiles.shape[rank], *sizes, tiles.shape[-1])


def split_into_chunks(x: Array, chunk_count: int) -> Array:
    """Splits the first axis into `chunk_count` equal chunks, after padding it with zeros."""
    x = jnp.pad(x, [(0, -len(x) % chunk_count)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(chunk_count, len(x) // chunk_count, *x.shape[1:])


def map_batch_chunks(function: Callable[[Array], Array], x: Array, *, scratch_size: int) -> Array:
    """Applies a batched `function` that needs `scratch_size` elements for each example of `x`."""
    chunk_count = ceil_div(len(x), max(1, SCRATCH_LIMIT // scratch_size))
    if chunk_count <= 1:
        return function(x)
    y = lax.map(jax.checkpoint(function), split_into_chunks(x, chunk_count))
    return y.reshape(-1, *y.shape[2:])[: len(x)]
