import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from qcnn_jax import ops
from qcnn_jax.ops import convolution
from qcnn_jax.ops.convolution import planner, windows
from qcnn_jax.ops.convolution.geometry import resolve_geometry
from qcnn_jax.ops.convolution.planner import Plan
from tests import references
from tests.references import normal, relative_error

CASES = {
    "3x3": ((2, 13, 11, 6), (3, 3, 6, 7), {}),
    "valid": ((3, 12, 9, 5), (3, 3, 5, 4), {"padding": "VALID"}),
    "4x2": ((2, 9, 10, 3), (4, 2, 3, 5), {}),
    "1x1": ((2, 5, 7, 3), (1, 1, 3, 4), {}),
    "1x5": ((2, 7, 11, 3), (1, 5, 3, 4), {}),
    "strides": ((2, 14, 11, 3), (5, 3, 3, 4), {"strides": (2, 3)}),
    "large strided": ((2, 14, 11, 3), (7, 5, 3, 4), {"strides": 2}),
    "stride above kernel size": ((2, 14, 11, 3), (2, 1, 3, 4), {"strides": 3, "padding": "VALID"}),
    "dilation": ((2, 13, 12, 3), (3, 2, 3, 5), {"dilation": (2, 3), "strides": (1, 2)}),
    "shared factor": ((2, 23, 19, 3), (3, 4, 3, 5), {"dilation": (2, 4), "strides": (4, 6)}),
    "cropping": ((2, 9, 8, 3), (3, 3, 3, 5), {"padding": [(3, -1), (0, 2)]}),
    "transposed": ((2, 5, 4, 3), (3, 3, 3, 5), {"input_dilation": (2, 3), "padding": 2}),
    "groups": ((2, 9, 7, 12), (3, 3, 4, 15), {"groups": 3}),
    "strided groups": ((2, 9, 12, 6), (3, 4, 2, 9), {"groups": 3, "strides": 2}),
    "transposed groups": (
        (2, 5, 4, 6),
        (3, 4, 2, 9),
        {"groups": 3, "input_dilation": 2, "padding": 2},
    ),
    "depthwise": ((2, 9, 7, 5), (3, 3, 1, 10), {"groups": 5}),
    "1-D": ((3, 23, 4), (5, 4, 6), {}),
    "1-D all": ((3, 23, 4), (3, 2, 6), {"strides": 2, "dilation": 3, "groups": 2}),
    "3-D": ((2, 5, 7, 6, 4), (3, 2, 3, 4, 8), {}),
    "4-D": ((2, 4, 5, 3, 4, 2), (2, 3, 1, 2, 2, 3), {"strides": (1, 2, 1, 1)}),
    "3-D all": (
        (2, 7, 9, 8, 4),
        (2, 3, 2, 2, 6),
        {"strides": (1, 2, 3), "dilation": 2, "groups": 2},
    ),
}


def assert_matches_reference(function, x_shape, kernel_shape, options):
    """Checks the values and both gradients against the error bound for the kernel size."""
    x, kernel = normal(0, *x_shape), normal(1, *kernel_shape)
    y = references.conv(x, kernel, **options)
    cotangent = normal(2, *y.shape)

    @jax.jit
    def compute_results(x, kernel):
        y, backward = jax.vjp(function, x, kernel)
        return y, *backward(cotangent)

    expected = y, *references.conv_gradients(x, kernel, cotangent, **options)
    for actual, reference in zip(compute_results(x, kernel), expected, strict=True):
        assert relative_error(actual, reference) < (2e-5 if kernel_shape[:-2] == (3, 3) else 1e-4)


def force_plan(monkeypatch, plan, geometry):
    monkeypatch.setattr(convolution, "choose_plan", lambda *_: plan)
    return functools.partial(convolution.matmul_conv, geometry=geometry)


def list_algorithm_cases():
    for name, (x, kernel, options) in CASES.items():
        plans = planner.list_allowed_plans(resolve_geometry(x, kernel, **options))
        # The largest of each algorithm, and blocks whose sides differ.
        plans_by_algorithm = {plan.algorithm: plan for plan in plans} | {"xla": None}
        if "block_im2col" in plans_by_algorithm:
            plans_by_algorithm["block_im2col"] = Plan("block_im2col", (3, 2, 4)[: len(x) - 2])
        for algorithm, plan in plans_by_algorithm.items():
            yield pytest.param(x, kernel, options, plan, id=f"{name}-{algorithm}")


