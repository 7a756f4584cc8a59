"""The command trains a user's NNX module without a manual bridge."""

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax import nnx, ops
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import build_custom_model, get_custom_config_keys
from tests.models.test_interceptors import assert_shard_independent, build_model
from tests.references import normal
from tests.tiny import create_tiny_config, load_last_state

# It compiles faster than the default initializers.
INIT = jax.nn.initializers.uniform(0.3)


class Net(flax.nnx.Module):
    def __init__(self, num_classes, *, rngs):
        self.blocks = flax.nnx.List(
            [
                nnx.QuaternionConv(4, 8, (3, 3), 3, kernel_init=INIT, rngs=rngs),
                nnx.QuaternionBatchNorm(8, whiten=False, momentum=0.5, rngs=rngs),
                flax.nnx.Dropout(0.25, rngs=rngs),
            ]
        )
        # Not a variable, but it depends on the seed.
        self.offset = jax.random.normal(rngs.params(), (1, 8))
        self.head = flax.nnx.Linear(8, num_classes, kernel_init=INIT, rngs=rngs)

    def __call__(self, images):
        x = ops.encode_pixels(images)
        for block in self.blocks:
            x = block(x)
        return self.head(flax.nnx.relu(x).mean((1, 2)) + self.offset)


class CallRngsNet(flax.nnx.Module):
    def __init__(self, config, num_classes, rngs):
        self.norm = nnx.EquivariantBatchNorm(4, rngs=rngs)
        self.dropout = flax.nnx.Dropout(config.model.dropout)
        self.head = nnx.Linear(4, num_classes, kernel_init=INIT, rngs=rngs)

    def __call__(self, images, rngs):
        x = self.dropout(self.norm(ops.encode_pixels(images)), rngs=rngs)
        return self.head(jnp.square(x).mean((1, 2)))


class FixedSeed(Net):
    def __init__(self, num_classes):
        super().__init__(num_classes, rngs=flax.nnx.Rngs(0))


@pytest.mark.parametrize("factory", [Net, CallRngsNet])
def test_dropout_follows_the_key_and_not_the_shard_count(factory):
    model = build_model(factory)
    assert_shard_independent(model)
    variables, images = jax.jit(model.init)(jax.random.key(0)), normal(0, 1, 6, 6, 8, 3)

    def apply(images, seed):
        return model.apply(variables, images, train=True, key=jax.random.key(seed))[0]

    apply = jax.jit(jax.vmap(apply, (0, None), axis_name="batch"))
    assert not np.allclose(apply(images, 1), apply(images, 2))


def test_model_trains_resumes_predicts_and_exports(tmp_path):
    name, workdir = f"{__name__}:Net", tmp_path / "run"
    for epochs in (1, 2):
        config = create_tiny_config({"model.name": name, "train.epochs": epochs}, custom=True)
        result = qcnn_jax.train(config, workdir)
    assert result["parameters"] == (9 * 8 + 8) + (2 + 8) + (8 * 9 + 9)
    assert result["multiply_adds"] == 7 * 7 * 9 * 4 * 8 + 8 * 9
    statistics = jax.tree.leaves(load_last_state(workdir)["variables"]["batch_stats"])
    assert [np.isin(leaf, (0, 1)).any() for leaf in statistics] == [False, False]
    evaluated = qcnn_jax.evaluate(workdir, model=name, batch_size=4)
    assert evaluated["test_loss"] == pytest.approx(result["test_loss"], rel=1e-5)
    images = np.random.default_rng(0).integers(256, size=(3, 20, 20, 3), dtype=np.uint8)
    qcnn_jax.export(workdir, tmp_path / "model.jax", model=Net)
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    expected = qcnn_jax.load(workdir, model=Net)(images)
    np.testing.assert_allclose(exported.call(images), expected, atol=1e-5)


def test_config_reaches_only_a_model_that_names_it():
    assert not get_custom_config_keys(Net)
    assert "model.dropout" in get_custom_config_keys(CallRngsNet)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (FixedSeed, "needs a parameter named rngs"),
        (lambda: flax.nnx.Dropout(0.5), "needs a parameter named rngs"),
        (flax.nnx.Dropout(0.5), "not an instance"),
        (lambda layers, rngs: None, "any of num_classes, rngs that it names: missing.*layers"),
        (lambda rngs: None, "must return a flax.nnx.Module, not NoneType"),
    ],
)
def test_invalid_factory(factory, message):
    with pytest.raises(UserError, match=message):
        build_custom_model(factory, num_classes=3, layers=None).init(jax.random.key(0), np.ones(1))
