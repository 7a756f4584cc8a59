import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from qcnn_jax import nn, ops
from qcnn_jax.ops import convolution, dense
from qcnn_jax.ops.convolution.planner import Plan
from tests import references
from tests.ops.test_linear import assert_bilinear_map_matches
from tests.ops.test_sharding import assert_sharded_batch_matches
from tests.references import normal, relative_error
from tests.tiny import four_devices

RANKS = {
    "COMPLEX": 3,
    "GREY_AXIS": 4,
    "TESSARINE": 6,
    "HAMILTON": 8,
    "COQUATERNION": 8,
    "DUAL_QUATERNION": 24,
    "OCTONION": 32,
}
COMPLEX_TABLE = [[[1, 0], [0, 1]], [[0, 1], [-1, 0]]]


@pytest.fixture
def force_decomposition(monkeypatch):
    """Returns a function that copies a product, so that no other test shares its jit cache."""

    def copy_product(product=ops.HAMILTON, plan=None):
        for module in (convolution, dense):
            monkeypatch.setattr(module, "prefers_decomposition", lambda *_: True)
        if plan:
            monkeypatch.setattr(convolution, "choose_plan", lambda *_: plan)
        return ops.Product(product.factors, dataclasses.replace(product.decomposition))

    return copy_product


def assert_trees_match(actual, expected, bound):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert relative_error(a, np.asarray(b)) < bound


@functools.partial(jax.jit, static_argnums=0)
def compute_value_and_gradients(function, x, kernel):
    y, backward = jax.vjp(function, x, kernel)
    return y, backward(normal(2, *y.shape).astype(y.dtype))


@pytest.mark.parametrize(("name", "rank"), RANKS.items())
def test_every_decomposition_matches_its_block_matrix(force_decomposition, name, rank):
    algebra = getattr(nn.algebras, name)
    assert algebra.product.decomposition.rank == rank
    product = force_decomposition(algebra.product)
    x, kernel = normal(0, 3, 2, 5 * algebra.size), normal(1, *algebra.component_shape, 5, 7)
    with jax.enable_x64():
        x, kernel = x.astype(float), kernel.astype(float)
        actual = jax.jit(product.dense)(x, kernel)
        assert relative_error(actual, x @ np.asarray(product.matrix(kernel))) < 1e-13


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_dense_matches_float64(force_decomposition, batch):
    x, kernel = normal(0, *batch, 20), normal(1, 4, 5, 7)
    assert_bilinear_map_matches(force_decomposition().dense, references.dense, x, kernel, 2e-6)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "plan"),
    [
        ((2, 9, 7, 12), (4, 3, 2, 3, 5), {"strides": (2, 1)}, Plan("im2col")),
        (
            (2, 9, 7, 12),
            (4, 5, 3, 3, 2),
            {"strides": 2, "dilation": (1, 3)},
            Plan("winograd", (2, 1)),
        ),
        (
            (2, 4, 5, 8),
            (4, 3, 4, 2, 3),
            {"input_dilation": 2, "padding": 2},
            Plan("winograd", (2, 2)),
        ),
    ],
)
def test_conv_matches_float64(force_decomposition, x, kernel, options, plan):
    assert_bilinear_map_matches(
        functools.partial(force_decomposition(plan=plan).conv, **options),
        functools.partial(references.quaternion_conv, **options),
        normal(0, *x),
        normal(1, *kernel),
        2e-5,
    )


