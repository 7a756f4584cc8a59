import chex
import flax.linen
import jax
import pytest

from qcnn_jax import nn, ops
from tests.references import normal

KEY = jax.random.key(0)


@pytest.mark.parametrize(("side", "classes"), [(5, 3), (21, 100)])
def test_capsule_layers_stack_and_start_unsaturated(side, classes):
    primary = nn.PrimaryCapsules(24, (3, 3), strides=2, size=6, algebra=nn.algebras.HAMILTON)
    layers = [primary, nn.RoutedCapsules(7, 5, use_bias=True), nn.RoutedCapsules(classes, 9)]
    y, _ = jax.jit(flax.linen.Sequential(layers).init_with_output)(KEY, normal(0, 2, side, side, 8))
    chex.assert_shape(y, (2, classes, 9))
    assert 0.02 < ops.capsule_lengths(y).mean() < 0.7
