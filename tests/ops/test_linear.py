import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from qcnn_jax import ops
from qcnn_jax.ops.quaternions import MULTIPLICATION_TABLE
from tests import references
from tests.references import normal, relative_error

RULE = normal(9, 5, 5, 5)
# name -> the channels of a feature, the leading axes of each weight, and the float64 dense map.
PRODUCTS = {
    "quaternion": (4, [(4,)], references.dense),
    "grey_axis": (3, [(2,)], references.grey_axis_dense),
    "rotation": (4, [(4,), ()], references.rotation_dense),
    "phm": (5, [(5,)], functools.partial(references.phm_dense, rule=RULE)),
}


def get_op(name, kind, **options):
    shared = (RULE,) if name == "phm" else ()
    return lambda x, *weights: getattr(ops, f"{name}_{kind}")(x, *weights, *shared, **options)


def assert_matches_reference(function, reference, *arguments):
    """Checks values, and derivatives against differences in float64."""
    directions = tuple(normal(20 + n, *a.shape) for n, a in enumerate(arguments))
    y, tangent = jax.jit(functools.partial(jax.jvp, function))(arguments, directions)
    upper, lower = (
        reference(*(a + np.float64(h) * d for a, d in zip(arguments, directions, strict=True)))
        for h in (1e-6, -1e-6)
    )
    assert relative_error(y, reference(*arguments)) < 2e-5
    assert relative_error(tangent, (upper - lower) / 2e-6) < 2e-5


@pytest.mark.parametrize("batch", [(2, 3), (19,)], ids=["few rows", "many rows"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_dense_matches_reference(name, batch):
    size, leading_shapes, reference = PRODUCTS[name]
    weights = (normal(n, *leading, 6, 7) for n, leading in enumerate(leading_shapes))
    assert_matches_reference(
        get_op(name, "dense"), reference, normal(5, *batch, 6 * size), *weights
    )


@pytest.mark.parametrize(
    ("kind", "space", "kernel", "options", "reference_options"),
    [
        ("conv", (9, 7), (3, 2, 6, 5), {}, {}),
        ("conv", (11,), (3, 1, 6), {"groups": 3, "strides": 2}, {"groups": 3, "strides": 2}),
        (
            "conv_transpose",
            (4, 5, 3),
            (3, 2, 1, 3, 4),
            {"strides": (2, 3, 1), "padding": 1, "groups": 2},
            {"input_dilation": (2, 3, 1), "padding": 1, "groups": 2},
        ),
    ],
    ids=["2-D", "1-D depthwise", "3-D transposed in groups"],
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_convolutions_match_reference(name, kind, space, kernel, options, reference_options):
    size, leading_shapes, dense = PRODUCTS[name]
    x = normal(5, 2, *space, size * kernel[-2] * options.get("groups", 1))
    reference = functools.partial(
        references.conv_from_dense, dense, rank=len(space), **reference_options
    )
    weights = (normal(n, *leading, *kernel) for n, leading in enumerate(leading_shapes))
    assert_matches_reference(get_op(name, kind, **options), reference, x, *weights)


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_follows_lax(seed):
    random = np.random.default_rng(seed)
    rank, padding = seed % 3 + 1, ["SAME", "VALID"][seed % 2]
    window, strides, space = (tuple(random.integers(1, n, rank).tolist()) for n in (6, 5, 6))
    dilation = (1 + (seed % 4 == 3),) * rank
    x, kernel = normal(0, 2, *space, 7), normal(1, *window, 7, 6)
    actual = ops.conv_transpose(x, kernel, strides=strides, padding=padding, dilation=dilation)
    expected = lax.conv_transpose(x, kernel, strides, padding, dilation)
    assert relative_error(actual, np.asarray(expected)) < 1e-5


def test_the_adjoint_is_transposed_with_flipped_conjugate_weights():
    x, kernel, y = normal(0, 2, 9, 11, 12), normal(1, 4, 3, 5, 3, 7), normal(2, 2, 4, 4, 28)
    adjoint = np.concatenate([kernel[:1], -kernel[1:]])[:, ::-1, ::-1].swapaxes(-1, -2)
    options = {"strides": 2, "padding": "VALID"}
    forward_product = np.vdot(ops.quaternion_conv(x, kernel, **options), y)
    adjoint_product = np.vdot(x, ops.quaternion_conv_transpose(y, adjoint, **options))
    assert forward_product == pytest.approx(adjoint_product, rel=1e-4)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6, 0.03, 1, 1e3, 1e30])
def test_a_rotation_is_orthogonal_at_any_weight_size(size):
    kernel = normal(0, 4, 1, 1) * np.float32(size)
    matrix = np.asarray(ops.rotation_matrix(kernel))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(4), atol=1e-6)
    assert np.linalg.det(matrix) == pytest.approx(1, abs=1e-5)
    chex.assert_tree_all_finite(jax.jacobian(ops.rotation_matrix)(kernel))


def test_grey_axis_preserves_gray_and_rotates_red_to_green():
    kernel = np.float32([2, 2 * np.pi / 3]).reshape(2, 1, 1)
    actual = ops.grey_axis_dense(np.float32([[1, 1, 1], [1, 0, 0]]), kernel)
    np.testing.assert_allclose(actual, [[2, 2, 2], [0, 2, 0]], atol=1e-6)


