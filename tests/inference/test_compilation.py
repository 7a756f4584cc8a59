import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from qcnn_jax import ops
from qcnn_jax.inference import compilation, cpu_kernels
from qcnn_jax.inference.compilation import StagedFunction, compile_stages


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def compute_staged(function, weights, x):
    """Returns the result, the arrays that are kept between calls, and the compiled program."""
    program = compile_stages(function, weights, x)
    arguments = program.precompute(jax.tree.leaves(weights))
    return np.asarray(program.apply(arguments, x)), arguments, program.apply.as_text()


def convolve_in_float64(x, kernel, strides=(1, 1), padding=((0, 0), (0, 0))):
    padded = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[:2], (1, 2))
    return np.tensordot(windows[:, :: strides[0], :: strides[1]], kernel, ((4, 5, 3), (0, 1, 2)))


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def apply_dense(weights, x):
    return ops.quaternion_dense(x, weights["kernel"]) + jnp.broadcast_to(weights["bias"], (7, 20))


@pytest.fixture
def dense_weights():
    return {"kernel": draw(4, 3, 5), "bias": draw(20), "unused": draw(2)}


def test_expanded_kernel_is_stored_but_broadcast_bias_is_not(dense_weights):
    x = draw(7, 12)
    y, arguments, _ = compute_staged(apply_dense, dense_weights, x)
    assert [argument.size for argument in arguments] == [12 * 20, 20]
    assert_close(y, np.asarray(apply_dense(dense_weights, x)))


def test_kernel_over_memory_limit_is_expanded_in_each_call(dense_weights, monkeypatch):
    monkeypatch.setattr(compilation, "MAX_PRECOMPUTED_BYTES", 12 * 20 * 4 - 1)
    x = draw(7, 12)
    y, arguments, _ = compute_staged(apply_dense, dense_weights, x)
    assert [argument.shape for argument in arguments] == [(20,), (4, 3, 5)]
    assert_close(y, np.asarray(apply_dense(dense_weights, x)))


def test_replaced_weights_are_used_without_tracing_again():
    traced_shapes = []

    def scale(weights, x):
        traced_shapes.append(x.shape)
        return x * jnp.exp(weights["log_scale"])

    function, weights, x = StagedFunction(scale), {"log_scale": jnp.zeros(3)}, draw(3)
    assert function.bind(weights, x) is function.bind(weights, x)
    weights["log_scale"] = jnp.ones(3)
    assert_close(np.asarray(function.bind(weights, x)(x)), x * np.e)
    assert traced_shapes == [(3,)]


def test_control_flow_keys_constants_and_effects_are_preserved():
    calls, offsets = [], draw(4)

    def function(weights, x):
        jax.debug.callback(calls.append, weights["gain"])
        noise = jax.random.normal(jax.random.key(0), (4,)) * weights["gain"]
        x = jax.checkpoint(lambda x: x * jnp.tanh(weights["gain"]) + offsets)(x)
        x, _ = lax.scan(lambda x, row: (jnp.sin(x + row), None), x, weights["rows"] ** 2)
        return lax.cond(weights["gain"] > 0, jnp.add, jnp.subtract, x, noise)

    weights, x = {"gain": jnp.float32(-2), "rows": jnp.asarray(draw(3, 4))}, draw(4, seed=1)
    expected = np.asarray(jax.jit(function)(weights, x))
    staged = StagedFunction(function)
    for _ in range(2):
        assert_close(np.asarray(staged.bind(weights, x)(x)), expected)
    jax.effects_barrier()
    assert calls == [-2] * 3


def test_result_may_be_independent_of_inputs():
    y, _, _ = compute_staged(lambda weights, _: 2 * weights, draw(3), draw(2))
    np.testing.assert_array_equal(y, 2 * draw(3))