@pytest.mark.parametrize(("x", "kernel", "options", "plan"), list(list_algorithm_cases()))
def test_every_algorithm_matches_float64(monkeypatch, x, kernel, options, plan):
    geometry = resolve_geometry(x, kernel, **options)
    if plan is None:
        assert_matches_reference(
            functools.partial(convolution.xla_conv, geometry=geometry), x, kernel, options
        )
    else:
        assert_matches_reference(force_plan(monkeypatch, plan, geometry), x, kernel, options)


@pytest.mark.parametrize("case", ["3x3", "strides", "dilation", "transposed", "1-D", "3-D all"])
def test_depthwise_conv_matches_reference(case):
    x, kernel, options = CASES[case]
    x, kernel, options = (*x[:-1], 17), (*kernel[:-2], 1, 17), options | {"groups": 17}
    assert planner.choose_plan(x[0], kernel, resolve_geometry(x, kernel, **options)) == Plan(
        "depthwise"
    )
    assert_matches_reference(functools.partial(ops.conv, **options), x, kernel, options)


@pytest.mark.parametrize("window", [2, 3, 4, 5, 7])
def test_largest_tile_satisfies_the_error_bound_on_wide_layers(monkeypatch, window):
    x, kernel = (1, 12, 13, 512), (window, window, 512, 8)
    geometry = resolve_geometry(x, kernel)
    assert_matches_reference(
        force_plan(monkeypatch, planner.list_allowed_plans(geometry)[-1], geometry), x, kernel, {}
    )


@pytest.mark.parametrize("tile", [(6, 6), (5, 5)])
def test_the_capsule_convolution_satisfies_the_error_bound(monkeypatch, tile):
    x, kernel, options = (2, 20, 20, 256), (9, 9, 256, 8), {"strides": 2, "padding": "VALID"}
    assert_matches_reference(
        force_plan(monkeypatch, Plan("winograd", tile), resolve_geometry(x, kernel, **options)),
        x,
        kernel,
        options,
    )


@pytest.mark.parametrize("tile", [(1, 2), (2, 3), (4, 4), (5, 1)])
def test_smaller_tiles_match_reference(monkeypatch, tile):
    x, kernel, options = CASES["3x3"]
    assert_matches_reference(
        force_plan(monkeypatch, Plan("winograd", tile), resolve_geometry(x, kernel)),
        x,
        kernel,
        options,
    )


@pytest.mark.parametrize("plan", [Plan("im2col"), Plan("winograd", (4, 2))], ids=str)
def test_uneven_batch_chunks_match_reference(monkeypatch, plan):
    monkeypatch.setattr(windows, "SCRATCH_LIMIT", 4000)
    x, kernel = (7, 8, 6, 3), (3, 3, 3, 4)
    function = force_plan(monkeypatch, plan, resolve_geometry(x, kernel))
    assert "scan" in str(jax.make_jaxpr(function)(jnp.ones(x), jnp.ones(kernel)))
    assert_matches_reference(function, x, kernel, {})


@pytest.mark.parametrize("seed", range(12))
def test_random_geometries_match_reference(seed):
    random = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(random.choice([1, 1, 2]))
    sample = lambda low, high: tuple(random.integers(low, high, rank).tolist())  # noqa: E731
    options = {"groups": groups, "padding": ["SAME", "VALID", 1][random.integers(3)]}
    if seed % 2:
        options |= {"strides": sample(1, 4), "dilation": sample(1, 3)}
    x, kernel = (3, *sample(7, 12), 20 * groups), (*sample(1, 5), 20, 22)
    assert_matches_reference(functools.partial(ops.conv, **options), x, kernel, options)


def test_choose_plan_selects_expected_algorithm():
    def get_plan(x, kernel, **options):
        return planner.choose_plan(
            x[0], kernel, resolve_geometry(x, kernel, padding="VALID", **options)
        )

    assert get_plan((32, 12, 12, 256), (3, 3, 256, 512)) == ("winograd", (5, 5))
    assert get_plan((32, 32, 32, 4), (3, 3, 4, 64)) == Plan("im2col")
    assert get_plan((1, 4, 4, 512), (3, 3, 512, 512)) == Plan("im2col")
    assert get_plan((128, 20, 20, 256), (9, 9, 256, 256), strides=2) == ("winograd", (6, 6))
    assert get_plan((1, 20, 20, 256), (9, 9, 256, 256), strides=2) == Plan("im2col")
    assert get_plan((32, 32, 32, 64), (3, 3, 64, 64), dilation=2).algorithm == "winograd"
    assert get_plan((32, 32, 32, 64), (7, 7, 1, 64), groups=64) == Plan("depthwise")
    assert get_plan((32, 32, 32, 64), (7, 7, 1, 128), groups=64).algorithm == "block_im2col"


