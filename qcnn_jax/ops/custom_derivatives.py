"""Linear maps with a custom transpose, for cases where the one that JAX derives is slow."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type LinearMap = Callable[[Any], Any]


def apply_adjoint_transpose(adjoint: LinearMap, output: Array, tangent: Array) -> Array:
    """Applies to `tangent` the map whose transpose is `adjoint` and whose result is like `output`.

    As the tangent rule of a `jax.custom_jvp`, this makes `adjoint` the gradient. Unlike a
    `jax.custom_vjp`, it supports forward mode.
    """
    return jax.linear_transpose(adjoint, output)(tangent)[0]


def attach_adjoint(forward: LinearMap, adjoint: LinearMap) -> LinearMap:
    """Returns the linear map `forward`, with `adjoint` as its gradient."""
    function = jax.custom_jvp(lambda x: forward(x))
    function.defjvps(lambda tangent, output, _: apply_adjoint_transpose(adjoint, output, tangent))
    return function


def _sum(x: Array, axis: int) -> Array:
    def sum_by_matmul(x: Array) -> Array:
        rows = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        # Two rows of ones, because XLA's matrix-vector product is slower.
        sums = jnp.ones((len(rows), 2, x.shape[axis]), x.dtype) @ rows
        return sums[:, 0].reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])

    return lax.platform_dependent(
        x, cpu=sum_by_matmul, default=lambda x: x.sum(axis, keepdims=True)
    )


def _broadcast(x: Array, size: int, axis: int) -> Array:
    return jnp.broadcast_to(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def sum_axis(x: Array, axis: int) -> Array:
    """Sums a short outer `axis` to size 1. On a CPU, XLA's reduction of a product is far slower."""
    broadcast = functools.partial(_broadcast, size=x.shape[axis], axis=axis)
    return attach_adjoint(functools.partial(_sum, axis=axis), broadcast)(x)


def broadcast_axis(x: Array, size: int, axis: int) -> Array:
    """Broadcasts an `axis` of size 1 to `size`, with `sum_axis` as the gradient."""
    broadcast = functools.partial(_broadcast, size=size, axis=axis)
    return attach_adjoint(broadcast, functools.partial(_sum, axis=axis))(x)


def unstack_pair(x: Array, axis: int) -> tuple[Array, Array]:
    """Unstacks an `axis` of size 2. The gradient is a select, which XLA fuses, unlike a stack."""
    is_first = np.array([True, False]).reshape([2 if a == axis else 1 for a in range(x.ndim)])

    def stack_pair(pair: tuple[Array, Array]) -> Array:
        return jnp.where(is_first, jnp.expand_dims(pair[0], axis), jnp.expand_dims(pair[1], axis))

    return attach_adjoint(functools.partial(jnp.unstack, axis=axis), stack_pair)(x)
