import flax.linen
import jax
import numpy as np
import pytest

from qcnn_jax import nn, ops
from qcnn_jax.nn import initializers
from tests.references import normal

KEY = jax.random.key(0)


def compute_glorot_gain(fan_in, fan_out):
    return 2 * fan_in / (fan_in + fan_out)


def estimate_l1_axis_factor():
    """E|w|² / E m² when the axis has unit L1 norm."""
    axis = np.random.default_rng(0).uniform(-1, 1, (100_000, 3))
    return (1 + ((axis**2).sum(1) / np.abs(axis).sum(1) ** 2).mean()) / 2


@pytest.mark.parametrize("shape", [(4, 48, 160), (4, 3, 3, 64, 16)], ids=["dense", "conv"])
@pytest.mark.parametrize(
    ("init", "gain"),
    [
        (initializers.polar_he(), lambda *_: 2),
        (initializers.polar_glorot(), compute_glorot_gain),
        (
            initializers.uniform_modulus(),
            lambda *fans: estimate_l1_axis_factor() * compute_glorot_gain(*fans),
        ),
        (flax.linen.initializers.he_normal(), lambda *_: 2),
    ],
    ids=["he", "glorot", "uniform_modulus", "flax_he"],
)
def test_measured_gain(init, gain, shape):
    kernel = jax.jit(init, static_argnums=1)(KEY, shape)
    x = normal(0, 16, 7, 7, 4 * shape[-2])
    if len(shape) == 3:
        y = ops.quaternion_dense(x, kernel)
    else:
        y = ops.quaternion_conv(x, kernel, padding="VALID")
    assert float(y.var()) == pytest.approx(gain(*shape[-2:]), rel=0.05)


def test_polar_modulus_is_chi_with_four_degrees():
    kernel = np.asarray(initializers.polar_he()(KEY, (4, 200, 300)))
    squared = (kernel**2).sum(0) * 2 * 200
    assert (squared.mean(), squared.var()) == pytest.approx((4, 8), rel=0.04)
    assert kernel.var((1, 2)) / kernel.var((1, 2)).sum() == pytest.approx(
        [1 / 2, 1 / 6, 1 / 6, 1 / 6], rel=0.04
    )
    assert np.abs(np.corrcoef(kernel.reshape(4, -1)) - np.eye(4)).max() < 0.02


def test_weights_are_independent_between_layers_and_reproducible():
    init = jax.jit(flax.linen.Sequential([nn.QuaternionDense(128), nn.QuaternionDense(128)]).init)
    first, second = (p["kernel"] for p in init(KEY, np.ones(128))["params"].values())
    assert abs(np.corrcoef(abs(first).ravel(), abs(second).ravel())[0, 1]) < 0.2
    np.testing.assert_array_equal(first, init(KEY, np.ones(128))["params"]["layers_0"]["kernel"])
