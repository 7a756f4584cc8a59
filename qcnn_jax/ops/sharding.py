"""Support for batches that are sharded over the explicit axes of a mesh.

Explicit sharding rejects a reshape that merges the batch axis into another axis, which most CPU
algorithms here do. They run under `jax.shard_map` instead, which also needs no communication.
These functions leave the program for an array without an explicit mesh unchanged.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, reshard


def get_explicit_sharding(x: Any) -> NamedSharding | None:
    """Returns the sharding in the type of `x`, or None if no axis of `x` is explicitly sharded."""
    sharding = jax.typeof(x).sharding
    return sharding if any(axes is not None for axes in sharding.spec) else None


def broadcast_like(values: Array, x: Array) -> Array:
    """Broadcasts `values` to the shape and the sharding of `x`."""
    return jnp.broadcast_to(values, x.shape, out_sharding=get_explicit_sharding(x))


def reshape_batch(x: Array, shape: tuple[int, ...]) -> Array:
    """Reshapes `x`, with the sharding of its first axis on the first axis of the result."""
    sharding = get_explicit_sharding(x)
    if sharding:
        sharding = sharding.update(spec=PartitionSpec(sharding.spec[0]))
    return jnp.reshape(x, shape, out_sharding=sharding)


def flatten_leading_axes(x: Array, trailing_ndim: int) -> Array:
    """Merges all but the last `trailing_ndim` axes. Only the first axis stays sharded."""
    if sharding := get_explicit_sharding(x):
        batch_axes = sharding.spec[0] if x.ndim > trailing_ndim else None
        x = reshard(x, sharding.update(spec=PartitionSpec(batch_axes)))
    return reshape_batch(x, (-1, *x.shape[-trailing_ndim:]))


def map_batch_shards(
    function: Callable[..., Array],
    batched: tuple[Array, ...],
    replicated: tuple[Array | None, ...] = (),
    **options: Any,
) -> Array:
    """Returns `function(*batched, *replicated, **options)`, computed on each shard of the batch.

    Args:
        function: Treats the examples on the first axis of `batched` independently.
        batched: Arrays that are split on their first axis, as the first of them is.
        replicated: Arrays of which every shard needs a full copy.
        **options: Static, hashable arguments.
    """
    shardings = [jax.typeof(a).sharding for a in jax.tree.leaves((batched, replicated))]
    meshes = [sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes]
    if not meshes:
        return function(*batched, *replicated, **options)
    sharding = NamedSharding(meshes[0], PartitionSpec(*shardings[0].spec[:1]))
    return _run_on_mesh(function, sharding, tuple(options.items()), batched, replicated)


@functools.partial(jax.jit, static_argnames=("function", "sharding", "options"))
def _run_on_mesh(
    function: Callable[..., Array],
    sharding: NamedSharding,
    options: tuple[tuple[str, Hashable], ...],
    batched: tuple[Array, ...],
    replicated: tuple[Array | None, ...],
) -> Array:
    def apply(batched: tuple[Array, ...], replicated: tuple[Array | None, ...]) -> Array:
        return function(*batched, *replicated, **dict(options))

    if not any(sharding.spec):
        # `vmap` may hide a sharded axis, whose mesh axis `shard_map` cannot take over.
        mapped = auto_axes(apply, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
        return mapped(batched, replicated)
    mapped = jax.shard_map(
        apply,
        mesh=sharding.mesh,
        in_specs=(sharding.spec, PartitionSpec()),
        out_specs=sharding.spec,
        axis_names=set(sharding.mesh.explicit_axes),
    )
    replication = sharding.update(spec=PartitionSpec())
    return mapped(reshard(batched, sharding), reshard(replicated, replication))
