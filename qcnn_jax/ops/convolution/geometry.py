"""The static description of a convolution, and the validation of its arguments."""

import dataclasses
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax

type Shape = tuple[int, ...]
type PerAxis = int | Sequence[int]
type Padding = str | int | Sequence[int | tuple[int, int]]
type PaddingPairs = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The static arguments of a convolution. Each tuple has one entry per spatial axis.

    Attributes:
        causal_axes: The indices of the spatial axes along which an output must not depend on any
            input after its window, not even through rounding or a product with zero.
    """

    kernel_size: Shape
    strides: Shape
    padding: PaddingPairs
    dilation: Shape
    input_dilation: Shape
    groups: int
    output_size: Shape
    causal_axes: tuple[int, ...]


def ceil_div(numerator: int, denominator: int) -> int:
    """Divides integers, rounding up."""
    return (numerator + denominator - 1) // denominator


def ceil_div_shape(shape: Shape, divisors: Shape) -> Shape:
    """Divides each entry of `shape` by its divisor, rounding up."""
    return tuple(ceil_div(size, divisor) for size, divisor in zip(shape, divisors, strict=True))


def dilate_shape(shape: Shape, dilation: Shape) -> Shape:
    """Returns the extent of `shape` elements that lie `dilation` apart."""
    return tuple((size - 1) * step + 1 for size, step in zip(shape, dilation, strict=True))


def broadcast_to_axes(name: str, value: PerAxis, rank: int) -> Shape:
    """Returns `rank` positive integers for the argument `name`, given once or per spatial axis."""
    values = np.full(rank, value) if np.ndim(value) == 0 else np.asarray(value)
    if values.shape != (rank,) or values.dtype.kind not in "iu" or (values < 1).any():
        raise ValueError(f"{name} must be a positive integer or {rank} of them, got {value!r}.")
    return tuple(values.tolist())


def _resolve_padding(
    padding: Padding, input_size: Shape, effective_kernel_size: Shape, strides: Shape
) -> PaddingPairs:
    """Returns the (before, after) padding of each spatial axis."""
    rank = len(input_size)
    if isinstance(padding, str):
        if padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
            pairs = lax.padtype_to_pads(input_size, effective_kernel_size, strides, padding)
            return tuple((int(before), int(after)) for before, after in pairs)
    else:
        entries = padding if isinstance(padding, Sequence) else [padding] * rank
        if len(entries) == rank and all(np.shape(entry) in ((), (2,)) for entry in entries):
            sides = (np.broadcast_to(entry, 2) for entry in entries)
            return tuple((operator.index(before), operator.index(after)) for before, after in sides)
    raise ValueError(
        'padding must be "SAME", "VALID", an integer, or an integer or (before, after) pair '
        f"for each of the {rank} spatial axes, got {padding!r}."
    )


def resolve_transposed_padding(
    padding: Padding, effective_kernel_size: Shape, strides: Shape
) -> Padding:
    """Converts "SAME" and "VALID" to the padding of a transposed convolution's dilated input."""
    if not isinstance(padding, str):
        return padding
    if padding.upper() not in ("SAME", "VALID"):
        raise ValueError(f'padding must be "SAME", "VALID" or integers, got {padding!r}.')
    pairs = []
    for size, stride in zip(effective_kernel_size, strides, strict=True):
        if padding.upper() == "VALID":
            pairs.append((size - 1, max(size, stride) - 1))
        else:
            total = size + stride - 2
            before = min(size - 1, ceil_div(total, 2))
            pairs.append((before, total - before))
    return pairs


def get_spatial_rank(x_shape: Shape, kernel_shape: Shape) -> int:
    """Returns the number of spatial axes of a convolution."""
    if len(x_shape) < 3 or len(x_shape) != len(kernel_shape):
        raise ValueError(
            "x (batch, *spatial, channels) and kernel (*kernel_size, in, out) must have the same "
            f"number of spatial axes, at least 1, got shapes {x_shape} and {kernel_shape}."
        )
    return len(x_shape) - 2


def _find_causal_axes(
    effective_kernel_size: Shape, padding: PaddingPairs, input_dilation: Shape
) -> tuple[int, ...]:
    """Returns the spatial axes that the caller may be using causally."""
    rank = len(padding)
    if sum(size > 1 for size in effective_kernel_size) <= 1:
        return tuple(range(rank))
    # An unpadded square window is the standard image convolution, which needs tiles for its speed.
    if padding == ((0, 0), (0, 0)) and len(set(effective_kernel_size)) == 1:
        return ()
    axes = []
    for axis, (before, after) in enumerate(padding):
        # Full padding is causal once the caller crops the last outputs.
        has_full_padding = before >= effective_kernel_size[axis] - 1 and input_dilation[axis] == 1
        if after <= 0 or has_full_padding:
            axes.append(axis)
    return tuple(axes)


def resolve_geometry(
    x_shape: Shape,
    kernel_shape: Shape,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
) -> Geometry:
    """Validates the shapes and options of a real convolution and returns its geometry."""
    rank = get_spatial_rank(x_shape, kernel_shape)
    if groups < 1 or kernel_shape[-1] % groups:
        raise ValueError(f"{kernel_shape[-1]} output channels do not split into {groups} groups.")
    if x_shape[-1] != kernel_shape[-2] * groups:
        raise ValueError(
            f"x has {x_shape[-1]} channels, but kernel takes {kernel_shape[-2]} in each of "
            f"{groups} group(s). The channel axis is the last axis."
        )
    kernel_size = broadcast_to_axes("The kernel size", kernel_shape[:-2], rank)
    strides = broadcast_to_axes("strides", strides, rank)
    dilation = broadcast_to_axes("dilation", dilation, rank)
    input_dilation = broadcast_to_axes("input_dilation", input_dilation, rank)
    if isinstance(padding, str) and padding.upper() != "VALID" and max(input_dilation) > 1:
        raise ValueError(
            f'With input_dilation={input_dilation}, padding must be "VALID" or integers, '
            f"got {padding!r}."
        )

    input_size = dilate_shape(x_shape[1:-1], input_dilation)
    effective_kernel_size = dilate_shape(kernel_size, dilation)
    pairs = _resolve_padding(padding, input_size, effective_kernel_size, strides)
    padded_size = tuple(size + sum(pair) for size, pair in zip(input_size, pairs, strict=True))
    output_size = tuple(
        (size - extent) // stride + 1
        for size, extent, stride in zip(padded_size, effective_kernel_size, strides, strict=True)
    )
    if min(output_size) < 1:
        raise ValueError(
            f"A window of size {effective_kernel_size} does not fit a padded input of size "
            f"{padded_size}."
        )
    return Geometry(
        kernel_size=kernel_size,
        strides=strides,
        padding=pairs,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
        output_size=output_size,
        causal_axes=_find_causal_axes(effective_kernel_size, pairs, input_dilation),
    )
