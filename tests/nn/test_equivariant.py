import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from qcnn_jax.nn import QuaternionConv, RotationConv
from qcnn_jax.nn import equivariant as nn
from qcnn_jax.ops.rotations import to_rotation_matrix
from tests.references import normal, relative_error

KEY = jax.random.key(0)
SEQUENCES = (2, 7, 20)
# One rotation for each example.
MATRICES = Rotation.random(2, rng=0).as_matrix()


def rotate_vectors(x):
    vectors = np.reshape(x, (len(x), -1, 3))
    return np.float32(vectors @ MATRICES.swapaxes(1, 2)).reshape(x.shape)


def rotate_features(x):
    quaternions = np.array(x).reshape(len(x), -1, 4)
    quaternions[..., 1:] = rotate_vectors(quaternions[..., 1:])
    return quaternions.reshape(x.shape)


# The layer, its input shape, and the action of the rotations on its output.
LAYERS = {
    "dense": (nn.EquivariantDense(24), SEQUENCES, rotate_features),
    "conv 1-D": (nn.EquivariantConv(12, 3, padding="CAUSAL"), SEQUENCES, rotate_features),
    "conv 2-D": (nn.EquivariantConv(12, (3, 2), strides=2), (2, 7, 5, 16), rotate_features),
    "conv 3-D": (nn.EquivariantConv(12, (2, 1, 3)), (2, 3, 4, 5, 8), rotate_features),
    "norm in training": (nn.EquivariantBatchNorm(False), SEQUENCES, rotate_features),
    "norm in evaluation": (nn.EquivariantBatchNorm(True), SEQUENCES, rotate_features),
    "product": (nn.HamiltonProduct(), SEQUENCES, rotate_features),
    "gate": (nn.EquivariantGate(), SEQUENCES, rotate_features),
    "invariant readout": (nn.InvariantReadout(), SEQUENCES, np.asarray),
    "vector readout": (nn.VectorReadout(12), SEQUENCES, rotate_vectors),
    "rotation readout": (nn.RotationReadout(), SEQUENCES, rotate_vectors),
}


def create_random_variables(layer, x):
    shapes = {"params": {}} | jax.eval_shape(layer.init, KEY, x)
    variables = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape), shapes)
    return variables["params"], jax.tree.map(abs, variables.get("batch_stats", {}))


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_are_equivariant_and_finite_at_zero(name):
    layer, shape, rotate_output = LAYERS[name]
    x = normal(0, *shape)
    params, statistics = create_random_variables(layer, x)

    def apply(x, params):
        variables = {"params": params, "batch_stats": statistics}
        y, updates = layer.apply(variables, x, mutable="batch_stats")
        # The rows of a rotation's matrix are vectors, and do not depend on the quaternion's sign.
        return to_rotation_matrix(y) if name == "rotation readout" else y, updates

    @jax.jit
    def compute(x, cotangent):
        y, backward, updates = jax.vjp(apply, x, params, has_aux=True)
        return y, *backward(cotangent), updates

    cotangent = normal(1, *jax.eval_shape(apply, x, params)[0].shape)
    y, x_gradient, *invariants = compute(x, cotangent)
    expected = rotate_output(y), rotate_features(x_gradient), *invariants
    actual = compute(rotate_features(x), rotate_output(cotangent))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 1e-5
    chex.assert_tree_all_finite(compute(0 * x, cotangent))


@pytest.mark.parametrize("layer", [QuaternionConv(12, 3), RotationConv(12, 3)])
def test_other_quaternion_convolutions_are_not_equivariant(layer):
    x = normal(0, *SEQUENCES)
    params, _ = create_random_variables(layer, x)
    apply = jax.jit(lambda x: layer.apply({"params": params}, x))
    assert relative_error(apply(rotate_features(x)), rotate_features(apply(x))) > 0.1


def test_batch_norm_statistics_span_the_mapped_axis():
    x = normal(0, 3, *SEQUENCES) + 1
    layer = nn.EquivariantBatchNorm(False, momentum=0.5)
    variables = jax.jit(layer.init)(KEY, x)

    def apply(x, axis_name=None):
        return layer.clone(axis_name=axis_name).apply(variables, x, mutable="batch_stats")

    mapped = jax.vmap(lambda x: apply(x, "shards"), axis_name="shards", out_axes=(0, None))
    y, updates = jax.jit(apply)(x)
    chex.assert_trees_all_close(jax.jit(mapped)(x), (y, updates), atol=1e-5)
    expected_mean = x[..., ::4].mean((0, 1, 2)) / 2
    np.testing.assert_allclose(updates["batch_stats"]["mean"], expected_mean, rtol=1e-5)


def test_linear_initializer_preserves_the_variance_of_both_parts():
    x = normal(0, 50, 3, 256)
    y, _ = jax.jit(nn.EquivariantConv(256, 3, padding="VALID").init_with_output)(KEY, x)
    np.testing.assert_allclose(np.reshape(y, (-1, 4)).var(0), 1, atol=0.1)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "invariant readout"])
def test_dtype_sets_the_output_dtype(name):
    layer, shape, _ = LAYERS[name]
    init = layer.clone(dtype=jnp.bfloat16).init_with_output
    y, variables = jax.eval_shape(init, KEY, normal(0, *shape))
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.EquivariantDense(6), "multiple of 4, got 6"), (nn.VectorReadout(4), "multiple of 3")],
)
def test_incomplete_features_are_rejected(layer, message):
    with pytest.raises(ValueError, match=message):
        layer.init(KEY, normal(0, *SEQUENCES))
