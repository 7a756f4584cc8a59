"""Properties that every exported module has."""

import chex
import flax.linen
import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from qcnn_jax import nn
from tests.ops.test_sharding import assert_sharded_batch_matches
from tests.references import normal, sample_integers
from tests.tiny import four_devices

KEY = jax.random.key(0)
IMAGES, SEQUENCES = (4, 4, 6, 12), (4, 3, 12)
# The named linear layers differ from these only in their product, which tests/ops covers.
MODULES = {
    "Dense": (nn.QuaternionDense(64), SEQUENCES),
    "Conv": (nn.QuaternionConv(8, (3, 3), padding="REFLECT"), IMAGES),
    "Conv with two batch axes": (nn.RotationConv(8, 3, padding="CAUSAL"), IMAGES),
    "ConvTranspose": (nn.PHMConvTranspose(8, 3, strides=2, padding="CIRCULAR"), SEQUENCES),
    "BatchNorm": (nn.BatchNorm(use_running_average=False), IMAGES),
    "whitening": (nn.QuaternionBatchNorm(use_running_average=False), IMAGES),
    "shared variance": (nn.QuaternionBatchNorm(use_running_average=False, whiten=False), IMAGES),
    "QuaternionLayerNorm": (nn.QuaternionLayerNorm(), IMAGES),
    "QuaternionRMSNorm": (nn.QuaternionRMSNorm(), IMAGES),
    "QuaternionGroupNorm": (nn.QuaternionGroupNorm(3), IMAGES),
    "QuaternionAttention": (
        nn.QuaternionAttention(3, dropout_rate=0.3, broadcast_dropout=False, deterministic=False),
        SEQUENCES,
    ),
    "QuaternionDropout": (nn.QuaternionDropout(0.3, deterministic=False), IMAGES),
    "MagnitudeMaxPool": (nn.MagnitudeMaxPool(), IMAGES),
    "EquivariantDense": (nn.EquivariantDense(8), SEQUENCES),
    "EquivariantConv": (nn.EquivariantConv(8, 3, strides=2), IMAGES),
    "EquivariantBatchNorm": (nn.EquivariantBatchNorm(use_running_average=False), SEQUENCES),
    "EquivariantGate": (nn.EquivariantGate(), SEQUENCES),
    "HamiltonProduct": (nn.HamiltonProduct(), SEQUENCES),
    "VectorReadout": (nn.VectorReadout(6), SEQUENCES),
    "Magnitude": (nn.Magnitude(), IMAGES),
    "ModReLU": (nn.ModReLU(), IMAGES),
    "DenseQuadratic": (nn.DenseQuadratic(), SEQUENCES),
    "ConvQuadratic": (nn.ConvQuadratic(per_neuron=True), IMAGES),
    "PrimaryCapsules": (nn.PrimaryCapsules(8, (3, 3), size=4), IMAGES),
    "RoutedCapsules": (nn.RoutedCapsules(2, 4, use_bias=True), SEQUENCES),
    "CapsuleDecoder": (nn.CapsuleDecoder((3, 3), hidden=(5,)), SEQUENCES),
}


def prepare_module(module, shape):
    """Returns a function of the input and the variables, and random variables."""
    shapes = jax.eval_shape(module.init, KEY, np.ones(shape, np.float32))

    def apply(x, variables):
        return module.apply(variables, x, mutable="batch_stats", rngs={"dropout": KEY})

    return apply, jax.tree.map(lambda leaf: normal(1, *leaf.shape) / 3, shapes)


@pytest.mark.parametrize("name", [*MODULES, "QuaternionLSTMCell"])
def test_integer_and_bool_inputs_match_floats(name):
    module, shape = MODULES.get(name, (flax.linen.RNN(nn.QuaternionLSTMCell(8)), SEQUENCES))
    apply, variables = prepare_module(module, shape)
    apply = jax.jit(apply)
    for dtype in (np.uint8, bool):
        x = sample_integers(0, shape, dtype)
        actual = jax.tree.map(np.float32, apply(x, variables))
        chex.assert_trees_all_close(actual, apply(np.float32(x), variables), rtol=1e-4, atol=1e-4)


@four_devices
@pytest.mark.parametrize("name", MODULES)
def test_module_on_a_sharded_batch(name):
    module, shape = MODULES[name]
    apply, variables = prepare_module(module, shape)
    x = normal(0, *shape)
    assert_sharded_batch_matches(apply, x, variables)
    # Initialization also works without a mesh context.
    sharding = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    y, _ = jax.eval_shape(module.init_with_output, KEY, jax.device_put(x, sharding))
    assert y.sharding.spec[0] == "data"
