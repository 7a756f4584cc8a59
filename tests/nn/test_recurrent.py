import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn
from tests import references
from tests.nn.variables import draw_variables
from tests.references import normal, relative_error

KEY = jax.random.key(0)


def test_lstm_under_rnn_matches_a_float64_loop():
    x = normal(0, 3, 5, 8)
    model = flax.linen.RNN(nn.QuaternionLSTMCell(28, bias_init=jax.nn.initializers.normal(1)))
    y, variables = jax.jit(model.init_with_output)(KEY, x)
    weights = jax.device_get(variables["params"]["cell"])
    cell = hidden = np.zeros((3, 28))
    for step in range(5):
        gates = references.dense(x[:, step], weights["input_kernel"]) + weights["bias"]
        i, f, g, o = np.split(gates + references.dense(hidden, weights["recurrent_kernel"]), 4, 1)
        cell = cell / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        hidden = np.tanh(cell) / (1 + np.exp(-o))
        assert relative_error(y[:, step], hidden) < 1e-5
    gradients = jax.jit(jax.grad(lambda v: model.apply(v, x).sum()))(variables)
    assert all(leaf.all() for leaf in jax.tree.leaves(gradients))


def test_lstm_types_and_widths():
    model = flax.linen.RNN(nn.QuaternionLSTMCell(8, dtype=jnp.bfloat16))
    assert jax.eval_shape(model.init_with_output, KEY, jnp.ones((1, 2, 4)))[0].dtype == "bfloat16"
    with pytest.raises(ValueError, match="multiples of 4, got 10 features"):
        flax.linen.RNN(nn.QuaternionLSTMCell(10)).init(KEY, jnp.ones((1, 2, 4)))


@pytest.mark.parametrize(
    ("algebra", "dense", "names"),
    [
        (nn.algebras.HAMILTON, references.dense, ["kernel"]),
        (nn.algebras.ROTATION, references.rotation_dense, ["kernel", "scale"]),
        (nn.algebras.phm(2), references.phm_dense, ["kernel", "rule"]),
    ],
    ids=["quaternion", "rotation", "phm"],
)
def test_gru_under_rnn_matches_a_float64_loop(algebra, dense, names):
    x, model = normal(0, 3, 5, 8), flax.linen.RNN(nn.QuaternionGRUCell(28, algebra=algebra))
    variables = draw_variables(model, x)
    y, weights = jax.jit(model.apply)(variables, x), variables["params"]["cell"]

    def compute_terms(prefix, x):
        return np.split(dense(np.float64(x), *(weights[f"{prefix}_{n}"] for n in names)), 3, 1)

    hidden, biases = np.zeros((3, 28)), np.split(weights["bias"], 4)
    for step in range(5):
        inputs, states = compute_terms("input", x[:, step]), compute_terms("recurrent", hidden)
        reset, update = (1 / (1 + np.exp(-inputs[i] - states[i] - biases[i])) for i in (0, 1))
        candidate = np.tanh(inputs[2] + biases[2] + reset * (states[2] + biases[3]))
        hidden = (1 - update) * candidate + update * hidden
        assert relative_error(y[:, step], hidden) < 1e-5


def test_real_gru_matches_flax():
    arguments = (6, jax.nn.hard_sigmoid, jax.nn.softplus)
    hidden, x, flax_cell = normal(0, 3, 6), normal(1, 3, 5), flax.linen.GRUCell(*arguments)
    variables = draw_variables(flax_cell, hidden, x)

    def concatenate(parameter, *layers):
        return np.concatenate([variables["params"][layer][parameter] for layer in layers], -1)

    params = {
        "input_kernel": concatenate("kernel", "ir", "iz", "in"),
        "recurrent_kernel": concatenate("kernel", "hr", "hz", "hn"),
        "bias": concatenate("bias", "ir", "iz", "in", "hn"),
    }
    actual = jax.jit(nn.GRUCell(*arguments).apply)({"params": params}, hidden, x)
    np.testing.assert_allclose(actual, jax.jit(flax_cell.apply)(variables, hidden, x), atol=1e-6)


def test_gru_gates_start_with_unit_gain():
    cell, hidden, x = nn.QuaternionGRUCell(128), normal(0, 16, 128), normal(1, 16, 192)
    params = jax.jit(cell.init)(KEY, hidden, x)["params"]
    for inputs, name in ((x, "input_kernel"), (hidden, "recurrent_kernel")):
        assert references.dense(inputs, params[name]).var() == pytest.approx(1, rel=0.1)


def test_gru_types_and_widths():
    cell = nn.QuaternionGRUCell(8, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    y, _ = jax.eval_shape(flax.linen.RNN(cell).init_with_output, KEY, jnp.ones((1, 2, 4)))
    assert y.dtype == "bfloat16"
    with pytest.raises(ValueError, match="multiples of 4, got 8 features and 6 input channels"):
        flax.linen.RNN(cell).init(KEY, jnp.ones((1, 2, 6)))
