import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn
from tests import references
from tests.references import normal, relative_error

KEY = jax.random.key(0)
ONES = flax.linen.initializers.ones


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 9, 4), {"kernel_size": (3, 2)}),
        ((7, 9, 4), {"kernel_size": (3, 3), "strides": 2, "use_bias": False}),
        ((2, 3, 7, 9, 4), {"kernel_size": (3, 3), "padding": [1, (0, 2)]}),
        ((2, 7, 9, 4), {"kernel_size": (3, 4), "padding": "CIRCULAR", "kernel_dilation": (2, 1)}),
        ((2, 7, 9, 4), {"kernel_size": (3, 3), "padding": "REFLECT", "feature_group_count": 2}),
        ((2, 7, 9, 4), {"kernel_size": (3, 3), "padding": 1, "input_dilation": 2}),
        ((2, 11, 4), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
        ((2, 4, 3, 5, 4, 2), {"kernel_size": (2, 3, 2, 1), "strides": (1, 1, 2, 1)}),
    ],
)
def test_conv_matches_flax(shape, options):
    x = normal(0, *shape)
    layer, flax_layer = (m.Conv(6, bias_init=ONES, **options) for m in (nn, flax.linen))
    expected = jax.jit(flax_layer.init_with_output)(KEY, x)
    chex.assert_trees_all_close(jax.jit(layer.init_with_output)(KEY, x), expected, atol=1e-5)


def test_quaternion_conv():
    x = normal(0, 2, 9, 7, 24)
    layer = nn.QuaternionConv(40, (3, 2), strides=(2, 1), feature_group_count=2, bias_init=ONES)
    y, variables = jax.jit(layer.init_with_output)(KEY, x)
    kernel = variables["params"]["kernel"]
    chex.assert_shape(kernel, (4, 3, 2, 3, 10))
    expected = references.quaternion_conv(x, kernel, strides=(2, 1), groups=2) + 1
    assert relative_error(y, expected) < 1e-5


def test_quaternion_dense():
    x = normal(0, 2, 3, 20)
    y, variables = jax.jit(nn.QuaternionDense(28, bias_init=ONES).init_with_output)(KEY, x)
    kernel = variables["params"]["kernel"]
    chex.assert_shape(kernel, (4, 5, 7))
    assert relative_error(y, references.dense(x, kernel) + 1) < 1e-5


def test_dtypes_of_results_and_parameters():
    layer = nn.QuaternionConv(8, 3, dtype=jnp.bfloat16, param_dtype=jnp.float16)
    y, variables = jax.eval_shape(layer.init_with_output, KEY, jnp.ones((1, 5, 4)))
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {jnp.dtype("float16")}


@pytest.mark.parametrize(
    ("layer", "channels", "message"),
    [
        (nn.QuaternionDense(10), 8, "features in real channels and needs a multiple of 4, got 10"),
        (nn.QuaternionConv(8, 3), 3, "input channels .* multiple of 4, got 3"),
        (nn.QuaternionConv(12, 3, feature_group_count=2), 8, "in each of 2 groups, got 12"),
    ],
)
def test_indivisible_widths_raise(layer, channels, message):
    with pytest.raises(ValueError, match=message):
        layer.init(KEY, jnp.ones((1, 5, channels)))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 4), "strides": (2, 3)},
        {"kernel_size": (2, 3), "strides": (3, 2), "padding": "VALID", "kernel_dilation": (1, 2)},
        {"kernel_size": (3, 3), "strides": (2, 2), "padding": [(1, 2), (0, 1)]},
        {"kernel_size": (5, 2), "strides": (2, 3), "padding": "CIRCULAR"},
        {"kernel_size": (4,), "padding": "CIRCULAR"},
        {"kernel_size": (3, 4), "strides": (2, 3), "transpose_kernel": True},
        {"kernel_size": (3, 5), "strides": (2, 1), "padding": "CIRCULAR", "transpose_kernel": True},
    ],
)
def test_conv_transpose_matches_flax(options):
    x = normal(0, 2, 5, 7, 4)
    layer, flax_layer = (m.ConvTranspose(6, bias_init=ONES, **options) for m in (nn, flax.linen))
    expected = jax.jit(flax_layer.init_with_output)(KEY, x)
    chex.assert_trees_all_close(jax.jit(layer.init_with_output)(KEY, x), expected, atol=1e-5)


COMPLEX = nn.Algebra.from_table([[[1, 0], [0, 1]], [[0, 1], [-1, 0]]])


