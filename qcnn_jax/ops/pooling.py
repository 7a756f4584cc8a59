"""Pooling over the spatial axes of (batch, *spatial, channels)."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import (
    Geometry,
    Padding,
    PerAxis,
    Shape,
    broadcast_to_axes,
    ceil_div_shape,
    resolve_geometry,
)
from qcnn_jax.ops.convolution.windows import extract_spatial_taps, extract_window_taps, pad_axes
from qcnn_jax.ops.custom_derivatives import apply_adjoint_transpose
from qcnn_jax.ops.quaternions import norm, reshape_to_quaternions
from qcnn_jax.ops.sharding import map_batch_shards

# A larger window uses `argmax`, which compiles faster and runs slower.
_MAX_UNROLLED_TAPS = 27


def max_pool(
    x: Array, size: PerAxis = 2, *, strides: PerAxis | None = None, padding: Padding = "VALID"
) -> Array:
    """Takes each channel's maximum over each window. Incomplete windows are dropped.

    Of equal values, the first in row-major order receives the gradient.

    Args:
        x: Input of shape `(batch, *spatial, C)`.
        size: Window size, once or per axis.
        strides: Step between windows, once or per axis. The default is `size`.
        padding: As in `conv`, but with the lowest value of the dtype instead of zero.

    Returns:
        An array of shape `(batch, *output_spatial, C)`, in the dtype of `x`.

    Examples:
        >>> ops.max_pool(jnp.arange(12).reshape(1, 2, 6, 1), (2, 3)).ravel().tolist()
        [8, 11]
    """
    geometry = _resolve_pool_geometry(x, size, strides, padding)
    if strides is None and padding == "VALID":
        return map_batch_shards(_tiled_max_pool, (x,), window=geometry.kernel_size)
    pads_once = min(geometry.strides) == 1
    return map_batch_shards(_strided_max_pool, (x,), geometry=geometry, pads_once=pads_once)


def avg_pool(x: Array, size: PerAxis = 2) -> Array:
    """Takes each channel's mean over non-overlapping windows. Incomplete windows are dropped.

    Args:
        x: Input of shape `(batch, *spatial, C)`.
        size: Window size, once or per axis.

    Returns:
        An array of shape `(batch, *output_spatial, C)`.

    Examples:
        >>> ops.avg_pool(jnp.arange(4).reshape(1, 4, 1)).ravel().tolist()
        [0.5, 2.5]
    """
    geometry = _resolve_pool_geometry(x, size, strides=None, padding="VALID")
    return map_batch_shards(_tiled_avg_pool, (promote_to_float(x),), window=geometry.kernel_size)


def magnitude_max_pool(
    x: Array, size: PerAxis = 2, *, strides: PerAxis | None = None, padding: Padding = "VALID"
) -> Array:
    """Takes the whole quaternion with the largest norm in each window.

    Of equal norms, the first in row-major order is selected.

    Args:
        x: Input of shape `(batch, *spatial, 4n)`.
        size: Window size, once or per axis.
        strides: Step between windows, once or per axis. The default is `size`.
        padding: As in `conv`, with zeros.

    Returns:
        An array of shape `(batch, *output_spatial, 4n)`, in the dtype of `x`.

    Examples:
        >>> ops.magnitude_max_pool(jnp.array([[[1, 1, 1, 1], [0, -3, 0, 0]]])).tolist()
        [[[0, -3, 0, 0]]]
    """
    geometry = _resolve_pool_geometry(x, size, strides, padding)
    return map_batch_shards(_select_largest_quaternions, (x,), geometry=geometry)


def _resolve_pool_geometry(
    x: Array, size: PerAxis, strides: PerAxis | None, padding: Padding
) -> Geometry:
    if x.ndim < 3:
        raise ValueError(f"x must have the shape (batch, *spatial, channels), got {x.shape}.")
    window = broadcast_to_axes("size", size, x.ndim - 2)
    strides = window if strides is None else strides
    return resolve_geometry(x.shape, (*window, x.shape[-1], 1), strides=strides, padding=padding)


def _split_windows(x: Array, window: Shape) -> tuple[Array, tuple[int, ...]]:
    """Returns the complete non-overlapping windows of `x`, and the axes that index within them."""
    shapes = [(length // size, size) for length, size in zip(x.shape[1:-1], window, strict=True)]
    x = x[:, *(slice(count * size) for count, size in shapes)]
    # A reshape keeps the gradient elementwise. That of `reduce_window` is slow on a CPU.
    windows = x.reshape(len(x), *(size for shape in shapes for size in shape), x.shape[-1])
    return windows, tuple(range(2, windows.ndim - 1, 2))


def _reshape_to_windows(values: np.ndarray) -> np.ndarray:
    """Reshapes one window of `values` so that it broadcasts with the result of `_split_windows`."""
    return values.reshape(1, *(length for size in values.shape for length in (1, size)), 1)


def _enumerate_taps(window: Shape) -> np.ndarray:
    return np.arange(math.prod(window), dtype=np.float32).reshape(window)


def _is_greater_or_nan(candidate: Array, maximum: Array) -> Array:
    return (candidate > maximum) | jnp.isnan(candidate)


def _compute_argmax(taps: list[Array]) -> Array:
    """Returns the index of the largest tap, as a float.

    Taps are compared with each other, not with their maximum as in the gradient of `jnp.max`. XLA
    may recompute a tap with different rounding, and then none would equal the maximum.
    """
    argmax = jnp.zeros_like(taps[0], jnp.float32)
    maximum = taps[0]
    for index, tap in enumerate(taps[1:], start=1):
        argmax = jnp.where(_is_greater_or_nan(tap, maximum), index, argmax)
        maximum = jnp.maximum(tap, maximum)
    return argmax


def _extract_tiled_taps(x: Array, window: Shape) -> list[Array]:
    """Returns each tap of the non-overlapping windows of `x`, in row-major order."""
    windows, _ = _split_windows(x, window)
    indices = ([i for offset in tap for i in (np.s_[:], offset)] for tap in np.ndindex(window))
    return [windows[:, *index] for index in indices]


def _tiled_avg_pool(x: Array, window: Shape) -> Array:
    return jnp.mean(*_split_windows(x, window))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tiled_max_pool(x: Array, window: Shape) -> Array:
    if math.prod(window) > _MAX_UNROLLED_TAPS:
        return jnp.max(*_split_windows(x, window))
    # On a CPU, XLA vectorizes this better than a reduction.
    return functools.reduce(jnp.maximum, _extract_tiled_taps(x, window))


@_tiled_max_pool.defjvp
def _tiled_max_pool_jvp(
    window: Shape, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    windows, axes = _split_windows(*primals, window)
    tangent, _ = _split_windows(*tangents, window)
    y = _tiled_max_pool(*primals, window)
    if math.prod(window) <= _MAX_UNROLLED_TAPS:
        argmax = _compute_argmax(_extract_tiled_taps(*primals, window))
    else:
        taps = jnp.moveaxis(windows, axes, range(len(axes)))
        argmax = lax.collapse(taps, 0, len(axes)).argmax(0)
    # XLA materializes a quotient, but would recompute any other operand for each tap.
    one = lax.stop_gradient(jnp.where(jnp.isnan(y), y, 1))
    argmax = jnp.expand_dims(argmax.astype(jnp.float32) / one.astype(jnp.float32), axes)
    # An arithmetic mask, because XLA vectorizes a broadcast select poorly.
    distance = abs(argmax - _reshape_to_windows(_enumerate_taps(window)))
    mask = jnp.maximum(1 - distance, 0).astype(y.dtype)
    return y, (mask * tangent).sum(axes) / one


def _get_lowest_value(dtype: jnp.dtype) -> float:
    if jnp.issubdtype(dtype, jnp.floating):
        return -jnp.inf
    return False if dtype == jnp.bool else jnp.iinfo(dtype).min


def _extract_padded_tap(x: Array, geometry: Geometry, offsets: Shape) -> Array:
    """Returns the element at `offsets` of every window."""
    slices, widths = [], []
    for axis, offset in enumerate(offsets):
        size, stride = geometry.output_size[axis], geometry.strides[axis]
        indices = np.arange(size) * stride + offset - geometry.padding[axis][0]
        inside = indices[(indices >= 0) & (indices < x.shape[1 + axis])].tolist()
        slices.append(slice(inside[0], inside[-1] + 1, stride) if inside else slice(0))
        before = int((indices < 0).sum())
        widths.append((before, size - before - len(inside)))
    return jnp.pad(
        x[:, *slices], [(0, 0), *widths, (0, 0)], constant_values=_get_lowest_value(x.dtype)
    )


def _extract_padded_taps(x: Array, geometry: Geometry) -> list[Array]:
    widths = [(0, 0), *geometry.padding, (0, 0)]
    padded = jnp.pad(x, widths, constant_values=_get_lowest_value(x.dtype))
    return extract_window_taps(padded, geometry)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _strided_max_pool(x: Array, geometry: Geometry, pads_once: bool) -> Array:
    """With `pads_once`, XLA writes a padded copy of `x`. Otherwise it fuses each tap's padding."""
    if pads_once:
        return functools.reduce(jnp.maximum, _extract_padded_taps(x, geometry))
    taps = (_extract_padded_tap(x, geometry, tap) for tap in np.ndindex(geometry.kernel_size))
    return functools.reduce(jnp.maximum, taps)


