import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import qcnn_jax
from qcnn_jax.config import load_config, update_config
from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.models.pretrained import load_pretrained_variables
from qcnn_jax.tasks.task_model import TaskModel
from tests import references
from tests.references import relative_error
from tests.tiny import load_last_state


@pytest.fixture(scope="module")
def tensors():
    """Random weights of a ResNet-18, named and shaped as PyTorch saves them."""
    random, tensors = np.random.default_rng(0), {"fc.bias": np.zeros(1000)}

    def add_layer(conv, norm, outputs, inputs, size):
        kernel = random.standard_normal((outputs, inputs, size, size), np.float32)
        tensors[f"{conv}.weight"] = kernel / (size * inputs**0.5)
        for part, low in {
            "weight": 1,
            "bias": -0.2,
            "running_mean": -0.2,
            "running_var": 1,
        }.items():
            tensors[f"{norm}.{part}"] = np.float32(low + 0.4 * random.random(outputs))
        tensors[f"{norm}.num_batches_tracked"] = np.array(7)

    add_layer("conv1", "bn1", inputs := 64, 3, 7)
    for stage, block in np.ndindex(4, 2):
        name, width = f"layer{stage + 1}.{block}", 64 * 2**stage
        add_layer(f"{name}.conv1", f"{name}.bn1", width, inputs, 3)
        add_layer(f"{name}.conv2", f"{name}.bn2", width, width, 3)
        if width != inputs:
            add_layer(f"{name}.downsample.0", f"{name}.downsample.1", width, inputs, 1)
        inputs = width
    return tensors


def compute_features(tensors, pixels):
    """ResNet-18 in float64, on uint8 images."""

    def apply_layer(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        x = references.conv(x, kernel, strides=stride, padding=[(len(kernel) // 2,) * 2] * 2)
        x = (x - tensors[f"{norm}.running_mean"]) / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        return x * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]

    x = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    x = np.pad(apply_layer(x, "conv1", "bn1", 2).clip(0), [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2].max((-2, -1))
    for stage, block in np.ndindex(4, 2):
        name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = apply_layer(x, f"{name}.conv1", f"{name}.bn1", stride).clip(0)
        if stride > 1:
            x = apply_layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + apply_layer(y, f"{name}.conv2", f"{name}.bn2")).clip(0)
    return x.mean((1, 2))


def create_finetuning_config(changes):
    return update_config(load_config("finetune_resnet18"), changes)


def test_new_head_trains_on_frozen_weights(tensors, tmp_path):
    save_file(tensors, weights := tmp_path / "model.safetensors")
    changes = {"model.weights": tmp_path, "train.trainable": "head", "train.epochs": 1}
    changes |= {"data.name": "shapes", "data.image_size": (20, 36), "train.batch_size": 4}
    changes |= {"data.train_limit": 9, "data.test_limit": 4}
    qcnn_jax.train(create_finetuning_config(changes), tmp_path / "run")
    weights.unlink()
    pixels = np.random.default_rng(1).integers(256, size=(2, 20, 36, 3), dtype=np.uint8)
    head = load_last_state(tmp_path / "run")["variables"]["params"]["head"]
    expected = jax.nn.softmax(compute_features(tensors, pixels) @ head["kernel"] + head["bias"])
    assert relative_error(qcnn_jax.load(tmp_path / "run")(pixels), expected) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.2.conv1.weight": np.zeros(1)}, "layer1.2.conv1.weight is extra"),
        ({"bn1.bias": None}, "bn1.bias is missing"),
        ({"bn1.bias": np.zeros(3)}, "bn1.bias has the wrong shape"),
    ],
)
def test_weights_of_another_model_raise(tensors, tmp_path, change, message):
    save_file({n: x for n, x in (tensors | change).items() if x is not None}, tmp_path / "w")
    variables = TaskModel(
        create_finetuning_config({}), DataSpec((8, 8, 3), tuple("ab"))
    ).abstract_variables
    with pytest.raises(UserError, match=message):
        load_pretrained_variables(variables, str(tmp_path / "w"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.algebra": "quaternion"}, "need model.algebra=real"),
        ({"model.width": 0.5}, "need model.width=1"),
        ({"model.weights": "weights/absent.safetensors"}, "neither a file"),
    ],
)
def test_invalid_settings_raise_before_data_is_read(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        qcnn_jax.train(create_finetuning_config(changes), tmp_path)
