"""Each NNX layer computes what its Linen form does with the same variables."""

import doctest
import inspect

import chex
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn, nnx
from qcnn_jax.tasks.task_model import RUN_ONCE_OPTIONS
from tests.nn.variables import draw_variables
from tests.references import normal
from tests.tiny import ROOT

X = normal(0, 3, 5, 24)
CONV = {"strides": 2, "padding": "CAUSAL", "kernel_dilation": 2, "feature_group_count": 2}
TRANSPOSED = {"strides": 2, "padding": "CIRCULAR", "transpose_kernel": True}
# The class name -> its positional arguments after the input width, and its keyword arguments.
CASES = [
    ("Linear", (8,), {"algebra": nn.algebras.ROTATION, "use_bias": False}),
    ("QuaternionLinear", (8,), {"dtype": jnp.bfloat16}),
    ("Conv", (6, 3), {"algebra": nn.algebras.phm(3), "input_dilation": 2, "padding": 1}),
    ("QuaternionConv", (16, 3), CONV),
    ("ConvTranspose", (6, (2, 3)), {"algebra": nn.algebras.COMPLEX}),
    ("QuaternionConvTranspose", (8, 3), TRANSPOSED),
    ("QuaternionBatchNorm", (), {"momentum": 0.7}),
    ("QuaternionBatchNorm", (), {"use_scale": False, "use_bias": False}),
    ("QuaternionBatchNorm", (), {"whiten": False, "epsilon": 0.1}),
    ("QuaternionLayerNorm", (), {}),
    ("RMSNorm", (), {"reduction_axes": (1, 2), "use_scale": False}),
    ("QuaternionRMSNorm", (), {"epsilon": 0.1}),
    ("GroupNorm", (None, 6), {"algebra": nn.algebras.COMPLEX, "reduction_axes": -1}),
    ("QuaternionGroupNorm", (3,), {}),
    ("EquivariantLinear", (8,), {"use_bias": False}),
    ("EquivariantConv", (16, 3), CONV),
    ("EquivariantBatchNorm", (), {"momentum": 0.7}),
    ("EquivariantGate", (), {}),
    ("HamiltonProduct", (), {}),
    ("VectorReadout", (9,), {}),
    ("RotationReadout", (), {}),
]


def create_layer(name, *args, **options):
    """Returns the layer without computing its initial values."""
    return flax.nnx.eval_shape(lambda: getattr(nnx, name)(*args, **options, rngs=flax.nnx.Rngs(0)))


def get_state(layer, variable_type):
    return flax.nnx.to_pure_dict(flax.nnx.state(layer, variable_type))


def test_cases_cover_every_layer():
    assert set(nnx.__all__) - {name for name, *_ in CASES} == {"InvariantReadout"}


@pytest.mark.parametrize(("name", "args", "options"), CASES, ids=[case[0] for case in CASES])
def test_layer_matches_linen(name, args, options):
    has_modes = "BatchNorm" in name
    linen_layer = getattr(nn, name.replace("Linear", "Dense"))(*args, **options)
    layer = create_layer(name, 24, *args, **options)
    variables = draw_variables(linen_layer, X, *[True] * has_modes)
    variables = {"params": {}, "batch_stats": {}} | variables
    variables["batch_stats"] = {
        name: np.eye(4, dtype=np.float32) * abs(x) if name == "covariance" else abs(x)
        for name, x in variables["batch_stats"].items()
    }
    chex.assert_trees_all_equal_shapes(get_state(layer, flax.nnx.Param), variables["params"])
    flax.nnx.update(layer, jax.device_put(variables["params"] | variables["batch_stats"]))
    apply_linen = jax.jit(linen_layer.apply, static_argnames=("mutable", "use_running_average"))
    for set_mode, is_eval in [(layer.eval, True), (layer.train, False)][: 1 + has_modes]:
        set_mode()
        flags = {"use_running_average": is_eval} if has_modes else {}
        expected, updated = apply_linen(variables, X, mutable="batch_stats", **flags)
        actual = flax.nnx.jit(lambda layer, x: layer(x))(layer, X)
        assert actual.dtype == expected.dtype
        chex.assert_trees_all_close(actual, expected, atol=1e-5)
        chex.assert_trees_all_close(get_state(layer, flax.nnx.BatchStat), updated["batch_stats"])


@pytest.mark.parametrize(
    ("name", "args"), [("Linear", (24, 7)), ("Conv", (24, 7, 3, 2)), ("GroupNorm", (24, 4))]
)
def test_real_layer_starts_and_computes_as_flax_does(name, args):
    def apply(module):
        return getattr(module, name)(*args, rngs=flax.nnx.Rngs(0))(X)

    apply = jax.jit(apply, static_argnums=0, compiler_options=RUN_ONCE_OPTIONS)
    chex.assert_trees_all_close(apply(nnx), apply(flax.nnx), atol=1e-5)


def test_layers_without_parameters_match_linen():
    chex.assert_trees_all_close(nnx.InvariantReadout()(X), nn.InvariantReadout().apply({}, X))
    expected = nn.HamiltonProduct().apply({}, X, X[::-1])
    chex.assert_trees_all_close(nnx.HamiltonProduct()(X, X[::-1]), expected)


def test_batch_norm_updates_its_statistics_under_grad_and_follows_views():
    layer = nnx.QuaternionBatchNorm(24, whiten=False, momentum=0.0, rngs=flax.nnx.Rngs(0))
    flax.nnx.jit(flax.nnx.grad(lambda layer: layer(X).sum()))(layer)
    chex.assert_trees_all_close(layer.mean[...].ravel(), X.mean((0, 1)), atol=1e-6)
    assert flax.nnx.view(layer, use_running_average=True).use_running_average
    assert not layer.use_running_average


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("QuaternionLinear", (22, 8), {}, "in_features in real channels.*multiple of 4, got 22"),
        ("QuaternionConv", (24, 12, 3), {"feature_group_count": 2}, "out_features.*2 groups"),
        ("QuaternionRMSNorm", (8,), {}, r"built for 8 input channels, got .* \(3, 5, 24\)"),
        ("QuaternionBatchNorm", (24,), {"use_running_average": None}, "needs use_running_average"),
        ("HamiltonProduct", (), {}, "Got 1 with num_features=None"),
        ("VectorReadout", (24, 4), {}, "multiple of 3, got 4"),
    ],
)
def test_invalid_arguments(name, args, options, message):
    with pytest.raises(ValueError, match=message):
        flax.nnx.eval_shape(lambda layer: layer(X), create_layer(name, *args, **options))


@pytest.mark.parametrize("name", nnx.__all__)
def test_layer_is_documented_and_its_examples_run(name):
    assert f"`{name}" in (ROOT / "docs/nnx.md").read_text(encoding="utf-8")
    layer_type, namespace = getattr(nnx, name), {"flax": flax, "jnp": jnp, "nnx": nnx}
    assert inspect.getdoc(layer_type)
    for test in doctest.DocTestFinder().find(layer_type, name, module=False, globs=namespace):
        assert not doctest.DocTestRunner().run(test).failed
