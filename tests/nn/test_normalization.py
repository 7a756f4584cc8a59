import functools

import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn
from tests.nn.variables import draw_variables
from tests.references import normal, relative_error
from tests.tiny import four_devices

KEY = jax.random.key(0)


def sample_correlated():
    """(6, 11, 13, 12), with components that correlate at about 0.99 and lie far from zero."""
    shared = normal(0, 6, 11, 13, 3, 1)
    return (5 + (shared + 0.1 * normal(1, 6, 11, 13, 3, 4)) * [1, -2, 3, 9]).reshape(6, 11, 13, 12)


X = np.float32(sample_correlated())


def compute_covariances(x):
    quaternions = np.asarray(x, float).reshape(-1, x.shape[-1] // 4, 4)
    return np.stack([np.cov(q.T, bias=True) for q in quaternions.swapaxes(0, 1)])


def apply_in_training(layer, x, params=None):
    variables = jax.jit(layer.init)(KEY, x) | ({"params": params} if params else {})
    return jax.jit(lambda x: layer.apply(variables, x, mutable="batch_stats"))(x)


@pytest.mark.parametrize("size", [10, 1e10])
def test_whitening_gives_the_identity_at_any_scale(size):
    y, _ = apply_in_training(
        nn.QuaternionBatchNorm(use_running_average=False), X * np.float32(size)
    )
    assert abs(compute_covariances(y) - np.eye(4)).max() < 1e-3
    assert abs(y.mean((0, 1, 2))).max() < 1e-3


def test_whitening_matches_float64_with_learned_weights():
    params = {"scale": normal(2, 12), "shear": normal(3, 18), "bias": normal(4, 12)}
    y, _ = apply_in_training(
        nn.QuaternionBatchNorm(use_running_average=False, epsilon=0.01), X, params
    )
    scale = np.zeros((3, 4, 4))
    scale[:, *np.triu_indices(4, 1)] = params["shear"].reshape(3, 6)
    scale += scale.swapaxes(1, 2) + params["scale"].reshape(3, 4, 1) * np.eye(4)
    matrix = scale @ np.linalg.inv(np.linalg.cholesky(compute_covariances(X) + 0.01 * np.eye(4)))
    centered = (X - X.mean((0, 1, 2), float)).reshape(-1, 3, 4, 1)
    assert relative_error(y, (matrix @ centered).reshape(X.shape) + params["bias"]) < 1e-3


def test_shared_variance_matches_float64():
    params = {"scale": normal(2, 3), "bias": normal(4, 12)}
    y, _ = apply_in_training(
        nn.QuaternionBatchNorm(use_running_average=False, whiten=False), X, params
    )
    factor = params["scale"] / np.sqrt(compute_covariances(X).trace(axis1=1, axis2=2) / 4 + 1e-5)
    expected = (X - X.mean((0, 1, 2), float)) * factor.repeat(4) + params["bias"]
    assert relative_error(y, expected) < 1e-5


@pytest.mark.parametrize("whiten", [True, False])
def test_finite_on_gray_zero_and_constant_channels_at_any_scale(whiten):
    gray = normal(0, 50, 20, 1) * np.float32([[0, 1, 1, 1, 0.3, -0.7, 1.1, 1.9]])
    x = np.concatenate([gray, np.zeros((50, 20, 4)), np.full((50, 20, 4), 0.7)], -1, dtype="f")
    layer = nn.QuaternionBatchNorm(use_running_average=False, whiten=whiten)
    variables = layer.init(KEY, x)

    @jax.jit
    @jax.grad
    def loss(arguments):
        y, _ = layer.apply(variables | {"params": arguments[1]}, arguments[0], mutable=True)
        return jnp.sin(y).sum()

    for size in (1e-6, 1, 1e4, 1e10):
        chex.assert_tree_all_finite(loss((x * np.float32(size), variables["params"])))
    # Rounding error is not amplified into features.
    assert abs(apply_in_training(layer, x)[0][..., 8:]).max() < 1e-3
    assert (
        compute_covariances(apply_in_training(layer, x * 1e4)[0])[:2].trace(axis1=1, axis2=2).max()
        < 4.01
    )


@pytest.mark.parametrize("whiten", [True, False])
def test_running_statistics(whiten):
    layer = nn.QuaternionBatchNorm(use_running_average=False, momentum=0.0, whiten=whiten)
    y, updated = apply_in_training(layer, X)
    variables = layer.init(KEY, X) | updated
    single_example = layer.clone(use_running_average=True).apply(variables, X[:1, :4])
    chex.assert_trees_all_close(single_example, y[:1, :4], atol=2e-3)
    slow = apply_in_training(layer.clone(momentum=0.9), X)[1]["batch_stats"]["mean"]
    chex.assert_trees_all_close(slow, 0.1 * updated["batch_stats"]["mean"], rtol=1e-5)


@four_devices
@pytest.mark.parametrize("whiten", [True, False])
def test_statistics_and_gradients_span_devices(whiten):
    x = normal(0, 8, 5, 12) + np.float32(np.arange(8)).reshape(8, 1, 1)
    layer = nn.QuaternionBatchNorm(use_running_average=False, whiten=whiten, axis_name="d")
    variables = layer.init(KEY, x)

    def loss(x):
        y, updated = layer.apply(variables, x, mutable="batch_stats")
        return jnp.sin(y).sum(), updated

    def run_on_devices(devices):
        gradient, updated = jax.pmap(jax.grad(loss, has_aux=True), "d")(
            x.reshape(devices, -1, 5, 12)
        )
        return np.reshape(gradient, x.shape), jax.tree.map(lambda a: np.asarray(a)[-1], updated)

    chex.assert_trees_all_close(run_on_devices(1), run_on_devices(4), atol=1e-4)


def test_layer_norm():
    params = {"scale": normal(2, 3), "bias": normal(4, 12)}
    centered = X.reshape(-1, 3, 4) - X.reshape(-1, 3, 4).mean(1, float, keepdims=True)
    unit = (centered / centered.std((1, 2), keepdims=True)).reshape(X.shape)
    actual = nn.QuaternionLayerNorm().apply({"params": params}, X)
    assert relative_error(actual, unit * params["scale"].repeat(4) + params["bias"]) < 1e-5


@pytest.mark.parametrize(
    "layer", [nn.QuaternionBatchNorm(use_running_average=False), nn.QuaternionLayerNorm()]
)
def test_options_and_widths(layer):
    parameter_free = layer.clone(use_bias=False, use_scale=False, dtype=jnp.bfloat16)
    y, variables = jax.eval_shape(parameter_free.init_with_output, KEY, X[0, 0, :1])
    assert (y.shape, y.dtype, variables.get("params")) == ((1, 12), jnp.bfloat16, None)
    with pytest.raises(ValueError, match="multiple of 4"):
        layer.init(KEY, jnp.ones((2, 6)))


@pytest.mark.parametrize("running", [False, True])
def test_real_batch_norm_matches_flax(running):
    x, weights = 2 + normal(0, 3, 4, 5, 6), normal(1, 3, 4, 5, 6)
    variables = jax.tree.map(
        lambda leaf: leaf + normal(2, 6) ** 2,
        flax.linen.BatchNorm(use_running_average=False).init(KEY, x),
    )

    def compute_forward_and_backward(layer):
        apply = functools.partial(
            layer(use_running_average=running, momentum=0.9).apply, mutable="batch_stats"
        )
        y, backward, updated = jax.vjp(apply, variables, x, has_aux=True)
        return y, updated, backward(weights)

    chex.assert_trees_all_close(
        compute_forward_and_backward(nn.BatchNorm),
        compute_forward_and_backward(flax.linen.BatchNorm),
        atol=1e-4,
    )


def test_quaternion_rms_norm_matches_float64():
    x, layer = 3 * normal(0, 2, 5, 12) + 1, nn.QuaternionRMSNorm()
    variables = draw_variables(layer, x)
    rms = np.sqrt(np.square(x, dtype=float).mean(-1, keepdims=True) + 1e-6)
    expected = x / rms * np.repeat(variables["params"]["scale"], 4)
    assert relative_error(jax.jit(layer.apply)(variables, x), expected) < 1e-6


@pytest.mark.parametrize(
    ("layer", "size"),
    [(nn.QuaternionGroupNorm(3), 4), (nn.GroupNorm(None, 16, algebra=nn.algebras.OCTONION), 8)],
    ids=["quaternion", "octonion"],
)
def test_group_norm_matches_float64(layer, size):
    x = normal(0, 2, 5, 7, 48) + 3 * normal(1, 48)
    variables, expected = draw_variables(layer, x), np.zeros(x.shape)
    for example, group in np.ndindex(2, 3):
        index = np.s_[example, ..., 16 * group : 16 * group + 16]
        features = np.float64(x[index]).reshape(-1, size)
        centered = features - features.mean(0)
        expected[index] = (centered / np.sqrt(centered.var() + 1e-6)).reshape(5, 7, 16)
    params = variables["params"]
    expected = expected * np.repeat(params["scale"], size) + params["bias"]
    assert relative_error(jax.jit(layer.apply)(variables, x), expected) < 1e-6


@pytest.mark.parametrize(
    ("name", "options", "is_masked"),
    [
        ("RMSNorm", {}, False),
        ("RMSNorm", {"reduction_axes": (1, -1), "epsilon": 0.1}, True),
        ("GroupNorm", {"num_groups": 3}, True),
        ("GroupNorm", {"num_groups": None, "group_size": 6, "reduction_axes": (2, 3)}, False),
    ],
)
def test_real_norm_matches_flax(name, options, is_masked):
    x, flax_layer = normal(0, 2, 5, 7, 12) + 1, getattr(flax.linen, name)(**options)
    variables, mask = draw_variables(flax_layer, x), normal(1, *x.shape) > 0 if is_masked else None
    actual = jax.jit(getattr(nn, name)(**options).apply)(variables, x, mask=mask)
    np.testing.assert_allclose(
        actual, jax.jit(flax_layer.apply)(variables, x, mask=mask), atol=1e-5
    )


@pytest.mark.parametrize(
    "layer", [nn.QuaternionRMSNorm(), nn.QuaternionGroupNorm(2)], ids=["rms", "group"]
)
def test_gradients_are_finite_at_zero_and_with_an_empty_mask(layer):
    x = np.zeros((2, 3, 16), np.float32)
    variables, mask = draw_variables(layer, x), np.array([True, False])[:, None, None]
    gradient = jax.jit(jax.grad(lambda x: layer.apply(variables, x, mask=mask).sum()))(x)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.QuaternionGroupNorm(4), "num_groups=4 does not split 24 channels"),
        (nn.QuaternionGroupNorm(None, 6), "group_size=6 does not split 24 channels"),
        (nn.QuaternionGroupNorm(2, 12), "Exactly one of num_groups and group_size"),
        (nn.QuaternionGroupNorm(2, reduction_axes=1), "must include the last axis, got 1"),
        (nn.RMSNorm(algebra=nn.algebras.phm(5)), "multiple of 5, got 24"),
    ],
)
def test_groups_and_scales_hold_whole_features(layer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer.init, jax.random.key(0), np.ones((2, 3, 24)))