@pytest.mark.parametrize(("platform", "uses_xla"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_platform_selects_the_algorithm(platform, uses_xla):
    gradient = jax.jit(jax.grad(lambda x, w: (ops.conv(x, w) ** 2).sum(), (0, 1)))
    traced = gradient.trace(jnp.ones((4, 12, 12, 32)), jnp.ones((3, 3, 32, 32)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in text) == uses_xla
    assert ("stablehlo.dot_general" in text) != uses_xla


@pytest.mark.parametrize("strides", [1, 2], ids=["winograd", "im2col"])
def test_works_under_every_transformation(strides):
    count = jax.local_device_count()
    xs, kernel = normal(0, count, 3, 8, 12, 48), normal(1, 3, 3, 48, 40) / 20
    geometry = resolve_geometry(xs.shape[1:], kernel.shape, strides=strides)
    assert bool(planner.choose_plan(3, kernel.shape, geometry).tile) == (strides == 1)
    mesh = Mesh(np.array(jax.local_devices()), ("d",))

    @jax.jit
    def apply_single_device_transforms(partial_conv):
        conv = partial_conv.func
        gradient = jax.grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1))
        return (
            jax.vmap(gradient, (0, None))(xs, kernel),
            jax.vmap(conv, (None, 0))(xs[0], jnp.stack([kernel, -kernel])),
            jax.jvp(conv, (xs[0], kernel), (xs[-1], kernel[::-1])),
            jax.grad(lambda w: (gradient(xs[0], w)[0] ** 2).sum())(kernel),
            lax.scan(lambda w, x: (w, gradient(x, w)), kernel, xs)[1],
        )

    def apply_transforms(conv):
        gradient = jax.grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1))
        specs = (PartitionSpec("d"), PartitionSpec())
        sharded = jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=specs)
        return (
            apply_single_device_transforms(jax.tree_util.Partial(conv)),
            jax.pmap(gradient, in_axes=(0, None))(xs, kernel),
            jax.jit(sharded)(xs.reshape(-1, *xs.shape[2:]), kernel),
        )

    matmul_results = apply_transforms(lambda x, w: ops.conv(x, w, strides=strides))
    xla_results = apply_transforms(lambda x, w: convolution.xla_conv(x, w, geometry))
    for actual, expected in zip(*map(jax.tree.leaves, (matmul_results, xla_results)), strict=True):
        assert relative_error(actual, np.asarray(expected)) < 1e-4


def test_output_dtypes():
    x, kernel = normal(0, 2, 12, 12, 32), normal(1, 3, 3, 32, 32)
    half = jnp.bfloat16(x), jnp.bfloat16(kernel)
    chex.assert_type(ops.conv(*half), jnp.bfloat16)
    assert relative_error(ops.conv(*half), references.conv(*half)) < 2**-8
    chex.assert_type(ops.conv(half[0], kernel), jnp.float32)
    chex.assert_type(ops.conv(x.astype(np.int32), kernel.astype(np.int32)), jnp.float32)
    with jax.enable_x64():
        exact = ops.conv(x.astype(float), kernel.astype(float))
        assert relative_error(exact, references.conv(x, kernel)) < 1e-12


def test_empty_batch_gives_empty_output():
    chex.assert_shape(ops.conv(jnp.ones((0, 5, 6, 2)), jnp.ones((3, 3, 2, 4))), (0, 5, 6, 4))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ((5, 6, 4), {}, "spatial axes"),
        ((1, 5, 6, 3), {}, "3 channels"),
        ((1, 5, 6, 16), {"groups": 4}, "do not split into 4 groups"),
        ((1, 5, 6, 4), {"strides": (1, 1, 1)}, "strides"),
        ((1, 5, 6, 4), {"dilation": 0}, "dilation"),
        ((1, 5, 6, 4), {"padding": "FULL"}, "padding"),
        ((1, 5, 6, 4), {"input_dilation": 2}, "or integers"),
        ((1, 2, 6, 4), {"padding": "VALID"}, "does not fit"),
    ],
)
def test_invalid_arguments_raise(x, options, message):
    with pytest.raises(ValueError, match=message):
        ops.conv(jnp.ones(x), jnp.ones((3, 3, 4, 6)), **options)