@_strided_max_pool.defjvp
def _strided_max_pool_jvp(
    geometry: Geometry, _: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,) = primals
    # The argmax reads the padded copy too.
    y = _strided_max_pool(x, geometry, True)
    argmax = _compute_argmax(_extract_padded_taps(x, geometry))
    adjoint = functools.partial(_max_unpool, argmax=argmax, geometry=geometry, x_shape=x.shape)
    return y, apply_adjoint_transpose(adjoint, y, *tangents)


def _max_unpool(values: Array, argmax: Array, geometry: Geometry, x_shape: Shape) -> Array:
    """Adds each window's value to the input position of its maximum.

    Each block of `strides` positions gathers from the few windows that cover it, with no scatter.
    """
    window, strides = geometry.kernel_size, geometry.strides
    rank = len(window)
    overlaps = ceil_div_shape(window, strides)
    block_counts = [geometry.output_size[axis] + overlaps[axis] - 1 for axis in range(rank)]
    widths = [(0, 0), *((overlap - 1, overlap - 1) for overlap in overlaps), (0, 0)]
    values, argmax = jnp.pad(values, widths), jnp.pad(argmax, widths)
    tap_padding = [(0, -size % stride) for size, stride in zip(window, strides, strict=True)]
    tap_indices = np.pad(_enumerate_taps(window), tap_padding, constant_values=-1)
    block_axes = range(2, 2 * rank + 1, 2)

    terms = []
    for offsets in np.ndindex(overlaps):
        window_slices, tap_slices = [], []
        for axis, offset in enumerate(offsets):
            start = overlaps[axis] - 1 - offset
            window_slices.append(slice(start, start + block_counts[axis]))
            tap_slices.append(slice(offset * strides[axis], (offset + 1) * strides[axis]))
        window_values = jnp.expand_dims(values[:, *window_slices], block_axes)
        window_argmax = jnp.expand_dims(argmax[:, *window_slices], block_axes)
        is_maximum = window_argmax == _reshape_to_windows(tap_indices[*tap_slices])
        terms.append(jnp.where(is_maximum, window_values, 0))

    padded_size = [count * stride for count, stride in zip(block_counts, strides, strict=True)]
    padded = functools.reduce(jnp.add, terms).reshape(x_shape[0], *padded_size, x_shape[-1])
    axes = zip(geometry.padding, x_shape[1:-1], padded_size, strict=True)
    return pad_axes(padded, [(-before, size + before - total) for (before, _), size, total in axes])


def _select_largest_quaternions(x: Array, geometry: Geometry) -> Array:
    selected = pad_axes(reshape_to_quaternions(x), geometry.padding)
    max_norm = norm(lax.stop_gradient(selected))[..., None]
    # One axis at a time from the last, so that ties resolve in row-major order.
    for axis in reversed(range(len(geometry.kernel_size))):
        selected, *candidates = extract_spatial_taps(selected, geometry, axis)
        max_norm, *candidate_norms = extract_spatial_taps(max_norm, geometry, axis)
        for candidate, candidate_norm in zip(candidates, candidate_norms, strict=True):
            selected = jnp.where(_is_greater_or_nan(candidate_norm, max_norm), candidate, selected)
            max_norm = jnp.maximum(candidate_norm, max_norm)
    return selected.reshape(*selected.shape[:-2], x.shape[-1])
