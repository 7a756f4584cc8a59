"""Multiply-adds of layers in custom models, for a sequence of 6 rows of 24 channels."""

import flax.linen
import flax.nnx
import jax
import pytest

from qcnn_jax import nn, nnx
from tests.models.test_interceptors import build_model

ATTENTION = 6 * 24 * 8 * 2 + 4 * 24 * 8 * 2 + 2 * 6 * 4 * 8
GRU = 6 * 3 * 8 * (24 + 8)


class LinenSequenceModel(flax.linen.Module):
    apply_layer: object

    @flax.linen.compact
    def __call__(self, images):
        return self.apply_layer(images.reshape(-1, 6, 24))


class NnxSequenceModel(flax.nnx.Module):
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, images):
        return self.layer(images.reshape(-1, 6, 24))


@pytest.mark.parametrize(
    ("apply_layer", "expected"),
    [
        (lambda x: nn.QuaternionAttention(2, qkv_features=8)(x, inputs_k=x[:, :4]), ATTENTION),
        (lambda x: flax.linen.MultiHeadAttention(2, qkv_features=8)(x, x[:, :4]), ATTENTION),
        (lambda x: flax.linen.RNN(nn.QuaternionGRUCell(8))(x), GRU),
        (lambda x: flax.linen.RNN(flax.linen.GRUCell(8))(x), GRU),
        (lambda x: flax.linen.RNN(nn.QuaternionLSTMCell(8))(inputs=x), GRU * 4 // 3),
        (lambda x: nn.EquivariantDense(8)(x), 6 * 4 * 6 * 2),
        (lambda x: nn.EquivariantConv(8, 3, strides=2)(x), 3 * 3 * 4 * 6 * 2),
        (lambda x: nn.EquivariantGate()(x), 6 * 12 * 6),
        (lambda x: nn.HamiltonProduct()(x), 6 * (4 * 6 * 6 + 16 * 6)),
        (lambda x: nn.VectorReadout(15)(x), 6 * 3 * 6 * 5),
        (lambda x: nn.RotationReadout()(x), 6 * 3 * 6 * 2),
    ],
)
def test_linen_layer(apply_layer, expected):
    assert build_model(lambda: LinenSequenceModel(apply_layer)).multiply_adds == expected


@pytest.mark.parametrize(
    ("create_layer", "expected"),
    [
        (lambda rngs: nnx.QuaternionConvTranspose(24, 8, 3, 2, rngs=rngs), 6 * 3 * 24 * 8),
        (lambda rngs: nnx.EquivariantLinear(24, 8, rngs=rngs), 6 * 4 * 6 * 2),
        (lambda rngs: nnx.RotationReadout(24, rngs=rngs), 6 * 3 * 6 * 2),
        (lambda rngs: flax.nnx.RNN(flax.nnx.GRUCell(24, 8, rngs=rngs), rngs=rngs), GRU),
        (
            lambda rngs: flax.nnx.MultiHeadAttention(2, 24, 8, decode=False, rngs=rngs),
            4 * 6 * 24 * 8 + 2 * 6 * 6 * 8,
        ),
    ],
)
def test_nnx_layer(create_layer, expected):
    assert build_model(lambda rngs: NnxSequenceModel(create_layer(rngs))).multiply_adds == expected


@pytest.mark.parametrize(
    ("apply_layer", "expected"),
    [
        (lambda x: nn.QuaternionDense(8)(x), 6 * 24 * 8),
        (lambda x: flax.linen.Conv(8, 3, strides=2)(x), 3 * 3 * 24 * 8),
        (lambda x: nn.Conv(24, 3, feature_group_count=24)(x), 6 * 3 * 24),
        (lambda x: flax.linen.RNN(flax.linen.GRUCell(8))(flax.linen.LayerNorm()(x)), GRU),
    ],
)
def test_direct_algorithms_execute_the_nominal_count(apply_layer, expected):
    assert build_model(lambda: LinenSequenceModel(apply_layer)).executed_multiply_adds == expected


def test_executed_count_includes_the_decomposition_at_the_training_batch_size():
    def create_layers(rngs):
        dense = nnx.QuaternionLinear(1024, 512, rngs=rngs)
        return flax.nnx.Sequential(nnx.Linear(24, 1024, rngs=rngs), dense)

    model = build_model(lambda rngs: NnxSequenceModel(create_layers(rngs)))
    model.config.train.batch_size = 16 * jax.device_count()
    # Eight products, and an 8x4 matrix for each input, each output and, once a batch, each weight.
    expected = 6 * (8 * 256 * 128 + 32 * (256 + 128)) + 32 * 256 * 128 // 16
    assert [layer.executed_multiply_adds for layer in model.layers] == [6 * 24 * 1024, expected]
