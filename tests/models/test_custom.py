import json
import shutil
import subprocess
import sys
import zipfile

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.tasks.task_model import BATCH_AXIS, TaskModel
from qcnn_jax.training.step import TrainingProgram
from tests.data.images import create_image, write_image_directory
from tests.tiny import ROOT, create_tiny_config, read_metric_lines


class FlaxLayers(nn.Module):
    """Flax's own layers, with no reference to devices."""

    num_classes: int

    @nn.compact
    def __call__(self, x, training=False):
        x = nn.BatchNorm(not training)(nn.Conv(6, (3, 3), strides=2, use_bias=False)(x))
        x = nn.Dropout(0.3, broadcast_dims=(1, 2))(nn.relu(x), deterministic=not training)
        x = nn.Dropout(0.5, deterministic=not training)(x)
        x = qcnn_jax.nn.QuaternionBatchNorm(not training)(nn.Dense(8)(x))
        x = qcnn_jax.nn.QuaternionDropout(0.25, not training)(x)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


class Transposing(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(nn.relu(nn.ConvTranspose(6, (2, 2))(x)).max((1, 2)))


class TrainField(nn.Module):
    num_classes: int
    train: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(not self.train)(x.mean((1, 2)))
        self.sow("features", "pooled", x)
        x = nn.Dropout(0.5, deterministic=not self.train, rng_collection="other")(x)
        return nn.Dense(self.num_classes)(x)


class UnknownFlag(nn.Module):
    @nn.compact
    def __call__(self, x, learning=False):
        return nn.Dense(9)(nn.BatchNorm(not learning)(x.mean((1, 2))))


def create_too_many_outputs():
    return FlaxLayers(10)


def create_too_few_outputs():
    return FlaxLayers(2)


def create_custom_config(name, changes=None):
    return create_tiny_config({"model.name": f"{__name__}:{name}"} | (changes or {}), custom=True)


def test_train_field_custom_rng_stream_and_sown_values():
    model = TaskModel(
        create_custom_config("TrainField"),
        DataSpec((24, 36, 3), tuple("abc")),
        lambda **given: TrainField(**given),
    )
    variables = jax.jit(model.init)(jax.random.key(0))
    assert set(variables) == {"params", "batch_stats"}
    batch = {"inputs": create_image(0)[None, None], "targets": np.zeros((1, 1), int)}
    compute = jax.vmap(
        lambda b: model.compute_train_metrics(variables, b, jax.random.key(1)), axis_name=BATCH_AXIS
    )
    assert jax.jit(compute)(batch)[1]["batch_stats"]["BatchNorm_0"]["mean"].all()


def test_intercepted_layers_match_flax():
    model, images = (
        TaskModel(
            create_custom_config("FlaxLayers"), DataSpec((24, 36, 3), tuple("abc")), FlaxLayers
        ),
        create_image(0)[None],
    )
    variables = jax.jit(model.init)(jax.random.key(0))
    plain = jax.nn.softmax(jax.jit(FlaxLayers(3).apply)(variables, images / 127.5 - 1))
    chex.assert_trees_all_close(jax.jit(model.predict)(variables, images), plain, atol=1e-5)


def test_model_with_xla_convolution_trains_one_step_per_dispatch(tmp_path):
    model = TaskModel(
        create_custom_config("Transposing"), DataSpec((20, 20, 3), tuple("abc")), Transposing
    )
    assert TrainingProgram.create(model).supports_multi_step_dispatch == (
        jax.default_backend() != "cpu"
    )
    result = qcnn_jax.train(create_custom_config("Transposing"), tmp_path)
    assert (
        read_metric_lines(tmp_path)[-1]["train_loss"] < read_metric_lines(tmp_path)[0]["train_loss"]
    )
    assert qcnn_jax.evaluate(tmp_path, model=Transposing)["test_loss"] == result["test_loss"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "Cannot import the model"),
        ("UnknownFlag", "no train flag"),
        ("create_too_many_outputs", r"not \(1, 10\)"),
        ("create_custom_config", "called with any of num_classes"),
        ("create_too_few_outputs", r"logits of shape \(1, 9\), not \(1, 2\)"),
    ],
)
def test_invalid_factory_raises(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        qcnn_jax.train(create_custom_config(name), tmp_path)


def test_opening_run_does_not_import_saved_module_name(finished_run, tmp_path, monkeypatch):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    (workdir / "config.json").write_text(
        create_tiny_config({"model.name": "untrusted:net"}).to_json()
    )
    (workdir / "untrusted.py").write_text("net = None")
    monkeypatch.chdir(workdir)
    for open_run in (qcnn_jax.load, qcnn_jax.evaluate):
        with pytest.raises(UserError, match="--model=untrusted:net"):
            open_run(".")
    qcnn_jax.train(create_tiny_config({"train.init_from": "."}), tmp_path / "next")
    assert "untrusted" not in sys.modules


MODULE = """
import flax.linen as nn
from qcnn_jax import nn as qnn, ops

class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images):
        x = nn.relu(qnn.QuaternionConv(8, (3, 3))(ops.encode_pixels(images)))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))
"""
SCRIPT = """
import json, qcnn_jax, mine
config = qcnn_jax.load_config("demo")
config.model.name, config.data.name, config.data.dir = "mine:Net", "folder", "data"
result = qcnn_jax.train(config, "script")
prediction = qcnn_jax.load("script", model=mine.Net).predict("data/a/0.png")
print(json.dumps([qcnn_jax.__file__, result, prediction]))
"""


def test_installed_wheel_trains_custom_model(tmp_path, monkeypatch):
    def run_python(*arguments, cwd=tmp_path):
        process = subprocess.run(
            [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    def run_qcnn(arguments):
        # -P keeps the working directory off the path, as it is for the installed command.
        return json.loads(run_python("-P", "-m", "qcnn_jax", *arguments.split()))

    source = tmp_path / "source"
    for name in ("qcnn_jax", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {p.relative_to(ROOT) for p in ROOT.glob("qcnn_jax/**/*.py")} == {
        p.relative_to(tmp_path / "site") for p in tmp_path.glob("site/qcnn_jax/**/*.py")
    }
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    (tmp_path / "mine.py").write_text(MODULE)
    write_image_directory(tmp_path / "data", {"a": 10, "b": 10})

    location, result, prediction = json.loads(run_python("-c", SCRIPT))
    assert location.startswith(str(tmp_path / "site"))
    data = "--config.data.name=folder --config.data.dir=data"
    trained = run_qcnn(f"train --config=demo --workdir=run --config.model.name=mine:Net {data}")
    evaluated = run_qcnn("eval --workdir=run --model=mine:Net")
    assert evaluated["test_loss"] == trained["test_loss"] == result["test_loss"]
    assert run_qcnn("predict --workdir=run --model=mine:Net data/a/0.png") == {
        "path": "data/a/0.png",
        **prediction,
    }
