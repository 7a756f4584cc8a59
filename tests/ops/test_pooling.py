import functools

import jax
import numpy as np
import pytest

from qcnn_jax import ops
from tests.references import normal


def test_max_pool_rounds_down_and_routes_the_gradient():
    x = normal(0, 2, 7, 9, 3)
    expected, is_maximum = np.zeros((2, 3, 4, 3), np.float32), np.zeros_like(x)
    for n, i, j, c in np.ndindex(expected.shape):
        window = np.s_[n, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, c]
        expected[n, i, j, c] = x[window].max()
        is_maximum[window] = x[window] == x[window].max()
    np.testing.assert_array_equal(ops.max_pool(x), expected)
    np.testing.assert_array_equal(jax.grad(lambda x: ops.max_pool(x).sum())(x), is_maximum)


@pytest.mark.parametrize(
    ("space", "size", "strides", "padding"),
    [
        ((7, 10), 3, 2, 1),
        ((4, 5), 3, 1, 1),
        ((11,), 2, 3, 0),
        ((4, 5, 6), 2, 1, 0),
        ((3, 8), 3, 2, 0),
        ((7, 10), 2, None, 0),
        ((11,), 3, None, 0),
        ((4, 5, 7), 2, None, 0),
        ((13, 20), 6, None, 0),
    ],
)
def test_max_pool_selects_first_maximum(space, size, strides, padding):
    # Integer values tie often, and the first maximum is selected.
    x, tangent = normal(0, 2, *space, 3).round() - 5, normal(1, 2, *space, 3)
    pool = functools.partial(ops.max_pool, size=size, strides=strides, padding=padding or "VALID")
    widths = [(0, 0), *[(padding, padding)] * len(space), (0, 0)]

    def extract_windows(a, fill):
        padded, axes = np.pad(a, widths, constant_values=fill), range(1, a.ndim - 1)
        view = np.lib.stride_tricks.sliding_window_view(padded, [size] * len(space), axes)
        view = view[:, *[slice(None, None, strides or size)] * len(space)]
        return view.reshape(*view.shape[: a.ndim], -1)

    argmax = extract_windows(x, -np.inf).argmax(-1)[..., None]
    indices = np.take_along_axis(
        extract_windows(np.arange(x.size).reshape(x.shape), -1), argmax, -1
    )[..., 0]
    y, output_tangent = jax.jit(lambda x, t: jax.jvp(pool, (x,), (t,)))(x, tangent)
    np.testing.assert_array_equal(y, x.ravel()[indices])
    np.testing.assert_allclose(output_tangent, tangent.ravel()[indices], atol=1e-6)
    cotangent = normal(2, *y.shape)
    gradient = jax.jit(jax.grad(lambda x: (pool(x) * cotangent).sum()))(x)
    expected = np.bincount(indices.ravel(), cotangent.ravel(), x.size)
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"size": 6}, {"size": 3, "strides": 2}])
def test_max_pool_gradient_with_recomputed_input(options):
    # Without its optimizer, XLA rounds the two copies of this expression differently.
    def loss(x, weights):
        y = ops.quadratic(
            (x - x.mean((0, 1, 2), keepdims=True)) * 1.3, weights, axis=2, adjacent=True
        )
        return (ops.max_pool(y, **options) ** 2).sum()

    x, weights = normal(0, 2, 12, 28, 5), normal(1, 6)
    unoptimized = jax.jit(jax.grad(loss), compiler_options={"xla_backend_optimization_level": 0})
    np.testing.assert_allclose(
        unoptimized(x, weights), jax.grad(loss)(x, weights), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("space", "size", "options"),
    [((7, 9), (2, 2), {}), ((9,), (3,), {"strides": 2, "padding": 1}), ((4, 7, 5), (2, 3, 1), {})],
)
def test_magnitude_pooling_selects_the_first_largest_whole_quaternion(space, size, options):
    # Small integers make many ties.
    x = np.random.default_rng(0).integers(-1, 2, (3, *space, 20)).astype(np.float32)
    actual = np.asarray(jax.jit(lambda x: ops.magnitude_max_pool(x, size, **options))(x))
    padded = np.pad(x, [(0, 0), *[(options.get("padding", 0),) * 2] * len(space), (0, 0)])
    for example, *position, n in np.ndindex(*actual.shape[:-1], 5):
        starts = np.multiply(position, options.get("strides", size))
        channels = slice(4 * n, 4 * n + 4)
        window = [slice(*ends) for ends in zip(starts, starts + size, strict=True)]
        taps = padded[example, *window, channels].reshape(-1, 4)
        assert (actual[example, *position, channels] == taps[(taps**2).sum(1).argmax()]).all()


@pytest.mark.parametrize("size", [(2, 3), [7, 5]], ids=str)
def test_pooling_takes_one_size_per_axis(size):
    x = normal(0, 2, 15, 11, 3)
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x), size, (1, 2))
    windows = windows[:, :: size[0], :: size[1]]
    np.testing.assert_allclose(ops.avg_pool(x, size), windows.mean((-2, -1)), atol=1e-6)
    y, backward = jax.vjp(lambda x: ops.max_pool(x, size), x)
    np.testing.assert_array_equal(y, windows.max((-2, -1)))
    np.testing.assert_array_equal(backward(np.ones_like(y))[0], np.isin(x, y))
