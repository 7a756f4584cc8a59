import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import ops


@pytest.mark.parametrize("rate", [0.25, 0.1, 0.001])
def test_dropout_has_the_exact_rate_and_keeps_the_mean(rate):
    keys = ops.example_keys(jax.random.key(0), 6)
    y = np.asarray(ops.dropout(jnp.ones((6, 333, 501)), keys, rate))
    assert (y == 0).mean() == pytest.approx(rate, abs=4 * np.sqrt(rate / y.size))
    assert y.max() == pytest.approx(1 / (1 - rate))
    assert abs(np.corrcoef(y[0].ravel(), y[1].ravel())[0, 1]) < 0.02


def test_example_keys_depend_on_the_global_index():
    key = jax.random.key(3)
    split = jax.vmap(lambda _: ops.example_keys(key, 2, "d"), axis_name="d")(jnp.arange(3))
    assert (split.ravel() == ops.example_keys(key, 6)).all()


def test_dropout_keeps_or_drops_whole_quaternions():
    keys = ops.example_keys(jax.random.key(0), 30)
    y = np.asarray(ops.quaternion_dropout(jnp.ones((30, 50, 12)), keys, 0.3)).reshape(-1, 4)
    assert (y == y[:, :1]).all()
    assert ((y == 0).mean(), y.mean()) == pytest.approx((0.3, 1), abs=0.03)


@pytest.mark.parametrize("dropout", [ops.dropout, ops.quaternion_dropout])
def test_rate_one_gives_zero_values_and_gradients(dropout):
    keys = ops.example_keys(jax.random.key(0), 2)
    y, backward = jax.vjp(lambda x: dropout(x, keys, 1.0), jnp.full((2, 8), jnp.inf))
    np.testing.assert_array_equal([y, *backward(jnp.ones_like(y))], 0)
    with pytest.raises(ValueError, match=r"between 0 and 1, got 1\.5"):
        dropout(y, keys, 1.5)
