"""Polyphase rewrites, which remove a stride or a dilation by moving its phases to another axis."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from qcnn_jax.ops.convolution.geometry import Geometry, Shape, ceil_div, ceil_div_shape
from qcnn_jax.ops.convolution.windows import extract_axis_taps, merge_tiles, pad_axes

# (padded input, kernel, geometry) -> output.
type ConvFunction = Callable[[Array, Array, Geometry], Array]


def _fold_geometry(geometry: Geometry, steps: Shape, output_size: Shape) -> Geometry:
    """Returns the geometry at stride 1 whose kernel has one tap for every `steps` taps."""
    ones = (1,) * len(steps)
    return dataclasses.replace(
        geometry,
        kernel_size=ceil_div_shape(geometry.kernel_size, steps),
        strides=ones,
        padding=((0, 0),) * len(steps),
        dilation=ones,
        input_dilation=ones,
        output_size=output_size,
    )


def _split_phases(x: Array, steps: Shape, first_axis: int) -> Array:
    """Splits the axes from `first_axis` on: (*spatial) -> (*spatial / steps, *steps)."""
    rank = len(steps)
    end_axis = first_axis + rank
    sizes = zip(x.shape[first_axis:end_axis], steps, strict=True)
    split_shape = (factor for size, step in sizes for factor in (size // step, step))
    x = x.reshape(*x.shape[:first_axis], *split_shape, *x.shape[end_axis:])
    phase_axes = range(first_axis + 1, end_axis + rank, 2)
    return jnp.moveaxis(x, phase_axes, range(end_axis, end_axis + rank))


def _interleave_phases(y: Array, steps: Shape, groups: int) -> Array:
    """Moves each group's phases from the channel axis to the spatial axes."""
    rank = len(steps)
    out_channels = y.shape[-1] // math.prod(steps)
    y = y.reshape(*y.shape[:-1], groups, *steps, out_channels // groups)
    y = jnp.moveaxis(y, range(rank + 2, 2 * rank + 2), range(rank))
    return merge_tiles(y.reshape(*y.shape[:-2], out_channels))


def strided_conv(convolve: ConvFunction, x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Convolves a padded input at stride 1, with the phases of the stride as input channels.

    The kernel is padded with zero taps to a multiple of the stride.
    """
    strides = geometry.strides
    if max(strides) == 1:
        return convolve(x, kernel, geometry)
    folded = _fold_geometry(geometry, strides, geometry.output_size)
    axes = zip(folded.output_size, folded.kernel_size, strict=True)
    input_size = tuple(output_size + kernel_size - 1 for output_size, kernel_size in axes)

    def pad_and_split(array: Array, folded_size: Shape, first_axis: int) -> Array:
        sizes = zip(folded_size, strides, array.shape[first_axis:], strict=False)
        widths = [(0, count * stride - size) for count, stride, size in sizes]
        return _split_phases(pad_axes(array, widths, first_axis), strides, first_axis)

    x = pad_and_split(x, input_size, first_axis=1)
    x = x.reshape(len(x), *input_size, math.prod(strides), geometry.groups, kernel.shape[-2])
    x = x.swapaxes(-2, -3).reshape(*x.shape[:-3], math.prod(x.shape[-3:]))
    kernel = pad_and_split(kernel, folded.kernel_size, first_axis=0)
    return convolve(x, kernel.reshape(*folded.kernel_size, -1, kernel.shape[-1]), folded)


def can_fold_input_dilation(geometry: Geometry) -> bool:
    """Returns whether `input_dilated_conv` applies to `geometry`."""
    return max(*geometry.strides, *geometry.dilation) == 1 and max(geometry.input_dilation) > 1


def fold_input_dilation(geometry: Geometry) -> Geometry:
    """Returns the geometry that `input_dilated_conv` runs, to within one output on each axis."""
    steps = geometry.input_dilation
    return _fold_geometry(geometry, steps, ceil_div_shape(geometry.output_size, steps))


def input_dilated_conv(
    convolve: ConvFunction, x: Array, kernel: Array, geometry: Geometry
) -> Array:
    """Convolves an unpadded input, with the phases of `input_dilation` as output channels.

    The inserted zeros are never multiplied. Strides and dilation must be 1. The kernel is padded
    with zero taps before its first, so no output reads an input after its window.
    """
    steps = geometry.input_dilation
    groups = geometry.groups
    rank = len(steps)
    kernel_padding, input_padding, folded_output_size, crops = [], [], [], []
    for axis, step in enumerate(steps):
        kernel_size = geometry.kernel_size[axis]
        output_size = geometry.output_size[axis]
        zero_tap_count = -kernel_size % step
        start, offset = divmod(step - 1 - zero_tap_count - geometry.padding[axis][0], step)
        count = ceil_div(offset + output_size, step)
        end = start + count + ceil_div(kernel_size, step) - 1
        kernel_padding.append((zero_tap_count, 0))
        input_padding.append((-start, end - x.shape[1 + axis]))
        folded_output_size.append(count)
        crops.append(slice(offset, offset + output_size))
    folded = _fold_geometry(geometry, steps, tuple(folded_output_size))

    kernel = _split_phases(pad_axes(kernel, kernel_padding, first_axis=0), steps, first_axis=0)
    in_channels, out_channels = kernel.shape[-2:]
    # A later phase of the output uses an earlier tap of the kernel.
    kernel = jnp.flip(kernel, range(rank, 2 * rank))
    kernel = kernel.reshape(*folded.kernel_size, -1, in_channels, groups, out_channels // groups)
    kernel = jnp.moveaxis(kernel, rank, -2).reshape(*folded.kernel_size, in_channels, -1)

    y = convolve(pad_axes(x, input_padding), kernel, folded)
    return _interleave_phases(y, steps, groups)[:, *crops]


def get_block_geometry(geometry: Geometry, block: Shape) -> Geometry:
    """Returns the geometry that computes a `block` of adjacent outputs at each position."""
    axes = list(zip(geometry.kernel_size, geometry.strides, block, strict=True))
    return dataclasses.replace(
        geometry,
        kernel_size=tuple(size + (count - 1) * stride for size, stride, count in axes),
        strides=tuple(count * stride for _, stride, count in axes),
        output_size=ceil_div_shape(geometry.output_size, block),
    )


def block_conv(
    convolve: ConvFunction, x: Array, kernel: Array, geometry: Geometry, block: Shape
) -> Array:
    """Convolves a padded input, with a `block` of adjacent outputs as output channels.

    The enlarged kernel is partly zeros, but a narrow layer is memory-bound, and the outputs of a
    block share one patch. Dilation must be 1.
    """
    groups = geometry.groups
    kernel = kernel.reshape(*kernel.shape[:-1], groups, -1)
    for axis, (count, stride) in enumerate(zip(block, geometry.strides, strict=True)):
        shifts = ((index * stride, (count - 1 - index) * stride) for index in range(count))
        kernel = jnp.stack([pad_axes(kernel, [shift], axis) for shift in shifts], axis=-2)
    kernel = kernel.reshape(*kernel.shape[: len(block) + 1], -1)
    y = convolve(x, kernel, get_block_geometry(geometry, block))
    return _interleave_phases(y, block, groups)[:, *map(slice, geometry.output_size)]


def split_dilation(geometry: Geometry) -> tuple[Shape, Geometry]:
    """Returns the number of undilated convolutions on each axis, and their common geometry."""
    steps = zip(geometry.strides, geometry.dilation, strict=True)
    divisors = tuple(math.gcd(stride, dilation) for stride, dilation in steps)
    phase_counts = ceil_div_shape(geometry.dilation, divisors)
    return phase_counts, dataclasses.replace(
        geometry,
        strides=ceil_div_shape(geometry.strides, divisors),
        dilation=(1,) * len(divisors),
        output_size=ceil_div_shape(geometry.output_size, phase_counts),
    )


def dilated_conv(convolve: ConvFunction, x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Convolves a padded input without dilation, with the phases of the dilation as examples."""
    if max(geometry.dilation) == 1:
        return convolve(x, kernel, geometry)
    batch_size = len(x)
    phase_counts, undilated = split_dilation(geometry)
    for axis in reversed(range(len(phase_counts))):
        last_start = (undilated.output_size[axis] - 1) * undilated.strides[axis]
        phases = extract_axis_taps(
            x,
            1 + axis,
            kernel_size=phase_counts[axis],
            output_size=last_start + undilated.kernel_size[axis],
            stride=geometry.dilation[axis],
            dilation=geometry.strides[axis],
        )
        x = jnp.concatenate(phases)
    y = convolve(x, kernel, undilated)
    y = merge_tiles(y.reshape(*phase_counts, batch_size, *y.shape[1:]))
    return y[:, *map(slice, geometry.output_size)]
