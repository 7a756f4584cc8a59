"""The dense map of every algebra, and the selection of its algorithm."""

import math

import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.decompositions import Decomposition
from qcnn_jax.ops.kernels import (
    StructureConstants,
    contract_components,
    expand_components,
)
from qcnn_jax.ops.matmul import (
    MEMORY_COST,
    combine_components,
    count_gradient_chunks,
    count_weights,
    estimate_row_cost,
    has_full_precision,
    multiply_rows,
)
from qcnn_jax.ops.sharding import get_explicit_sharding


def dispatch_dense(
    x: Array,
    components: Array,
    constants: StructureConstants,
    decomposition: Decomposition | None,
    precision: lax.PrecisionLike,
) -> Array:
    """Multiplies `x` (..., n I) by the block matrix of `components` (C, I, O) and `constants`."""
    component_count, _, out_features = components.shape
    size = constants.shape[-1]
    row_count, in_channels, out_channels = math.prod(x.shape[:-1]), x.shape[-1], size * out_features
    is_sharded = any(get_explicit_sharding(array) for array in (x, components))
    # Either factor can be expanded to blocks. With few rows, the input is the smaller one.
    expands_input = row_count <= out_features and component_count <= size and not is_sharded

    def multiply_blocks(x: Array, components: Array) -> Array:
        if expands_input:
            return _multiply_expanded_input(x, components, constants, precision)
        return jnp.matmul(x, expand_components(components, constants), precision=precision)

    dtype = jnp.result_type(x, components, *([constants] if isinstance(constants, Array) else []))
    if is_sharded or not has_full_precision(dtype):
        return multiply_blocks(x, components)
    if decomposition and not prefers_decomposition(
        row_count, in_channels, out_channels, decomposition
    ):
        decomposition = None
    if not decomposition and (
        expands_input or count_gradient_chunks(row_count, in_channels, out_channels) == 1
    ):
        return multiply_blocks(x, components)

    def multiply_on_cpu(x: Array, components: Array) -> Array:
        if decomposition:
            weights = combine_components(components[None], decomposition)
        else:
            weights = expand_components(components, constants)[None]
        y = multiply_rows(x.reshape(1, row_count, in_channels), weights, decomposition)
        return y.reshape(*x.shape[:-1], out_channels)

    return lax.platform_dependent(
        x.astype(dtype), components.astype(dtype), cpu=multiply_on_cpu, default=multiply_blocks
    )


def prefers_decomposition(
    row_count: int, in_channels: int, out_channels: int, decomposition: Decomposition
) -> bool:
    """Returns whether a dense map is cheaper by `decomposition` than by either expansion."""
    weight_count = in_channels * out_channels
    expanded_count = min(weight_count, row_count * in_channels * decomposition.size)
    block_cost = row_count * weight_count + MEMORY_COST * expanded_count
    cost = row_count * estimate_row_cost(in_channels, out_channels, decomposition)
    return cost + MEMORY_COST * count_weights(weight_count, decomposition) < block_cost


def _multiply_expanded_input(
    x: Array, components: Array, constants: StructureConstants, precision: lax.PrecisionLike
) -> Array:
    component_count, in_features, out_features = components.shape
    row_count, size = math.prod(x.shape[:-1]), constants.shape[-1]
    channels = jnp.moveaxis(x.reshape(row_count, in_features, size), -1, 0)
    blocks = contract_components(channels, constants.transpose(1, 2, 0), axes=(-3, -2))
    blocks = blocks.reshape(row_count * size, component_count * in_features)
    y = jnp.matmul(blocks, components.reshape(-1, out_features), precision=precision)
    y = y.reshape(row_count, size, out_features).swapaxes(1, 2)
    return y.reshape(*x.shape[:-1], size * out_features)