def test_phm_can_learn_the_hamilton_product():
    kernel = normal(0, 4, 2, 3, 5)
    chex.assert_trees_all_close(
        ops.phm_matrix(kernel, jnp.float32(MULTIPLICATION_TABLE)), ops.block_matrix(kernel)
    )


def test_invalid_weight_shapes_raise():
    with pytest.raises(ValueError, match=r"grey-axis kernel has shape \(2, "):
        ops.grey_axis_matrix(jnp.ones((3, 2, 2)))
    with pytest.raises(ValueError, match="scale must have the shape"):
        ops.rotation_matrix(jnp.ones((4, 2, 3)), jnp.ones(3))
    with pytest.raises(ValueError, match=r"\(n, n, n\)"):
        ops.phm_matrix(jnp.ones((2, 2, 3)), jnp.ones((2, 3, 3)))
    with pytest.raises(ValueError, match="2 output features do not split into 3 groups"):
        ops.grey_axis_conv_transpose(jnp.ones((1, 5, 9)), jnp.ones((2, 3, 1, 2)), groups=3)


def assert_bilinear_map_matches(function, reference, x, kernel, bound):
    """Checks values, and gradients by their inner products with random directions."""
    y, backward = jax.vjp(function, x, kernel)
    assert relative_error(y, reference(x, kernel)) < bound
    cotangent = normal(2, *y.shape)
    dx, dkernel = (np.asarray(g, float) for g in backward(cotangent))
    u, v = normal(3, 12, *x.shape), normal(4, 12, *kernel.shape)
    expected = [[np.vdot(cotangent, reference(a, kernel)) for a in u]]
    expected.append([np.vdot(cotangent, reference(x, b)) for b in v])
    for gradient, directions, products in zip((dx, dkernel), (u, v), expected, strict=True):
        actual = np.array([np.vdot(gradient, d) for d in directions])
        assert relative_error(actual, np.array(products)) < bound


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (19,)], ids=str)
def test_dense_matches_reference_for_both_expansions(batch):
    x, kernel = normal(0, *batch, 20), normal(1, 4, 5, 7)
    assert_bilinear_map_matches(ops.quaternion_dense, references.dense, x, kernel, 2e-6)


@pytest.mark.parametrize(
    ("x", "kernel", "options"),
    [
        ((2, 9, 7, 24), (4, 3, 3, 6, 5), {}),
        ((2, 9, 7, 24), (4, 3, 3, 3, 10), {"groups": 2}),
        ((2, 9, 7, 12), (4, 3, 3, 1, 6), {"groups": 3, "strides": (2, 1)}),
        ((2, 4, 5, 8), (4, 3, 3, 2, 3), {"input_dilation": 2, "padding": 1}),
        ((3, 17, 8), (4, 5, 2, 6), {"dilation": 2, "padding": "VALID"}),
        ((2, 5, 6, 7, 8), (4, 2, 3, 1, 2, 3), {"strides": (1, 2, 1)}),
    ],
)
def test_quaternion_conv_matches_reference(x, kernel, options):
    assert_bilinear_map_matches(
        lambda x, w: ops.quaternion_conv(x, w, **options),
        lambda x, w: references.quaternion_conv(x, w, **options),
        normal(0, *x),
        normal(1, *kernel),
        2e-5,
    )


def test_flatten_and_dense_equal_a_conv_over_the_whole_map():
    x, kernel = normal(0, 2, 3, 5, 24), normal(1, 4, 3, 5, 6, 7)
    flat = ops.quaternion_dense(x.reshape(2, -1), kernel.reshape(4, -1, 7))
    whole = ops.quaternion_conv(x, kernel, padding="VALID")
    chex.assert_trees_all_close(flat, whole[:, 0, 0], atol=1e-4)


def test_conv_commutes_with_a_product_from_the_right():
    x, kernel, q = normal(0, 2, 6, 5, 12), normal(1, 4, 3, 3, 3, 7), normal(2, 4)

    def multiply_by_q(x):
        return ops.hamilton_product(x.reshape(-1, 4), q).reshape(x.shape)

    before, after = (
        ops.quaternion_conv(multiply_by_q(x), kernel),
        multiply_by_q(ops.quaternion_conv(x, kernel)),
    )
    chex.assert_trees_all_close(before, after, atol=1e-3)


def test_invalid_quaternion_shapes_raise():
    with pytest.raises(ValueError, match="last axis of 4"):
        ops.hamilton_product(jnp.ones(4), jnp.ones((4, 1)))
    with pytest.raises(ValueError, match="counted in features of 4 channels"):
        ops.quaternion_dense(jnp.ones(8), jnp.ones((4, 8, 3)))
    with pytest.raises(ValueError, match=r"\(4, ..., in, out\)"):
        ops.quaternion_conv(jnp.ones((1, 5, 5, 8)), jnp.ones((3, 3, 2, 2)))
    # The 12 real outputs would split in two, but only by splitting a quaternion.
    with pytest.raises(ValueError, match="3 output features"):
        ops.quaternion_conv(jnp.ones((1, 5, 5, 8)), jnp.ones((4, 3, 3, 1, 3)), groups=2)
