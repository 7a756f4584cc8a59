import dataclasses

import flax.linen
import jax
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax import nn
from qcnn_jax.config import base_config
from qcnn_jax.errors import UserError
from qcnn_jax.models.algebra_specs import get_algebra_spec
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.tasks.task_model import RUN_ONCE_OPTIONS
from tests.references import normal
from tests.tiny import create_tiny_config

# Dual numbers, scaled so that a real initializer would have the wrong gain.
SCALED_DUAL = nn.Algebra.from_table([[[3, 0], [0, 3]], [[0, 3], [0, 0]]])
WITHOUT_CONVERSION = nn.algebras.UNSCALED_ROTATION
OWN_INIT = dataclasses.replace(SCALED_DUAL, kernel_init=jax.nn.initializers.ones)

IN_CHANNELS, OUT_CHANNELS = 192, 320
GLOROT_GAIN = 2 * IN_CHANNELS / (IN_CHANNELS + OUT_CHANNELS)
GAINS = {
    "he": 2,
    "he_uniform": 2,
    "glorot": GLOROT_GAIN,
    "uniform_modulus": GLOROT_GAIN,
    "published": 1 / 3,
}


def create_clifford():
    return nn.Algebra.clifford(1, 2)


def create_invalid_clifford():
    return nn.Algebra.clifford(9, 0)


def create_spec(algebra, init="he"):
    config = base_config().model
    config.update(algebra=algebra, init=init)
    return get_algebra_spec(config)


class OneDense(flax.linen.Module):
    layers: LayerFactory

    @flax.linen.compact
    def __call__(self, x):
        return self.layers.dense(x, OUT_CHANNELS, use_bias=False)


def measure_channel_gains(algebra, init):
    model = OneDense(LayerFactory(create_spec(algebra, init), init))
    apply = jax.jit(model.init_with_output, compiler_options=RUN_ONCE_OPTIONS)
    y, _ = apply(jax.random.key(0), normal(0, 64, IN_CHANNELS))
    return np.square(y).mean(0)


@pytest.mark.parametrize(
    ("algebra", "init"),
    [
        *((name, init) for name in ("dual_quaternion", "rotation") for init in GAINS),
        *((name, "he") for name in ("complex", "tessarine", "coquaternion", "octonion")),
        ("complex", "published"),
        ("octonion", "glorot"),
        (f"{__name__}:SCALED_DUAL", "he_uniform"),
        (f"{__name__}:create_clifford", "he"),
    ],
)
def test_initial_gain_is_that_of_the_real_initializer(algebra, init):
    assert measure_channel_gains(algebra, init).mean() == pytest.approx(GAINS[init], rel=0.07)


def test_dual_part_sums_twice_as_many_terms_as_the_primal_part():
    gains = measure_channel_gains("dual_quaternion", "he").reshape(-1, 2, 4).mean((0, 2))
    assert gains == pytest.approx([4 / 3, 8 / 3], rel=0.07)


def test_he_is_the_custom_algebras_own_initializer():
    assert create_spec(f"{__name__}:OWN_INIT").inits["he"].conv is jax.nn.initializers.ones
    assert create_spec(f"{__name__}:WITHOUT_CONVERSION").algebra is WITHOUT_CONVERSION


@pytest.mark.parametrize(
    ("algebra", "init", "message"),
    [
        ("octonions", "he", "Did you mean octonion?"),
        (f"{__name__}:MISSING", "he", "Cannot import the algebra"),
        (f"{__name__}:GAINS", "he", "must be a qcnn_jax.nn.Algebra.*Got dict"),
        (f"{__name__}:create_spec", "he", "Cannot create model.algebra=.*missing 1 required"),
        (f"{__name__}:create_invalid_clifford", "he", "at most 6, got p=9"),
        (f"{__name__}:WITHOUT_CONVERSION", "glorot", "only its own initializer.*init=glorot"),
    ],
)
def test_invalid_algebra(algebra, init, message):
    with pytest.raises(UserError, match=message):
        create_spec(algebra, init)


def test_run_of_a_custom_algebra_opens_only_with_that_algebra(tmp_path, monkeypatch):
    name, workdir = f"{__name__}:SCALED_DUAL", tmp_path / "run"
    changes = {"model.name": "mlp", "model.algebra": name, "train.epochs": 1, "augment.shift": 0}
    result = qcnn_jax.train(create_tiny_config(changes), workdir)
    with pytest.raises(UserError, match="imported only on request"):
        qcnn_jax.load(workdir)
    assert qcnn_jax.evaluate(workdir, algebra=name)["test_loss"] == result["test_loss"]
    images = np.random.default_rng(0).integers(256, size=(3, 20, 20, 3), dtype=np.uint8)
    qcnn_jax.export(workdir, tmp_path / "model.jax", algebra=name)
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    expected = qcnn_jax.load(workdir, algebra=name)(images)
    np.testing.assert_allclose(exported.call(images), expected, atol=1e-5)
    # The weights of another table have the same shapes.
    monkeypatch.setitem(globals(), "SCALED_DUAL", nn.algebras.COMPLEX)
    with pytest.raises(UserError, match="outputs differ"):
        qcnn_jax.load(workdir, algebra=name)
