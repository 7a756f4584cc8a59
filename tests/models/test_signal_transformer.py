import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax.config import base_config
from qcnn_jax.models.algebra_specs import ALGEBRAS
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.models.signal_transformer import SignalTransformer
from tests.references import normal

KEY = jax.random.key(0)


def create_model(**settings):
    config = base_config()
    config.model.update(**settings)
    return SignalTransformer(LayerFactory.from_config(config), 5)


@pytest.mark.parametrize("algebra", ALGEBRAS)
def test_every_algebra_gives_logits_at_an_uneven_width(algebra):
    model = create_model(algebra=algebra, width=0.3)
    y, _ = jax.eval_shape(model.init_with_output, KEY, jnp.ones((2, 21, 7)))
    assert y.shape == (2, 5)


@pytest.mark.parametrize(("length", "token_count"), [(16, 8), (128, 32), (129, 17), (10_000, 20)])
def test_token_count_is_bounded(length, token_count):
    params = jax.eval_shape(create_model().init, KEY, jnp.ones((1, length, 6)))["params"]
    assert params["positions"].shape == (token_count, 64)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) < 75_000


def test_every_parameter_gets_a_gradient():
    model, x = create_model(algebra="real", width=0.25), normal(0, 3, 16, 2)
    variables = jax.jit(model.init)(KEY, x)
    gradients = jax.jit(jax.grad(lambda v: jnp.square(model.apply(v, x)).sum()))(variables)
    for path, gradient in jax.tree.leaves_with_path(gradients):
        # The keys' bias adds one constant to all the scores of a query.
        assert np.any(gradient) or "['key']['bias']" in jax.tree_util.keystr(path)
