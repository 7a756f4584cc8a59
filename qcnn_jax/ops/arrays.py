"""Conversion of arguments to JAX arrays and to floating-point dtypes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def promote_to_float(x: Array) -> Array:
    """Converts an integer or boolean `x` to the default float dtype, so arithmetic cannot wrap."""
    return x if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else jnp.asarray(x, float)


def promote_to_float32(x: Array) -> Array:
    """Converts `x` to a float dtype that is at least as precise as float32."""
    x = promote_to_float(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def convert_to_array(x: Any) -> Array:
    """Converts an array-like or a PyTorch CPU tensor to a JAX array of the same dtype."""
    if isinstance(x, Array):
        return x
    if hasattr(x, "detach"):
        x = x.detach()
        # PyTorch cannot export bfloat16 to NumPy. The round trip through float32 is exact.
        if str(x.dtype).endswith("bfloat16"):
            return jnp.array(np.asarray(x.float()), jnp.bfloat16)
    return jnp.array(np.asarray(x))