def test_transposed_kernel_gives_the_adjoint(force_decomposition):
    product = force_decomposition(nn.algebras.COMPLEX.product)
    x, kernel, options = normal(0, 2, 7, 10), normal(1, 2, 4, 3, 5), {"transpose_kernel": True}
    expected = ops.conv_transpose(x, product.matrix(kernel), strides=2, **options)
    assert_trees_match(product.conv_transpose(x, kernel, strides=2, **options), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "size", "tile", "bound"), [("HAMILTON", 3, 5, 2e-5), ("COMPLEX", 5, 6, 1e-4)]
)
def test_largest_tile_satisfies_the_error_bound(force_decomposition, name, size, tile, bound):
    algebra = getattr(nn.algebras, name)
    product = force_decomposition(algebra.product, Plan("winograd", (tile, tile)))
    x, kernel = (
        normal(0, 1, 10, 12, 516),
        normal(1, *algebra.component_shape, size, size, 516 // algebra.size, 4),
    )
    y, gradients = compute_value_and_gradients(product.conv, x, kernel)
    matrix, backward = jax.vjp(product.matrix, kernel)
    dx, dmatrix = references.conv_gradients(x, np.asarray(matrix), normal(2, *y.shape))
    expected = references.conv(x, np.asarray(matrix)), dx, backward(np.float32(dmatrix))
    assert_trees_match((y, gradients), expected, bound)


def test_conv_is_exactly_causal(force_decomposition):
    product = force_decomposition(plan=Plan("winograd", (1, 2)))
    x, kernel = normal(0, 2, 9, 6, 8), normal(1, 4, 3, 3, 2, 3)
    conv = jax.jit(functools.partial(product.conv, padding=[(2, 0), (1, 1)]))
    is_future = np.arange(9).reshape(1, 9, 1, 1) >= 5
    actual = conv(np.where(is_future, np.float32("nan"), x), kernel)
    np.testing.assert_array_equal(actual[:, :5], conv(x, kernel)[:, :5])


def test_dense_works_under_every_transformation(force_decomposition):
    row_count = 1280  # Enough for a chunked weight gradient.
    xs, kernel = normal(0, jax.local_device_count(), row_count, 12), normal(1, 4, 3, 5) / 4
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("d",))

    def apply_transforms(function):
        gradient = jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))
        specs = (PartitionSpec("d"), PartitionSpec())
        sharded = jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=specs)

        @jax.jit
        def apply_on_one_device(xs, kernel):
            return (
                jax.vmap(gradient, (0, None))(xs, kernel),
                jax.vmap(function, (None, 0))(xs[0], jnp.stack([kernel, -kernel])),
                jax.jvp(function, (xs[0], kernel), (xs[-1], kernel[::-1])),
                jax.grad(lambda w: (gradient(xs[0], w)[1] ** 2).sum())(kernel),
            )

        exported = jax.export.export(jax.jit(gradient), platforms=("cpu", "cuda"))(xs[0], kernel)
        return (
            apply_on_one_device(xs, kernel),
            jax.jit(sharded)(xs.reshape(-1, 12), kernel),
            exported.call(xs[0], kernel),
        )

    expected = apply_transforms(lambda x, w: x @ ops.block_matrix(w))
    assert_trees_match(apply_transforms(force_decomposition().dense), expected, 1e-4)


@four_devices
def test_conv_on_a_sharded_batch(force_decomposition):
    conv = force_decomposition().conv
    assert_sharded_batch_matches(conv, normal(0, 4, 5, 12), normal(1, 4, 3, 3, 2))


def test_empty_batch_gives_empty_output(force_decomposition):
    assert force_decomposition().conv(jnp.ones((0, 5, 8)), jnp.ones((4, 3, 2, 3))).shape == (
        0,
        5,
        12,
    )


@pytest.mark.parametrize(
    ("channels", "dtype", "platform", "is_decomposed"),
    [
        (512, "float32", "cpu", True),
        (64, "float32", "cpu", False),
        (512, "bfloat16", "cpu", False),
        (512, "float32", "cuda", False),
    ],
)
@pytest.mark.parametrize("kernel_size", [(), (1, 1), (3, 3)], ids=str)
def test_only_wide_cpu_layers_are_decomposed(kernel_size, channels, dtype, platform, is_decomposed):
    x = jax.ShapeDtypeStruct((8, 12, 12, channels), dtype)
    kernel = jax.ShapeDtypeStruct((4, *kernel_size, channels // 4, channels // 4), dtype)
    function = ops.quaternion_conv if kernel_size else ops.quaternion_dense
    text = jax.jit(function).trace(x, kernel).lower(lowering_platforms=(platform,)).as_text()
    multiplies_by_factors = bool(re.search("dot_general.*[<x]8x4xf32>", text))
    assert multiplies_by_factors == is_decomposed


def test_custom_algebra_uses_its_decomposition(force_decomposition):
    decomposition = [[1, 0], [-1, 1], [1, 1]], [[1, 1], [1, 0], [0, 1]]
    product = force_decomposition(nn.Algebra.from_table(COMPLEX_TABLE, decomposition).product)
    x, kernel = normal(0, 3, 10), normal(1, 2, 5, 7)
    expected = x.view(np.complex64) @ (kernel[0] + 1j * kernel[1]).astype(np.complex128)
    assert relative_error(product.dense(x, kernel), expected.view(float)) < 1e-6


@pytest.mark.parametrize(
    ("decomposition", "message"),
    [
        ((np.eye(2), np.eye(2)), "No combination of the 2 products"),
        ((np.eye(2), np.ones((3, 2))), r"two matrices of shape \(rank, 2\)"),
        ((np.eye(2),) * 3, "two matrices"),
        ((np.ones((4, 2)),) * 2, "rank from 1 to 3, .* got 4"),
        ((np.eye(2), np.full((2, 2), np.nan)), "finite"),
    ],
)
def test_invalid_decomposition_raises(decomposition, message):
    with pytest.raises(ValueError, match=message):
        nn.Algebra.from_table(COMPLEX_TABLE, decomposition)
