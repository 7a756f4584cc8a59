"""Multi-head attention with one real score for each pair of positions and each head."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec, reshard

from qcnn_jax.ops.arrays import promote_to_float, promote_to_float32
from qcnn_jax.ops.sharding import get_explicit_sharding
from qcnn_jax.ops.stochastic import dropout


def _split_heads(name: str, x: Array, num_heads: int) -> Array:
    """(..., length, heads * depth) -> (..., heads, length, depth)."""
    if x.ndim < 2 or num_heads < 1 or x.shape[-1] % num_heads:
        raise ValueError(
            f"{name} must have the shape (..., length, channels) with channels a multiple of "
            f"num_heads={num_heads}, got {x.shape}."
        )
    heads = promote_to_float(x).reshape(*x.shape[:-1], num_heads, x.shape[-1] // num_heads)
    return jnp.swapaxes(heads, -2, -3)


def _match_sharding(*arrays: Array) -> tuple[Array, ...]:
    """Gives all `arrays` the batch and head sharding of the first that is explicitly sharded."""
    for sharding in filter(None, map(get_explicit_sharding, arrays)):
        return reshard(arrays, sharding.update(spec=PartitionSpec(*sharding.spec[:-2])))
    return arrays


def attention_weights(
    query: Array,
    key: Array,
    num_heads: int,
    *,
    mask: Array | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes the softmax over the keys of each head's scaled scores.

    A score is the dot product of a head's D adjacent channels, divided by `sqrt(D)`. For
    quaternions, that dot product is the sum of `Re(q k*)` over the head's features.

    Args:
        query: Queries of shape `(..., Q, num_heads D)`.
        key: Keys of shape `(..., K, num_heads D)`.
        num_heads: Number of heads.
        mask: Broadcasts to `(..., num_heads, Q, K)`, and is false where a key is hidden from a
            query. A query without any key has uniform weights, as in Flax.
        precision: As in `jax.lax`.

    Returns:
        Weights of shape `(..., num_heads, Q, K)`, in at least float32.
    """
    if query.shape[:-2] != key.shape[:-2] or query.shape[-1:] != key.shape[-1:]:
        raise ValueError(
            f"query and key may differ only in length, got shapes {query.shape} and {key.shape}."
        )
    query, key = _match_sharding(
        _split_heads("query", query, num_heads), _split_heads("key", key, num_heads)
    )
    query *= query.shape[-1] ** -0.5
    scores = promote_to_float32(jnp.einsum("...qd,...kd->...qk", query, key, precision=precision))
    if mask is not None:
        sizes = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        if mask.ndim > scores.ndim or any(size not in (1, expected) for size, expected in sizes):
            raise ValueError(f"mask must broadcast to the shape {scores.shape}, got {mask.shape}.")
        mask = lax.broadcast_to_rank(mask, scores.ndim)
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    return jax.nn.softmax(scores)


def multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    num_heads: int,
    *,
    mask: Array | None = None,
    dropout_keys: Array | None = None,
    dropout_rate: float = 0.0,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Averages each head's values by its `attention_weights`, which all their components share.

    Args:
        query: Queries of shape `(..., Q, num_heads D)`.
        key: Keys of shape `(..., K, num_heads D)`.
        value: Values of shape `(..., K, num_heads E)`.
        num_heads: Number of heads.
        mask: As in `attention_weights`.
        dropout_keys: One random key for each example on the first axis, as `example_keys` returns.
            Or a single key, for one dropout mask that all examples and heads share.
        dropout_rate: The probability of dropping a weight. It requires `dropout_keys`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., Q, num_heads E)`.

    Examples:
        >>> query, memory = jnp.ones((2, 5, 16)), jnp.ones((2, 7, 16))
        >>> ops.multi_head_attention(query, memory, memory, num_heads=2).shape
        (2, 5, 16)
    """
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"key and value may differ only in channels, got shapes {key.shape} and {value.shape}."
        )
    weights = attention_weights(query, key, num_heads, mask=mask, precision=precision)
    if dropout_rate:
        weights = _drop_weights(weights, dropout_keys, dropout_rate)
    weights, heads = _match_sharding(weights, _split_heads("value", value, num_heads))
    y = jnp.matmul(weights.astype(heads.dtype), heads, precision=precision)
    return y.swapaxes(-2, -3).reshape(*query.shape[:-1], value.shape[-1])


def _drop_weights(weights: Array, keys: Array | None, rate: float) -> Array:
    if keys is None:
        raise ValueError(f"dropout_rate={rate} requires dropout_keys.")
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        keys = jax.random.wrap_key_data(keys)
    if keys.ndim:
        return dropout(weights, keys, rate)
    factors = dropout(jnp.ones((1, *weights.shape[-2:]), weights.dtype), keys[None], rate)
    return weights * lax.broadcast_to_rank(factors, weights.ndim)
