"""`train.init_from`."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.config import load_config, update_config
from qcnn_jax.data import DataSpec
from qcnn_jax.runs.directory import FORMAT_VERSION, RunDirectory
from qcnn_jax.runs.state import TrainCounters, TrainState
from qcnn_jax.runtime.files import write_json
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.initialization import _transfer_variables
from tests.references import normal
from tests.tiny import assert_train_raises, create_tiny_config

IMAGES = np.random.default_rng(0).integers(256, size=(2, 20, 20, 3), dtype=np.uint8)


def test_init_from_starts_from_best_weights(finished_run, tmp_path):
    changes = {"train.init_from": finished_run, "optimizer.name": "sgd", "train.epochs": 1}
    config = create_tiny_config(changes | {"optimizer.learning_rate": 1e-12})
    result = qcnn_jax.train(config, tmp_path / "same")
    assert result["test_loss"] == pytest.approx(qcnn_jax.evaluate(finished_run)["test_loss"])
    wider = create_tiny_config(changes | {"model.width": 0.125})
    assert_train_raises(wider, tmp_path / "wider", r"do not fit this model: params/conv0/bias")


def draw_variables(model, seed):
    def draw_leaf(path, leaf):
        values = 0.3 * normal(seed, *leaf.shape)
        return 1 + abs(values) if path[-1].key == "var" else values

    return jax.tree.map_with_path(draw_leaf, model.abstract_variables)


def save_source(preset, tmp_path, changes=None, factory=None):
    """Returns a run directory with random weights for the classes a, b and c."""
    config = update_config(load_config(preset), {"model.width": 0.03, **(changes or {})})
    model, source = (
        TaskModel(config, DataSpec(IMAGES.shape[1:], tuple("abc")), factory),
        RunDirectory(tmp_path),
    )
    data = {"class_names": list("abc"), "image_shape": IMAGES.shape[1:], "fingerprint": ""}
    write_json(source.manifest_path, {"format_version": FORMAT_VERSION, "data": data})
    variables = draw_variables(model, seed=0)
    source.checkpoints.save(TrainState(variables, [np.zeros(1)]), TrainCounters(step=1))
    return source, model, variables


def replace_classes(model, class_names):
    data = dataclasses.replace(model.data, class_names=tuple(class_names))
    return dataclasses.replace(model, data=data)


def apply_model(model, variables):
    return jax.jit(model.apply)(variables, IMAGES / np.float32(255))[0]


@pytest.mark.parametrize("class_names", ["cab", "ca", "dbzac"])
@pytest.mark.parametrize("preset", ["shallow_qcnn_cifar10", "scenes_improved"])
def test_classes_are_matched_by_name(tmp_path, preset, class_names):
    source, model, variables = save_source(preset, tmp_path)
    target = replace_classes(model, class_names)
    initial = draw_variables(target, seed=1)
    transferred = _transfer_variables(source, target, initial)
    expected, actual = apply_model(model, variables), apply_model(target, transferred)
    for label, name in enumerate(class_names):
        if name in "abc":
            np.testing.assert_allclose(actual[:, label], expected[:, "abc".index(name)], atol=1e-4)
        else:
            new, fresh = (x["params"]["head"]["kernel"][:, label] for x in (transferred, initial))
            np.testing.assert_array_equal(new, fresh)


def test_capsules_and_decoder_follow_class_order(tmp_path):
    source, model, variables = save_source("capsnet_mnist:published", tmp_path)
    target = replace_classes(model, "cab")
    transferred = _transfer_variables(source, target, draw_variables(target, seed=1))
    expected, actual = apply_model(model, variables), apply_model(target, transferred)
    np.testing.assert_allclose(actual.lengths, expected.lengths[:, [2, 0, 1]], atol=1e-5)
    np.testing.assert_allclose(actual.reconstruction, expected.reconstruction, atol=1e-5)


def test_head_of_fixed_size_is_initialized_anew(tmp_path):
    source, model, variables = save_source("demo", tmp_path, {"model.head_features": 8})
    target = replace_classes(model, "cab")
    initial = draw_variables(target, seed=1)
    params = _transfer_variables(source, target, initial)["params"]
    np.testing.assert_equal(params, variables["params"] | {"head": initial["params"]["head"]})


class Ensemble(nn.Module):
    """Averages two sets of logits, along axis 1 or 2 of its reshaped head."""

    num_classes: int
    member_axis: int

    @nn.compact
    def __call__(self, images):
        outputs = nn.Dense(2 * self.num_classes, name="head")(images.mean((1, 2)))
        shape = (2, -1) if self.member_axis == 1 else (-1, 2)
        return outputs.reshape(len(images), *shape).mean(self.member_axis)


@pytest.mark.parametrize("member_axis", [1, 2])
def test_custom_head_is_permuted_only_if_its_classes_are_contiguous(tmp_path, member_axis):
    source, model, variables = save_source(
        "demo", tmp_path, factory=lambda num_classes: Ensemble(num_classes, member_axis)
    )
    target = replace_classes(model, "cab")
    initial = draw_variables(target, seed=1)
    actual = apply_model(target, _transfer_variables(source, target, initial))
    expected = {1: apply_model(target, initial), 2: apply_model(model, variables)[:, [2, 0, 1]]}
    np.testing.assert_allclose(actual, expected[member_axis], atol=1e-5)