# What follows a convolution y, with a vector v for its channels and a matrix m for its last axes.
EPILOGUES = {
    "affine": lambda y, v, m: ((y + v) * v[..., ::-1] - 0.5) / (1 + v**2),
    "shared output": lambda y, v, m: (y * v).clip(0) + y,
    "shared sum": lambda y, v, m: (z := y + v) * v + z.clip(0),
    "reversed operands": lambda y, v, m: v - y,
    "per position": lambda y, v, m: y * m + v,
    "per column": lambda y, v, m: y * m[..., :1] + m[..., :1],
    "regrouped channels": lambda y, v, m: y.reshape(-1, 4) * v[0, 0, :, :4],
    "input-dependent scale": lambda y, v, m: y * y[:1, :1, :1] + v,
}


@pytest.mark.parametrize("batch_size", [1, 48])
def test_folded_convolutions_match_float64(batch_size):
    x = draw(batch_size, 11, 13, 16)
    kernels = {name: draw(3, 2, 16, 8, seed=seed) for seed, name in enumerate(EPILOGUES)}
    weights = {"kernels": kernels, "v": draw(1, 1, 1, 8), "m": draw(1, 1, 12, 8)}

    def apply_all(convolve, weights, x):
        return [
            epilogue(convolve(x, weights["kernels"][name]), weights["v"], weights["m"]).ravel()
            for name, epilogue in EPILOGUES.items()
        ]

    def function(weights, x):
        return jnp.stack(apply_all(lambda *pair: ops.conv(*pair, padding="VALID"), weights, x))

    y, _, text = compute_staged(function, weights, x)
    assert ("__onednn$convolution" in text) == (batch_size > 1 and cpu_kernels.has_onednn())
    for actual, expected in zip(y, apply_all(convolve_in_float64, weights, x), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_residual_blocks_match_float64(seed):
    rng = np.random.default_rng(seed)
    channel_count, width = rng.integers(1, 24), rng.integers(16, 33)
    strides = tuple(rng.integers(1, 4, 2).tolist())
    padding = tuple(map(tuple, rng.integers(0, 3, (2, 2)).tolist()))
    x = draw(24, 23, 29, channel_count)
    stem = draw(*rng.integers(1, 6, 2), channel_count, width)
    weights = {"stem": stem, "block": draw(3, 3, width, width), "v": draw(1, 1, 1, width)}

    def apply_block(convolve, weights, x):
        x = convolve(x, weights["stem"], strides=strides, padding=padding) + weights["v"]
        y = convolve(x, weights["block"], padding=((1, 1), (1, 1))) * weights["v"] + 1
        return (y + x).clip(0) - 3 * x

    y, _, _ = compute_staged(lambda *pair: apply_block(ops.conv, *pair), weights, x)
    assert_close(y, apply_block(convolve_in_float64, weights, x))


def test_flax_batch_norm_is_folded_into_one_kernel_and_bias():
    if not cpu_kernels.has_onednn():
        pytest.skip("This build of jaxlib has no oneDNN.")
    module = nn.Sequential([nn.Conv(5, (3, 2)), nn.BatchNorm(use_running_average=True), nn.relu])
    x = draw(2, 6, 7, 4)
    rng = np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: rng.uniform(0.1, 1, leaf.shape).astype(np.float32),
        jax.eval_shape(module.init, jax.random.key(0), x),
    )
    y, arguments, _ = compute_staged(module.apply, variables, x)
    assert sorted(argument.shape for argument in arguments) == [(3, 2, 4, 5), (5,)]
    assert_close(y, np.asarray(jax.jit(module.apply)(variables, x)))


def test_unknown_compiler_option_disables_onednn(monkeypatch):
    monkeypatch.setitem(cpu_kernels._ONEDNN_OPTIONS, "xla_cpu_removed_option", True)
    assert not cpu_kernels.has_onednn.__wrapped__()


def test_winograd_kernel_is_stored_without_onednn(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "has_onednn", lambda: False)
    x, kernel = draw(16, 12, 10, 24), draw(3, 3, 24, 32)
    y, (stored,), text = compute_staged(lambda k, x: ops.conv(x, k, padding="VALID"), kernel, x)
    assert stored.size > kernel.size
    assert "__onednn" not in text
    assert_close(y, convolve_in_float64(x, kernel))
