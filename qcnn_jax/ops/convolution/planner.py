"""Selection of the CPU convolution algorithm from an estimate of its cost."""

import itertools
import math
from typing import Literal, NamedTuple

from qcnn_jax.ops.convolution.geometry import Geometry, Shape, ceil_div_shape
from qcnn_jax.ops.convolution.polyphase import (
    can_fold_input_dilation,
    fold_input_dilation,
    get_block_geometry,
    split_dilation,
)
from qcnn_jax.ops.convolution.winograd import get_input_size
from qcnn_jax.ops.decompositions import Decomposition
from qcnn_jax.ops.matmul import MEMORY_COST, count_weights, estimate_row_cost

_BLOCK_SIZES = (1, 2, 3, 4, 6, 8)
# Above this rank, tiles exceed the error bounds, and their combinations are too many to search.
_MAX_TILED_RANK = 3
# The largest kernel size for which `winograd` has interpolation points.
_MAX_WINOGRAD_KERNEL_SIZE = 10
# The depthwise sum is unrolled, so a larger kernel takes too long to compile.
_MAX_DEPTHWISE_TAPS = 81
_MIN_DEPTHWISE_CHANNELS = 8


class Plan(NamedTuple):
    """An algorithm, and the number of outputs that it computes together on each axis."""

    algorithm: Literal["im2col", "kn2row", "block_im2col", "winograd", "depthwise"]
    tile: Shape = ()


def _list_winograd_tile_sizes(kernel_size: int, rank: int) -> Shape:
    if kernel_size > _MAX_WINOGRAD_KERNEL_SIZE:
        return ()
    # Rounding error grows with the interpolation points on an axis, and multiplies over the axes.
    max_points = 4 if rank == 3 else {2: 7, 3: 7, 5: 10}.get(kernel_size, 8)
    return (1, *range(2, max_points - kernel_size + 2))


def list_allowed_plans(geometry: Geometry) -> list[Plan]:
    """Returns the matrix-product plans that satisfy the error bounds and are exactly causal."""
    _, undilated = split_dilation(geometry)
    strides = undilated.strides
    # The other plans pad the kernel to a multiple of the stride, and zero times NaN is NaN.
    if any(geometry.kernel_size[axis] % strides[axis] for axis in geometry.causal_axes):
        return [Plan("im2col")]
    plans = [Plan("im2col"), Plan("kn2row")]
    rank = len(strides)
    if rank > _MAX_TILED_RANK:
        return plans

    block_sizes: list[Shape] = []
    tile_sizes: list[Shape] = []
    for axis, kernel_size in enumerate(ceil_div_shape(geometry.kernel_size, strides)):
        # Every output of a tile reads the whole input tile, so a causal axis has tiles of size 1.
        limit = 1 if kernel_size == 1 or axis in geometry.causal_axes else None
        block_sizes.append(_BLOCK_SIZES[:limit])
        tile_sizes.append(_list_winograd_tile_sizes(kernel_size, rank)[:limit])
    plans += [Plan("block_im2col", t) for t in itertools.product(*block_sizes) if max(t) > 1]
    plans += [Plan("winograd", t) for t in itertools.product(*tile_sizes) if max(t) > 1]
    return plans


def choose_plan(
    batch_size: int,
    kernel_shape: Shape,
    geometry: Geometry,
    decomposition: Decomposition | None = None,
) -> Plan:
    """Returns the depthwise plan where it applies, and otherwise the cheapest allowed plan."""
    is_depthwise = kernel_shape[-2:] == (1, geometry.groups)
    if (
        is_depthwise
        and geometry.groups >= _MIN_DEPTHWISE_CHANNELS
        and math.prod(geometry.kernel_size) <= _MAX_DEPTHWISE_TAPS
    ):
        return Plan("depthwise")
    plans = list_allowed_plans(geometry)
    if decomposition:
        # The other algorithms are for layers too narrow to gain from a decomposition.
        plans = [plan for plan in plans if plan.algorithm in ("im2col", "winograd")]
    arguments = batch_size, kernel_shape, geometry, decomposition
    return min(plans, key=lambda plan: _estimate_cost(plan, *arguments))


