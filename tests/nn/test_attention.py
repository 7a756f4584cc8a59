import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn, ops
from qcnn_jax.tasks.task_model import RUN_ONCE_OPTIONS
from tests import references
from tests.nn.variables import draw_variables
from tests.references import normal, relative_error

KEY = jax.random.key(0)
# 3 examples, with 5 queries and 7 keys.
QUERIES, KEYS, VALUES = normal(0, 3, 5, 12), normal(1, 3, 7, 8), normal(2, 3, 7, 20)
MASK = (normal(3, 3, 2, 5, 7) > 0) | (np.arange(7) == 2)


def test_masked_cross_attention_matches_float64():
    layer = nn.QuaternionAttention(2, qkv_features=16, out_features=24)
    variables = draw_variables(layer, QUERIES, KEYS, VALUES)

    def project(name, x):
        weights = variables["params"][name]
        return references.dense(x, weights["kernel"]) + weights["bias"]

    projections = map(project, ("query", "key", "value"), (QUERIES, KEYS, VALUES))
    examples = zip(*projections, MASK, strict=True)
    expected = project(
        "out", np.stack([references.attention(*x, 2, mask) for *x, mask in examples])
    )
    actual = jax.jit(layer.apply)(variables, QUERIES, KEYS, VALUES, mask=MASK)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("normalize_qk", [False, True])
def test_real_attention_matches_flax_in_values_gradients_and_sown_weights(normalize_qk):
    options = {"num_heads": 2, "qkv_features": 18, "normalize_qk": normalize_qk}
    layer, flax_layer = nn.Attention(**options), flax.linen.MultiHeadAttention(**options)
    flax_variables = draw_variables(flax_layer, QUERIES, KEYS, VALUES)
    shapes = jax.eval_shape(layer.init, KEY, QUERIES, KEYS, VALUES)
    variables = jax.tree.map(lambda x, like: x.reshape(like.shape), flax_variables, shapes)
    # The first query sees no key.
    mask = np.float32(MASK[:, :1] & (np.arange(5) > 0)[:, None])

    def compute(layer, variables):
        def apply(*inputs):
            return layer.apply(
                variables, *inputs, mask=mask, sow_weights=True, mutable="intermediates"
            )

        y, backward, sown = jax.vjp(apply, QUERIES, KEYS, VALUES, has_aux=True)
        return y, backward(jnp.sin(y)), sown

    compute = jax.jit(compute, static_argnums=0)
    with jax.numpy_rank_promotion("allow"):
        expected = compute(flax_layer, flax_variables)
    chex.assert_trees_all_close(compute(layer, variables), expected, rtol=1e-4, atol=1e-4)


def test_decoding_matches_causal_attention():
    layer, decoder = nn.QuaternionAttention(3), nn.QuaternionAttention(3, decode=True)
    variables = draw_variables(layer, QUERIES)
    expected = jax.jit(layer.apply)(variables, QUERIES, mask=np.tri(5))
    shapes = jax.eval_shape(decoder.init, KEY, QUERIES)
    state = {"cache": jax.tree.map(jnp.zeros_like, shapes["cache"])}
    decode = jax.jit(lambda state, x: decoder.apply(variables | state, x, mutable="cache"))
    for index in range(5):
        y, state = decode(state, QUERIES[:, index, None])
        assert relative_error(y[:, 0], np.asarray(expected)[:, index]) < 1e-5
    with pytest.raises(ValueError, match="takes 1 position, got 5"):
        decode(state, QUERIES)


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_does_not_depend_on_the_shard_count(broadcast):
    layer = nn.QuaternionAttention(2, broadcast_dropout=broadcast, dropout_rate=0.3, axis_name="b")
    x = np.tile(normal(0, 1, 5, 8), (6, 1, 1))
    variables = draw_variables(nn.QuaternionAttention(2), x)

    def apply_in_shards(count):
        def apply(shard):
            return layer.apply(variables, shard, deterministic=False, rngs={"dropout": KEY})

        return jax.jit(jax.vmap(apply, axis_name="b"))(x.reshape(count, -1, 5, 8)).reshape(x.shape)

    y = apply_in_shards(1)
    chex.assert_trees_all_close(apply_in_shards(3), y, atol=1e-5)
    assert np.allclose(y[0], y[4], atol=1e-5) == broadcast
    assert not np.allclose(y, layer.apply(variables, x, deterministic=True), atol=1e-2)


@pytest.mark.parametrize("keys", [jax.random.PRNGKey(0), ops.example_keys(KEY, 2)], ids=["1", "2"])
def test_dropout_zeroes_and_rescales_the_weights(keys):
    zeros, identity = np.zeros((2, 64, 4)), np.tile(np.eye(64), (2, 1, 1))
    weights = 64 * ops.multi_head_attention(
        zeros, zeros, identity, 1, dropout_keys=keys, dropout_rate=0.75
    )
    assert np.unique(weights).tolist() == [0, 4]
    assert weights.mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("name", ["DUAL_QUATERNION", "ROTATION", "GREY_AXIS"])
def test_projections_start_with_unit_gain(name):
    layer, x = nn.Attention(2, algebra=getattr(nn.algebras, name)), normal(0, 32, 1, 192)
    variables = jax.jit(layer.init, compiler_options=RUN_ONCE_OPTIONS)(KEY, x)
    dense = nn.Dense(192, algebra=layer.algebra)
    y = jax.jit(dense.apply)({"params": variables["params"]["query"]}, x)
    assert y.var() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("shape", [(5, 8), (2, 3, 5, 8)])
def test_batch_axes_and_half_precision(shape):
    layer = nn.QuaternionAttention(2, jnp.bfloat16, dropout_rate=0.5, broadcast_dropout=False)
    y, _ = jax.eval_shape(
        lambda x: layer.init_with_output(KEY, x, deterministic=False), np.ones(shape)
    )
    assert (y.shape, y.dtype) == (shape, jnp.bfloat16)


@pytest.mark.parametrize(
    ("num_heads", "arguments", "message"),
    [
        (2, {}, "qkv_features.*multiple of 4 in each of 2 heads, got 12"),
        (0, {}, "num_heads must be positive, got 0"),
        (3, {"inputs_v": VALUES}, "inputs_v requires inputs_k"),
        (3, {"inputs_k": KEYS[:1]}, "query and key may differ only in length"),
        (3, {"inputs_k": KEYS, "inputs_v": QUERIES}, "key and value may differ only in channels"),
        (3, {"mask": MASK}, r"broadcast to the shape \(3, 3, 5, 5\), got \(3, 2, 5, 7\)"),
    ],
)
def test_invalid_arguments(num_heads, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: nn.QuaternionAttention(num_heads).init(KEY, QUERIES, **arguments))
