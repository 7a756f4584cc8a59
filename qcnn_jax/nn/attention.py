"""Multi-head attention whose projections are in any algebra."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax.nn.algebras import HAMILTON, REAL, Algebra
from qcnn_jax.nn.linear import Dense
from qcnn_jax.nn.normalization import GroupNorm
from qcnn_jax.ops.affine import count_features
from qcnn_jax.ops.attention import attention_weights, multi_head_attention
from qcnn_jax.ops.stochastic import example_keys


class Attention(nn.Module):
    """Multi-head attention in any algebra, by default as `flax.linen.MultiHeadAttention`.

    It applies `ops.multi_head_attention` between the `Dense` layers `query`, `key` and `value`,
    and the `Dense` layer `out`. Each head holds whole features.

    Attributes:
        num_heads: Number of heads.
        dtype: The dtype of the computation. The softmax is computed in at least float32.
        param_dtype: The dtype of the parameters.
        qkv_features: Number of real channels in all heads together. The default is the input's.
        out_features: Number of real output channels. The default is the input's.
        broadcast_dropout: Whether all examples and heads share one dropout mask.
        dropout_rate: The probability of dropping an attention weight.
        deterministic: Whether dropout is disabled. It can be passed to the call instead.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernels. The default has a gain of 1, as Flax's has.
        out_kernel_init: Replaces `kernel_init` in the layer `out`.
        bias_init: Initializer of the biases.
        out_bias_init: Replaces `bias_init` in the layer `out`.
        use_bias: Whether the four layers have biases.
        decode: Whether each call takes one position, and appends its key and value to the
            collection `"cache"`. The input of `init` sets the cache's length.
        normalize_qk: Whether to apply layer normalization to each head's queries and keys.
        algebra: The algebra of the four layers.
        axis_name: The mapped axis that the batch is split over, if its devices share one key.

    Examples:
        >>> layer = nn.Attention(num_heads=3, algebra=nn.algebras.COMPLEX)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 5, 12)))
        >>> y.shape, variables["params"]["query"]["kernel"].shape
        ((2, 5, 12), (2, 6, 6))
    """

    num_heads: int
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    qkv_features: int | None = None
    out_features: int | None = None
    broadcast_dropout: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    precision: lax.PrecisionLike = None
    kernel_init: Initializer | None = None
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros_init()
    out_bias_init: Initializer | None = None
    use_bias: bool = True
    decode: bool = False
    normalize_qk: bool = False
    algebra: Algebra = REAL
    axis_name: str | None = None

    @nn.compact
    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
    ) -> Array:
        """Applies the layer.

        Args:
            inputs_q: The source of the queries, of shape `(*batch, Q, channels)`.
            inputs_k: That of the keys, of shape `(*batch, K, channels)`, or else `inputs_q`.
            inputs_v: That of the values, of shape `(*batch, K, channels)`, or else `inputs_k`.
            mask: Broadcasts to `(*batch, num_heads, Q, K)`, and is false where a key is hidden.
            deterministic: Replaces the attribute, if that is None.
            dropout_rng: Replaces the key from the random stream `"dropout"`.
            sow_weights: Whether to sow `"attention_weights"` in the collection `"intermediates"`.

        Returns:
            An array of shape `(*batch, Q, out_features)`.
        """
        if inputs_k is None and inputs_v is not None:
            raise ValueError("inputs_v requires inputs_k. Pass an input of both as inputs_k.")
        if self.num_heads < 1:
            raise ValueError(f"num_heads must be positive, got {self.num_heads}.")
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v
        width = self.qkv_features or inputs_q.shape[-1]
        count_features(
            type(self).__name__, {"qkv_features": width}, self.algebra.size, self.num_heads, "heads"
        )
        create_dense = functools.partial(
            Dense,
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            algebra=self.algebra.match_gain(nn.initializers.lecun_normal()),
        )
        query = create_dense(width, name="query")(inputs_q)
        key = create_dense(width, name="key")(inputs_k)
        value = create_dense(width, name="value")(inputs_v)
        if self.normalize_qk:
            query, key = self._normalize_heads(query, "query"), self._normalize_heads(key, "key")
        if self.decode:
            key, value, mask = self._update_cache(key, value, mask)
        if sow_weights:
            weights = attention_weights(
                query, key, self.num_heads, mask=mask, precision=self.precision
            )
            self.sow("intermediates", "attention_weights", weights)
        dropout_keys = self._create_dropout_keys(query, deterministic, dropout_rng)
        y = multi_head_attention(
            query,
            key,
            value,
            self.num_heads,
            mask=mask,
            dropout_keys=dropout_keys,
            dropout_rate=0.0 if dropout_keys is None else self.dropout_rate,
            precision=self.precision,
        )
        return create_dense(
            self.out_features or inputs_q.shape[-1],
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            name="out",
        )(y)

    def _normalize_heads(self, x: Array, name: str) -> Array:
        norm = GroupNorm(
            num_groups=1,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            use_bias=False,
            reduction_axes=-1,
            algebra=self.algebra,
            name=f"{name}_ln",
        )
        return norm(x.reshape(*x.shape[:-1], self.num_heads, -1)).reshape(x.shape)

    def _create_dropout_keys(
        self, query: Array, deterministic: bool | None, key: Array | None
    ) -> Array | None:
        if not self.dropout_rate or nn.merge_param(
            "deterministic", self.deterministic, deterministic
        ):
            return None
        key = self.make_rng("dropout") if key is None else key
        if self.broadcast_dropout:
            return key
        # Without a batch axis, the first axis of the weights is the heads.
        count = len(query) if query.ndim > 2 else self.num_heads
        return example_keys(key, count, None if self.is_initializing() else self.axis_name)

    def _update_cache(
        self, key: Array, value: Array, mask: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """Appends one position to the cache. Returns its keys, its values and their mask."""
        is_initialized = self.has_variable("cache", "cache_index")
        keys = self.variable("cache", "cached_key", jnp.zeros_like, key)
        values = self.variable("cache", "cached_value", jnp.zeros_like, value)
        index = self.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
        if not is_initialized:
            return key, value, mask
        if key.shape[-2] != 1:
            raise ValueError(f"With decode=True, a call takes 1 position, got {key.shape[-2]}.")
        keys.value = lax.dynamic_update_slice_in_dim(keys.value, key, index.value, -2)
        values.value = lax.dynamic_update_slice_in_dim(values.value, value, index.value, -2)
        index.value += 1
        is_filled = jnp.arange(keys.value.shape[-2]) < index.value
        if mask is not None:
            is_filled = jnp.logical_and(mask, lax.broadcast_to_rank(is_filled, mask.ndim))
        return keys.value, values.value, is_filled


class QuaternionAttention(Attention):
    """Multi-head attention with Hamilton products in its projections, and shared scores.

    A score is the sum of `Re(q k*)` over a head's quaternions, so each head has one softmax for all
    four components. It has all the attributes of `Attention`.

    Attributes:
        num_heads: Number of heads. `qkv_features` must be a multiple of 4 times it.
        algebra: `algebras.HAMILTON` by default.

    Examples:
        >>> layer, x = nn.QuaternionAttention(num_heads=2), jnp.ones((3, 5, 16))
        >>> y, _ = layer.init_with_output(jax.random.key(0), x, mask=jnp.tri(5, dtype=bool))
        >>> y.shape
        (3, 5, 16)
    """

    algebra: Algebra = HAMILTON
