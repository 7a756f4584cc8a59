import json

import flax.linen as nn
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

from qcnn_jax.cli import main
from qcnn_jax.errors import UserError
from tests.inference.runs import create_run, draw_pixels, draw_values

X = draw_values(5)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(6, name="head")(x))


class Nested(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes, name="head")(Block()(x))


class NnxNet(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.hidden = nnx.Linear(5, 6, rngs=rngs)
        self.head = nnx.Linear(6, num_classes, rngs=rngs)

    def __call__(self, x, train):
        return self.head(nnx.tanh(self.hidden(x)) + train)


def create_headless(num_classes):
    return nn.Sequential([nn.Dense(num_classes)])


@pytest.mark.parametrize("name", ["mlp", f"{__name__}:Nested", f"{__name__}:NnxNet"])
def test_head_maps_features_to_scores(tmp_path, name):
    run = create_run(tmp_path, X, model__name=name)
    model, head = run.load(), run.variables["params"]["head"]
    features = model.features(X)
    logits = features @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(softmax(logits, axis=1), model(X), atol=1e-5)
    np.testing.assert_allclose(model.features(X[3]), features[3], atol=1e-5)


def test_capsule_features_have_the_scores_as_lengths(tmp_path):
    images, settings = draw_pixels(6, 7, 1), {"model__width": 0.03, "model__kernel_size": 3}
    model = create_run(tmp_path, images, task="capsules", model__name="capsnet", **settings).load()
    lengths = np.linalg.norm(model.features(images).reshape(30, 3, 16), axis=-1)
    np.testing.assert_allclose(lengths, model(images), atol=1e-4)


def test_model_without_head_raises(tmp_path):
    model = create_run(tmp_path, X, model__name=f"{__name__}:create_headless").load()
    with pytest.raises(UserError, match='layer named "head"'):
        model.features(X)


def test_command_prints_or_saves_features(tmp_path, capsys):
    run = create_run(tmp_path / "run", X)
    np.save(tmp_path / "x.npy", X)
    command = ["predict", *run.flags, "--features", f"{tmp_path}/x.npy"]
    assert main(command) == main([*command, f"--output={tmp_path}/out"]) == 0
    *lines, saved = map(json.loads, capsys.readouterr().out.splitlines())
    expected = run.load().features(X)
    np.testing.assert_array_equal([line["features"] for line in lines], expected)
    np.testing.assert_array_equal(np.load(saved["output"]), expected, strict=True)
