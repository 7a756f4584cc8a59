import jax
import jax.numpy as jnp
import numpy as np

from qcnn_jax import nn

KEY = jax.random.key(0)


def test_dropout_mask_is_independent_of_the_device_count():
    layer, x = nn.QuaternionDropout(0.5, deterministic=False, axis_name="d"), jnp.ones((8, 24))
    drop = jax.vmap(lambda x: layer.apply({}, x, rngs={"dropout": KEY}), axis_name="d")
    np.testing.assert_array_equal(drop(x[None])[0], drop(x.reshape(4, 2, 24)).reshape(8, 24))
    assert set(np.unique(drop(x[None]))) == {0, 2}
    assert nn.QuaternionDropout(0.5).apply({}, x, deterministic=True) is x


def test_rate_one_needs_no_random_stream():
    y = nn.QuaternionDropout(1.0).apply({}, jnp.ones((2, 8)), deterministic=False)
    np.testing.assert_array_equal(y, np.zeros((2, 8)))