def test_kernel_longer_than_the_winograd_points_has_a_valid_plan():
    x, kernel = (8, 30, 30, 64), (13, 3, 64, 64)
    plans = planner.list_allowed_plans(resolve_geometry(x, kernel))
    assert "winograd" not in {plan.algorithm for plan in plans}


def test_winograd_on_one_axis_keeps_the_error_bound(monkeypatch):
    x, kernel, options = (1, 12, 13, 128), (10, 5, 128, 8), {"padding": [(9, 0), (2, 2)]}
    geometry = resolve_geometry(x, kernel, **options)
    plan = planner.list_allowed_plans(geometry)[-1]
    assert plan == Plan("winograd", (1, 6))
    assert_matches_reference(force_plan(monkeypatch, plan, geometry), x, kernel, options)


def list_largest_plans(geometry):
    return {plan.algorithm: plan for plan in planner.list_allowed_plans(geometry)}.values()


@pytest.mark.parametrize(
    ("kernel_size", "options"),
    [
        ((5,), {"padding": [(4, 0)]}),
        ((5,), {"padding": "VALID", "strides": 2}),
        ((3,), {"padding": [(6, 0)], "dilation": 3, "groups": 2}),
        ((4,), {"padding": [(6, 6)], "dilation": 2, "strides": 4}),
        ((3,), {"padding": [(2, 1)], "input_dilation": 2}),
        ((3, 1), {"padding": "SAME"}),
        ((3, 3), {"padding": [(2, 0), (1, 1)]}),
        ((3, 3), {"padding": [(0, 0), (1, 1)], "strides": 2}),
        ((4, 3), {"padding": [(3, 3), (1, 1)], "strides": 2}),
        ((3, 2), {"padding": "VALID"}),
        ((2, 3, 3), {"padding": [(1, 0), (1, 1), (1, 1)]}),
        ((3, 3, 3), {"padding": "VALID"}),
    ],
    ids=str,
)
def test_every_allowed_plan_is_exactly_causal(monkeypatch, kernel_size, options):
    x = normal(0, 2, 20, *[6] * (len(kernel_size) - 1), 4)
    kernel = normal(1, *kernel_size, 4 // options.get("groups", 1), 2)
    expected = references.conv(x, kernel, **options)
    is_future = (np.arange(20) >= 11).reshape(-1, *[1] * len(kernel_size))
    reads_future = references.conv(np.ones_like(x) * is_future, abs(kernel), **options) > 0
    past_length = reads_future.swapaxes(0, 1).reshape(expected.shape[1], -1).any(1).argmax()
    assert past_length > 0
    geometry = resolve_geometry(x.shape, kernel.shape, **options)
    for plan in list_largest_plans(geometry):
        conv = force_plan(monkeypatch, plan, geometry)

        @jax.jit
        def compute_past(x, conv=conv):
            y, backward = jax.vjp(lambda x: conv(x, kernel)[:, :past_length], x)
            return y, backward(jnp.ones_like(y))[0]

        past, _ = compute_past(x)
        assert relative_error(past, expected[:, :past_length]) < 1e-4
        for value in np.float32([1e9, np.inf, np.nan]):
            actual, gradient = compute_past(np.where(is_future, value, x))
            np.testing.assert_array_equal(actual, past, err_msg=str(plan))
            assert not gradient[:, 11:].any()


@pytest.mark.parametrize(
    ("options", "bound"),
    [({}, 16), ({"strides": 2}, 16), ({"dilation": 2}, 32), ({"input_dilation": 2}, 32)],
    ids=str,
)
def test_nan_spreads_less_than_the_documented_bound(monkeypatch, options, bound):
    options = options | {"padding": 1}
    # Example n has its NaN at position (40 + n, 40 + n), which covers every offset within a tile.
    is_nan = np.zeros((17, 90, 90, 1), bool)
    is_nan[np.arange(16), np.arange(40, 56), np.arange(40, 56)] = True
    kernel = np.ones((5, 5, 1, 1), np.float32)
    expected = references.conv(is_nan, kernel, **options) > 0
    geometry = resolve_geometry(is_nan.shape, kernel.shape, **options)
    for plan in list_largest_plans(geometry):
        conv = jax.jit(force_plan(monkeypatch, plan, geometry))
        actual = np.isnan(conv(np.where(is_nan, np.float32("nan"), 1), kernel))
        assert actual[expected].all()
        assert not actual[16].any()
        for example in range(16):
            spread, window = np.argwhere(actual[example]), np.argwhere(expected[example])
            assert (window.min(0) - spread.min(0)).max() < bound
            assert (spread.max(0) - window.max(0)).max() < bound
