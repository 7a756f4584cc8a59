"""Dropout with one key per example, so that masks do not depend on the number of devices."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import ceil_div
from qcnn_jax.ops.quaternions import reshape_to_quaternions
from qcnn_jax.ops.sharding import map_batch_shards


def example_keys(key: Array, batch: int, axis_name: str | None = None) -> Array:
    """Derives a random key for each example from its index in the global batch.

    Args:
        key: A random key, the same on every device.
        batch: Number of examples on this device.
        axis_name: The mapped axis that the global batch is split over, if any.

    Returns:
        Keys of shape `(batch,)`.
    """
    first_index = 0 if axis_name is None else lax.axis_index(axis_name) * batch
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, first_index + jnp.arange(batch))


def dropout(x: Array, keys: Array, rate: float) -> Array:
    """Zeroes each value with probability `rate`, and divides the others by `1 - rate`.

    Args:
        x: Input of shape `(batch, ...)`.
        keys: One key per example, as `example_keys` returns.
        rate: A probability from 0 to 1. At 1, the result and its gradient are zero.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> keys = ops.example_keys(jax.random.key(0), 2)
        >>> np.unique(ops.dropout(jnp.ones((2, 100)), keys, 0.5)).tolist()
        [0.0, 2.0]
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"The dropout rate must be between 0 and 1, got {rate}.")
    x = promote_to_float(x)
    if rate == 1:
        return jnp.zeros_like(x)
    return map_batch_shards(_apply_dropout, (x, keys), rate=float(rate))


def _apply_dropout(x: Array, keys: Array, rate: float) -> Array:
    size = math.prod(x.shape[1:])

    def sample_keep_mask(key: Array) -> Array:
        threshold = rate * 256
        if not threshold.is_integer():
            return jax.random.bernoulli(key, 1 - rate, (size,))
        # Eight bits sample such a rate exactly, so each random word serves four values.
        words = jax.random.bits(key, (ceil_div(size, 4),), jnp.uint32)
        return lax.bitcast_convert_type(words, jnp.uint8).ravel()[:size] >= int(threshold)

    return jnp.where(jax.vmap(sample_keep_mask)(keys).reshape(x.shape), x / (1 - rate), 0)


def quaternion_dropout(x: Array, keys: Array, rate: float) -> Array:
    """Zeroes each whole quaternion with probability `rate`, and divides the others by `1 - rate`.

    Args:
        x: Input of shape `(batch, ..., 4n)`.
        keys: One key per example, as `example_keys` returns.
        rate: A probability from 0 to 1. At 1, the result and its gradient are zero.

    Returns:
        An array with the shape of `x`.
    """
    quaternions = reshape_to_quaternions(promote_to_float(x))
    factors = dropout(jnp.ones_like(quaternions[..., :1]), keys, rate)
    # The select also zeroes a dropped infinity or NaN.
    return jnp.where(factors > 0, quaternions * factors, 0).reshape(x.shape)
