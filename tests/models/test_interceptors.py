"""Flax's layers in a custom model train the same on any number of devices, or are rejected."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qcnn_jax
from qcnn_jax import ops
from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.models.interceptors import intercept_flax_layers
from qcnn_jax.tasks.probing import check_shard_independence
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.step import TrainingProgram
from tests.models.test_custom import FlaxLayers, create_custom_config
from tests.references import normal
from tests.tiny import assert_train_raises, create_tiny_config, four_devices, load_last_state


class ScaledDropout(nn.Dropout):
    def __call__(self, x, deterministic=None):
        return 2 * super().__call__(x, deterministic)


class InheritedDropout(nn.Dropout):
    pass


def apply_mapped_batch_norm(x, train):
    axes = {"params": None, "batch_stats": None}
    mapped = nn.vmap(nn.BatchNorm, axes, {"params": False}, 1, 1, axis_name="position")
    return mapped(not train, axis_name="position")(x)


def apply_per_example_noise(x, train, module):
    if not train:
        return x
    keys = ops.example_keys(module.make_rng("dropout"), len(x), "batch")
    return x + jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)


def apply_stochastic_depth(x, train, module):
    return x * jax.random.bernoulli(module.make_rng("dropout"), 0.9, (len(x), 1, 1)) if train else x


INDEPENDENT_LAYERS = {
    "dropout subclass": lambda x, train, _: ScaledDropout(0.5)(x, not train),
    "inherited dropout": lambda x, train, _: InheritedDropout(0.5)(x, not train),
    "own axis name": lambda x, train, _: apply_mapped_batch_norm(x, train),
    "example keys": apply_per_example_noise,
    "quaternion attention dropout": lambda x, train, _: qcnn_jax.nn.QuaternionAttention(
        1, dropout_rate=0.5, broadcast_dropout=False, deterministic=not train
    )(x),
    "broadcast attention dropout": lambda x, train, _: nn.MultiHeadAttention(
        2, dropout_rate=0.5, deterministic=not train
    )(x),
}
DEPENDENT_LAYERS = {
    "per-example attention dropout": lambda x, train, _: nn.MultiHeadAttention(
        2, dropout_rate=0.5, broadcast_dropout=False, deterministic=not train
    )(x),
    "stochastic depth": apply_stochastic_depth,
    "own batch statistics": lambda x, train, _: x - x.mean(0, keepdims=True) if train else x,
}


class OneLayer(nn.Module):
    num_classes: int
    layer_name: str = "stochastic depth"

    @nn.compact
    def __call__(self, images, train=False):
        x = nn.Dense(4)(images[:, 0, :5])
        x = (INDEPENDENT_LAYERS | DEPENDENT_LAYERS)[self.layer_name](x, train, self)
        return nn.Dense(self.num_classes)(jnp.tanh(x).reshape(len(x), -1))


class ScaledNnxDropout(nnx.Dropout):
    def __call__(self, x):
        return 2 * super().__call__(x)


class NnxNet(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.blocks = nnx.List([nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.scaled_dropout = ScaledNnxDropout(0.1, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.head = nnx.Linear(4, num_classes, rngs=rngs)

    def __call__(self, x, train=False):
        for block in self.blocks:
            x = block(x)
        x = self.scaled_dropout(self.dropout(nnx.relu(x))).mean((1, 2))
        return self.head(self.norm(x, use_running_average=not train))


def create_nnx_model(num_classes):
    return nnx.bridge.ToLinen(NnxNet, args=(num_classes,))


class Partitioned(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return nn.Dense(self.num_classes, kernel_init=init)(images.mean((1, 2)))


def build_model(factory):
    return TaskModel(create_custom_config("FlaxLayers"), DataSpec((6, 8, 3), tuple("abc")), factory)


def assert_shard_independent(model):
    variables, images = jax.jit(model.init)(jax.random.key(0)), normal(0, 6, 6, 8, 3)

    def apply_in_shards(count):
        def apply_shard(shard):
            return model.apply(variables, shard, train=True, key=jax.random.key(1))

        shards = images.reshape(count, -1, 6, 8, 3)
        logits, updated = jax.jit(jax.vmap(apply_shard, axis_name="batch"))(shards)
        return logits.reshape(6, 3), jax.tree.map(lambda x: x[-1], updated)

    chex.assert_trees_all_close(apply_in_shards(1), apply_in_shards(3), atol=1e-5)


@pytest.mark.parametrize("name", INDEPENDENT_LAYERS)
def test_layer_is_independent_of_shard_count(name):
    model = build_model(lambda num_classes: OneLayer(num_classes, name))
    assert_shard_independent(model)
    check_shard_independence(model)


@pytest.mark.parametrize("factory", [FlaxLayers, create_nnx_model])
def test_model_is_independent_of_shard_count_and_uses_tuned_convolution(factory):
    model = build_model(factory)
    assert_shard_independent(model)
    assert TrainingProgram.create(model).supports_multi_step_dispatch


@pytest.mark.parametrize("name", DEPENDENT_LAYERS)
def test_layer_that_depends_on_shard_count_is_detected(name):
    with pytest.raises(UserError, match="would train differently"):
        check_shard_independence(build_model(lambda num_classes: OneLayer(num_classes, name)))


@four_devices
def test_train_rejects_model_that_depends_on_device_count(tmp_path):
    config = create_tiny_config({"model.name": f"{__name__}:OneLayer"}, custom=True)
    assert_train_raises(config, tmp_path, "differently on 4 devices")


@pytest.mark.parametrize("name", ["create_nnx_model", "Partitioned"])
def test_bridged_and_partitioned_models_train_resume_and_load(name, tmp_path):
    model_name = f"{__name__}:{name}"
    for epochs in (1, 2):
        config = create_tiny_config({"model.name": model_name, "train.epochs": epochs}, custom=True)
        result = qcnn_jax.train(config, tmp_path)
    statistics = load_last_state(tmp_path)["variables"].get("batch_stats", {})
    assert len(jax.tree.leaves(statistics)) == (4 if name == "create_nnx_model" else 0)
    assert all(np.isin(leaf, (0, 1), invert=True).all() for leaf in jax.tree.leaves(statistics))
    # Evaluation uses running averages, so it does not depend on the batch.
    evaluated = qcnn_jax.evaluate(tmp_path, model=model_name, batch_size=4)
    assert evaluated["test_loss"] == pytest.approx(result["test_loss"], rel=1e-5)
    assert result["test_loss"] < np.log(9) + 0.2


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(128, (5,), padding="CAUSAL"), (8, 120, 128)),
        (nn.Conv(128, (3,), padding="CAUSAL", kernel_dilation=2), (8, 120, 128)),
        (
            nn.Conv(
                64, (5, 5), mask=np.ones((5, 5, 64, 64)) * np.c_[1, 1, 1, 0, 0].T[..., None, None]
            ),
            (8, 24, 20, 64),
        ),
    ],
)
def test_causal_flax_conv_ignores_later_positions(layer, shape):
    x = normal(0, *shape)
    variables = layer.init(jax.random.key(0), x)
    changed = np.where(np.indices(shape)[1] < 13, x, 1e9)
    with intercept_flax_layers(train=True, axis_name=None):
        apply = jax.jit(layer.apply)
        np.testing.assert_array_equal(
            apply(variables, changed)[:, :13], apply(variables, x)[:, :13]
        )
