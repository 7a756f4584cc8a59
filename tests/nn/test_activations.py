import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn, ops
from tests.references import normal, relative_error

KEY = jax.random.key(0)


def evaluate_polynomial(x, y, coefficients):
    x, y = np.asarray(x, float), np.asarray(y, float)
    a, b, c, d, e, f = np.moveaxis(np.asarray(coefficients, float), -1, 0)
    return a * x**2 + b * y**2 + c * x * y + d * x + e * y + f


@pytest.mark.parametrize("per_neuron", [False, True])
@pytest.mark.parametrize(
    ("layer", "options", "shape", "neurons", "first", "second"),
    [
        (nn.DenseQuadratic, {}, (3, 64), (32,), np.s_[:, :32], np.s_[:, 32:]),
        (nn.ConvQuadratic, {}, (2, 3, 10, 4), (3, 5, 1), np.s_[:, :, ::2], np.s_[:, :, 1::2]),
        (
            nn.ConvQuadratic,
            {"pairing": "channels"},
            (2, 3, 5, 8),
            (4,),
            np.s_[..., :4],
            np.s_[..., 4:],
        ),
    ],
)
def test_quadratic_layers_match_reference(
    layer, options, shape, neurons, first, second, per_neuron
):
    module, x = (
        layer(per_neuron=per_neuron, coefficient_init=jax.nn.initializers.normal(1.0), **options),
        normal(0, *shape),
    )
    y, variables = module.init_with_output(KEY, x)
    coefficients = variables["params"]["coefficients"]
    assert coefficients.shape == ((*neurons, 6) if per_neuron else (6,))
    assert relative_error(y, evaluate_polynomial(x[first], x[second], coefficients)) < 1e-6


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.DenseQuadratic(), (2, 7)), (nn.ConvQuadratic(per_neuron=True), (2, 4, 7, 6))],
)
def test_odd_width_raises(layer, shape):
    with pytest.raises(ValueError, match="even width, got 7"):
        layer.init(KEY, jnp.ones(shape))


def test_magnitude_layers_match_their_ops():
    x = normal(0, 2, 5, 7, 12)
    shrink = nn.ModReLU(jax.nn.initializers.constant(-1))
    model = flax.linen.Sequential([shrink, nn.MagnitudeMaxPool(3, 2, "SAME"), nn.Magnitude()])
    pooled = ops.magnitude_max_pool(ops.mod_relu(x, -1), 3, strides=2, padding="SAME")
    y, variables = jax.jit(model.init_with_output)(KEY, x)
    chex.assert_trees_all_close(y, ops.magnitude(pooled), atol=1e-6)
    chex.assert_shape(variables["params"]["layers_0"]["bias"], (3,))