def prefers_decomposition(
    batch_size: int, kernel_shape: Shape, geometry: Geometry, decomposition: Decomposition
) -> bool:
    """Returns whether an ungrouped convolution is cheaper by `decomposition` than by blocks."""
    if can_fold_input_dilation(geometry):
        in_channels, out_channels = kernel_shape[-2:]
        out_channels *= math.prod(geometry.input_dilation)
        geometry = fold_input_dilation(geometry)
        kernel_shape = *geometry.kernel_size, in_channels, out_channels

    def estimate_total_cost(candidate: Decomposition | None) -> int:
        arguments = batch_size, kernel_shape, geometry, candidate
        weight_count = count_weights(math.prod(kernel_shape), candidate)
        return _estimate_cost(choose_plan(*arguments), *arguments) + MEMORY_COST * weight_count

    return estimate_total_cost(decomposition) < estimate_total_cost(None)


def _estimate_cost(
    plan: Plan,
    batch_size: int,
    kernel_shape: Shape,
    geometry: Geometry,
    decomposition: Decomposition | None,
) -> int:
    """Estimates the time of `plan` from its multiply-adds and the elements that it moves."""
    algorithm, tile = plan
    in_channels = kernel_shape[-2] * geometry.groups
    out_channels = kernel_shape[-1]
    weights_per_tap = kernel_shape[-2] * out_channels
    if algorithm == "im2col":
        row_count = batch_size * math.prod(geometry.output_size)
        tap_count = math.prod(geometry.kernel_size)
        moved_per_row = tap_count * in_channels + out_channels
        row_cost = estimate_row_cost(tap_count * kernel_shape[-2], out_channels, decomposition)
        return row_count * (row_cost + MEMORY_COST * moved_per_row)

    phase_counts, geometry = split_dilation(geometry)
    batch_size *= math.prod(phase_counts)
    moved = 0
    if max(phase_counts) > 1:
        moved = batch_size * math.prod(geometry.output_size) * (in_channels + out_channels)
    if algorithm == "block_im2col":
        geometry = get_block_geometry(geometry, tile)
        out_channels *= math.prod(tile)
        weights_per_tap *= math.prod(tile)
    kernel_size = ceil_div_shape(geometry.kernel_size, geometry.strides)
    tap_count = math.prod(kernel_size)
    stride_phase_count = math.prod(geometry.strides)
    in_channels *= stride_phase_count
    weights_per_tap *= stride_phase_count
    weight_count = tap_count * weights_per_tap

    if algorithm == "block_im2col":
        row_count = batch_size * math.prod(geometry.output_size)
        multiply_adds = row_count * weight_count
        moved += row_count * ((tap_count + 1) * in_channels + out_channels) + weight_count
    elif algorithm == "kn2row":
        row_count = batch_size * math.prod(get_input_size(geometry.output_size, kernel_size))
        multiply_adds = row_count * weight_count
        moved += row_count * (in_channels + 2 * tap_count * out_channels) + weight_count
    else:
        input_tile = get_input_size(tile, kernel_size)
        point_count = math.prod(input_tile)
        row_count = batch_size * math.prod(ceil_div_shape(geometry.output_size, tile)) * point_count
        row_cost = estimate_row_cost(in_channels // geometry.groups, out_channels, decomposition)
        multiply_adds = row_count * (row_cost + out_channels * math.prod(tile))
        transformed_weight_count = point_count * count_weights(weights_per_tap, decomposition)
        multiply_adds += tap_count * transformed_weight_count
        # Folding strides is one more pass. Seven points are not symmetric, so B has few zeros.
        pass_count = (3 if stride_phase_count > 1 else 2) * (2 + input_tile.count(7))
        moved += row_count * (in_channels * pass_count + 2 * out_channels) // 2
        moved += transformed_weight_count
    return multiply_adds + MEMORY_COST * moved
