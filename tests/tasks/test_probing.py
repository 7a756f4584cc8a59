"""A run of a custom model records what that model computes."""

import json
import shutil
import sys

import flax.linen as nn
import jax
import pytest

import qcnn_jax
from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.tasks.probing import compute_fingerprint, find_fingerprint_difference
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset
from qcnn_jax.training.settings import find_unused_settings
from tests.tiny import ROOT, assert_train_raises, create_tiny_config


class Net(nn.Module):
    num_classes: int
    features: int = 8
    activation: object = nn.relu
    rate: float = 0.25
    momentum: float = 0.9
    kernel_init: object = nn.initializers.lecun_normal()
    dtype: object = None
    temperature_shift: float = 0.0

    @nn.compact
    def __call__(self, images, train=False):
        x = nn.Conv(self.features, (3, 3), 4, kernel_init=self.kernel_init, dtype=self.dtype)(
            images
        )
        x = self.activation(nn.BatchNorm(not train, momentum=self.momentum)(x))
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        temperature = self.param("temperature", nn.initializers.ones, ())
        logits = nn.Dense(self.num_classes)(x.mean((1, 2)))
        return logits / jax.numpy.sqrt(temperature + self.temperature_shift)


class ConvolutionOnly(nn.Module):
    """It takes `layers`, but reads only the width from it."""

    num_classes: int
    layers: qcnn_jax.models.LayerFactory

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(round(64 * self.layers.width), (3, 3))(images)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


def create_config(name="Net", changes=None):
    changes = {"model.name": f"{__name__}:{name}", "train.epochs": 1, **(changes or {})}
    return create_tiny_config(changes, custom=True)


def compute_net_fingerprint(**fields):
    model = TaskModel(
        create_config(), DataSpec((12, 16, 3), tuple("abc")), lambda: Net(3, **fields)
    )
    return json.loads(json.dumps(compute_fingerprint(model)))


@pytest.fixture(scope="module")
def fingerprint():
    return compute_net_fingerprint()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"activation": lambda x: jax.numpy.maximum(x, 0)}, None),
        ({"features": 12}, "batch_stats/BatchNorm_0/mean was [8] and is now [12]"),
        ({"activation": nn.leaky_relu}, "its outputs differ"),
        ({"activation": nn.relu6}, "its outputs differ for large activations"),
        ({"rate": 0.3}, "its outputs differ in training mode"),
        ({"momentum": 0.99}, "its outputs differ in training mode"),
        ({"kernel_init": nn.initializers.he_normal()}, "its initializers differ"),
        ({"activation": lambda x: jax.lax.stop_gradient(nn.relu(x))}, "its gradients differ"),
    ],
)
def test_fingerprint_detects_edits_but_not_refactoring(fingerprint, fields, expected):
    assert find_fingerprint_difference(fingerprint, compute_net_fingerprint(**fields)) == expected


@pytest.mark.parametrize("fields", [{"dtype": jax.numpy.bfloat16}, {"temperature_shift": -2.0}])
def test_fingerprint_detects_edit_despite_half_precision_or_nan_outputs(fields):
    saved = compute_net_fingerprint(**fields)
    assert find_fingerprint_difference(saved, compute_net_fingerprint(**fields)) is None
    edited = compute_net_fingerprint(activation=nn.leaky_relu, **fields)
    assert find_fingerprint_difference(saved, edited)


def test_half_precision_fingerprint_survives_library_upgrade():
    saved = compute_net_fingerprint(dtype=jax.numpy.bfloat16)
    outputs = [value * 1.02 for value in saved["outputs"]]
    upgraded = saved | {"libraries": "new", "program": "new", "outputs": outputs}
    assert find_fingerprint_difference(saved, upgraded) is None


def test_fingerprint_survives_other_random_streams_and_rounding(fingerprint):
    with jax.threefry_partitionable(False):
        other = compute_net_fingerprint()
    assert other["initializers"] != fingerprint["initializers"]
    other["outputs"] = [value * (1 + 1e-5) for value in other["outputs"]]
    assert find_fingerprint_difference(fingerprint, other) is None


def test_edited_model_is_rejected_by_every_entry_point(tmp_path, monkeypatch):
    root, old_run = tmp_path / "comparison", tmp_path / "comparison/base/seed0"
    qcnn_jax.compare(create_config(), root, {}, seeds=1)
    original = Net

    def create_edited(num_classes):
        return original(num_classes, activation=nn.gelu)

    monkeypatch.setattr(sys.modules[__name__], "Net", create_edited)
    assert_train_raises(create_config(), old_run, "model has changed")
    assert_train_raises(create_config(changes={"train.epochs": 2}), old_run, "model has changed")
    for open_run in (qcnn_jax.load, qcnn_jax.evaluate):
        with pytest.raises(UserError, match="model has changed"):
            open_run(old_run, model=create_edited)
    with pytest.raises(UserError, match="model has changed"):
        qcnn_jax.compare(create_config(), root, {}, seeds=2)
    assert not (root / "base/seed1").exists()
    qcnn_jax.train(create_config(changes={"seed": 1}), tmp_path / "new")
    with pytest.raises(UserError, match="cannot be pooled"):
        qcnn_jax.compare_runs([old_run, tmp_path / "new"])


def test_edited_model_of_finished_format1_run_is_rejected(tmp_path, monkeypatch):
    from tests.released import custom_model

    workdir = shutil.copytree(ROOT / "tests/released/runs/format1_custom", tmp_path / "run")
    config = qcnn_jax.load(workdir, model=custom_model.Net).config

    class Edited(custom_model.Net):
        def __call__(self, images, train=False):
            return 3 * super().__call__(images, train)

    monkeypatch.setattr(custom_model, "Net", Edited)
    assert_train_raises(config, workdir, "model has changed.*test loss")


def test_setting_that_custom_model_ignores_raises(tmp_path):
    ignored = "model.norm is set, but has no effect"
    for name in ("Net", "ConvolutionOnly"):
        assert_train_raises(create_config(name, {"model.norm": "batch"}), tmp_path, ignored)
    vary = {"model.algebra": ["real", "quaternion"]}
    with pytest.raises(UserError, match="model.algebra is set, but has no effect"):
        qcnn_jax.compare(create_config(), tmp_path, vary)
    with pytest.raises(UserError, match="the same program on the same data"):
        qcnn_jax.compare(create_config("ConvolutionOnly", {"model.width": 0.125}), tmp_path, vary)
    assert not list(tmp_path.iterdir())


def create_from_lookup(num_classes, config):
    return Net(num_classes, features={0.25: 8, 0.5: 16}[config.model.width])


@pytest.mark.parametrize(
    ("name", "changes", "unused_keys"),
    [
        ("create_from_lookup", {"model.width": 0.25}, []),
        # It rounds to the same size as the default, 1.
        ("ConvolutionOnly", {"model.width": 0.995}, []),
        ("Net", {"train.auxiliary_weight": 0.9}, ["train.auxiliary_weight"]),
    ],
)
def test_custom_model_is_probed_for_settings_that_it_reads(name, changes, unused_keys):
    config = create_config(name, changes)
    dataset = load_run_dataset(config, RunOrigin())
    experiment = Experiment.create(config, RunOrigin(), dataset, globals()[name])
    assert list(find_unused_settings(experiment)) == unused_keys