@pytest.mark.parametrize("kind", ["Dense", "Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("prefix", "options", "weight_fraction", "rule_size", "gain"),
    [
        ("Quaternion", {}, 4 / 16, 0, 2),
        ("Rotation", {}, 5 / 16, 0, 2),
        ("Rotation", {"algebra": nn.algebras.UNSCALED_ROTATION}, 4 / 16, 0, 1),
        ("GreyAxis", {}, 2 / 9, 0, None),
        ("PHM", {"n": 2}, 1 / 2, 8, 2),
        ("PHM", {"n": 6}, 1 / 6, 216, 2),
        ("", {"algebra": COMPLEX}, 1 / 2, 0, 2),
    ],
)
def test_parameter_count_and_gain(kind, prefix, options, weight_fraction, rule_size, gain):
    x, fan_in, fan_out = normal(0, 64, 6, 384), 384, 120
    if kind != "Dense":
        options = options | {"kernel_size": 3, "padding": 0, "feature_group_count": 2}
        fan_in, fan_out = 3 * 192, 3 * 120
    y, variables = jax.jit(getattr(nn, prefix + kind)(120, **options).init_with_output)(KEY, x)
    count = sum(leaf.size for leaf in jax.tree.leaves(variables))
    assert count == round(fan_in * 120 * weight_fraction) + rule_size + 120
    assert float(y.var()) == pytest.approx(gain or 2 * fan_in / (fan_in + fan_out), rel=0.1)


def test_algebra_from_table_matches_complex_product():
    x = normal(0, 9, 10)
    y, variables = nn.Dense(6, algebra=COMPLEX).init_with_output(KEY, x)
    real, imaginary = np.asarray(variables["params"]["kernel"], float)
    assert relative_error(y, (x.view(np.complex64) @ (real + 1j * imaginary)).view(float)) < 1e-6


def test_grey_axis_initialization_matches_the_paper():
    scale, angle = nn.GreyAxisConv(60, (3, 3)).init(KEY, jnp.ones((3, 3, 90)))["params"]["kernel"]
    for values, limit in ((scale, (6 / (9 * 30 + 9 * 20)) ** 0.5), (angle, np.pi / 2)):
        assert 0.99 * limit < abs(values).max() <= limit
        assert values.std() == pytest.approx(limit / 3**0.5, rel=0.03)


@pytest.mark.parametrize(
    ("prefix", "options"),
    [
        ("", {"kernel_size": (4, 3), "strides": (1, 3), "padding": "CIRCULAR"}),
        ("", {"kernel_size": (5, 2), "strides": (3, 3), "padding": "CIRCULAR"}),
        ("Quaternion", {"kernel_size": (3, 3), "strides": 2, "padding": "CIRCULAR"}),
        ("Quaternion", {"kernel_size": (3, 4), "strides": (2, 3), "feature_group_count": 2}),
        ("Rotation", {"kernel_size": (2, 3), "strides": (2, 3), "padding": "VALID"}),
        ("GreyAxis", {"kernel_size": (3, 2), "kernel_dilation": 3, "padding": "CIRCULAR"}),
        ("PHM", {"kernel_size": (2, 3), "strides": 3, "kernel_dilation": 2, "n": 3}),
    ],
)
def test_transpose_kernel_gives_the_adjoint(prefix, options):
    x = normal(0, 2, 6, 12, 24)
    conv = getattr(nn, f"{prefix}Conv")(48, use_bias=False, **options)
    adjoint = getattr(nn, f"{prefix}ConvTranspose")(
        24, use_bias=False, transpose_kernel=True, **options
    )
    shapes = jax.eval_shape(conv.init, KEY, x)
    variables = jax.tree.map(lambda leaf: normal(1, *leaf.shape), shapes)
    y, backward = jax.vjp(lambda x: conv.apply(variables, x), x)
    assert relative_error(adjoint.apply(variables, y), np.asarray(backward(y)[0])) < 1e-4


def test_causal_padding_ignores_later_steps():
    x = normal(0, 8, 120, 128)
    layer = nn.QuaternionConv(128, (5,), padding="CAUSAL")
    y, variables = layer.init_with_output(KEY, x)
    expected = references.quaternion_conv(x[:1], variables["params"]["kernel"], padding=[(4, 0)])
    assert relative_error(y[:1], expected) < 1e-5
    for value in (1e9, np.inf, np.nan):
        changed = x.copy()
        changed[:, 61:] = value
        np.testing.assert_array_equal(layer.apply(variables, changed)[:, :61], y[:, :61])
