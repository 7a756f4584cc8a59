import chex
import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import qcnn_jax
from qcnn_jax import ops
from qcnn_jax.errors import UserError
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.models.registry import create_model
from tests.references import normal, relative_error

KEY = jax.random.key(0)


def create_equivariant_model(outputs, *, vectors=True, width=1.0):
    config = qcnn_jax.load_config("signals:equivariant")
    config.data.vectors, config.model.width = vectors, width
    return create_model(config, outputs)


def rotate_examples(rotations, x):
    vectors = np.reshape(x, (len(x), -1, 3)) @ rotations.as_matrix().swapaxes(1, 2)
    return np.float32(vectors).reshape(x.shape)


@pytest.mark.parametrize("is_vector", [False, True])
def test_training_outputs_are_equivariant_and_finite_for_constant_signals(is_vector):
    model = create_equivariant_model(OutputSpec(6, is_vector=is_vector), width=0.25)
    x, rotations = normal(0, 7, 17, 9), Rotation.random(7, rng=0)
    shapes = jax.eval_shape(model.init, KEY, x)
    variables = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape) / 2, shapes)
    apply = jax.jit(lambda x: model.apply(variables, x, train=True, mutable="batch_stats")[0])
    expected = rotate_examples(rotations, apply(x)) if is_vector else apply(x)
    assert relative_error(apply(rotate_examples(rotations, x)), expected) < 1e-4
    chex.assert_tree_all_finite([apply(np.zeros_like(x)), apply(np.ones_like(x))])


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(("length", "channels"), [(16, 3), (10_000, 15)])
def test_any_length_and_vector_count_takes_under_50000_parameters(is_vector, length, channels):
    model = create_equivariant_model(OutputSpec(6, is_vector=is_vector))
    y, variables = jax.eval_shape(model.init_with_output, KEY, normal(0, 2, length, channels))
    assert y.shape == (2, 6)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) < 50_000


def test_scalar_channels_and_dense_targets_are_rejected():
    with pytest.raises(UserError, match=r"set data\.vectors=True"):
        create_equivariant_model(OutputSpec(6), vectors=False)
    with pytest.raises(UserError, match="one output per example"):
        create_equivariant_model(OutputSpec(6, is_dense=True))


def test_loaded_model_is_equivariant_with_its_preprocessing(tmp_path):
    # Each channel has its own mean and scale, which per-channel standardization would remove.
    x = normal(0, 24, 16, 6) * np.float32([1, 2, 3, 40, 50, 60]) + np.float32([9, 0, 0, 0, 70, 0])
    y = Rotation.random(24, rng=0).as_quat(scalar_first=True)
    config = qcnn_jax.load_config("orientation:equivariant")
    config.model.width = 0.25
    config.train.update(epochs=2, batch_size=8)
    data = {"x_train": x[:16], "y_train": y[:16], "x_test": x[16:], "y_test": y[16:]}
    qcnn_jax.train(config, tmp_path, data=data)
    model, rotations = qcnn_jax.load(tmp_path), Rotation.random(24, rng=1)
    expected = Rotation.from_quat(model(x), scalar_first=True) * rotations.inv()
    actual = model(rotate_examples(rotations, x))
    assert ops.geodesic_distance(actual, expected.as_quat(scalar_first=True)).max() < 1e-3
