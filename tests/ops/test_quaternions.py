import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import ops
from tests import references
from tests.references import normal, relative_error

Q = normal(0, 3, 5, 4)
ONE = np.float32([1, 0, 0, 0])
FINITE_AT_ZERO = {
    "norm": ops.norm,
    "normalize": ops.normalize,
    "exp": lambda q: ops.exp(q * jnp.array([0, 1, 1, 1], q.dtype)),
    "rotate": lambda q: ops.rotate(q, jnp.ones(3, q.dtype)),
    "magnitude": ops.magnitude,
    "mod_relu": lambda q: ops.mod_relu(q, jnp.array(-0.5, q.dtype)),
}


def compute_exp_series(q):
    total = term = np.broadcast_to(ONE.astype(float), q.shape)
    for n in range(1, 60):
        term = references.multiply_quaternions(term, q) / n
        total = total + term
    return total


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_norm_and_inverse_match_reference_at_any_scale(size):
    q = Q * np.float32(size)
    length = np.linalg.norm(q.astype(float), axis=-1)
    assert relative_error(ops.norm(q), length) < 1e-6
    assert relative_error(ops.normalize(q), q / length[..., None]) < 1e-6
    assert abs(references.multiply_quaternions(q, ops.inverse(q)) - ONE).max() < 1e-6
    np.testing.assert_array_equal(ops.conjugate(q), references.conjugate(q))


@pytest.mark.parametrize("vector", [0, 1e-20, 1e-3, 0.04, 0.7])
def test_exp_matches_its_series_and_log_inverts_it(vector):
    q = Q * np.float32([1, vector, vector, vector]).reshape(1, 1, 4)
    assert relative_error(ops.exp(q), compute_exp_series(q)) < 1e-6
    assert relative_error(ops.log(np.float32(compute_exp_series(q))), q) < 1e-6


def test_exp_and_log_have_the_right_derivatives_on_the_real_axis():
    np.testing.assert_allclose(jax.jacobian(ops.exp)(0 * ONE), np.eye(4), atol=1e-7)
    np.testing.assert_allclose(jax.jacobian(ops.log)(2 * ONE), np.eye(4) / 2, atol=1e-7)
    curvature = jax.hessian(lambda q: ops.exp(q)[0])(0 * ONE)
    np.testing.assert_allclose(curvature, np.diag([1, -1, -1, -1]), atol=1e-7)


def test_log_on_its_branch_cut_and_at_its_pole():
    np.testing.assert_allclose(ops.log(-ONE), [0, np.pi, 0, 0], atol=1e-6)
    np.testing.assert_allclose(ops.log(np.float32([-1, 0, 1e-9, 0])), [0, 0, np.pi, 0], atol=1e-6)
    chex.assert_tree_all_finite(jax.jacobian(ops.log)(-ONE))
    np.testing.assert_array_equal(ops.log(0 * ONE), [-np.inf, 0, 0, 0])


def test_rotate_is_the_sandwich_product():
    vectors = normal(1, 5, 3)
    expected = references.rotate(Q, np.insert(vectors, 0, 0, axis=-1))[..., 1:]
    assert relative_error(ops.rotate(Q, vectors), expected) < 1e-6
    quarter_turn_about_z = np.float32([1, 0, 0, 1])
    np.testing.assert_allclose(ops.rotate(quarter_turn_about_z, ONE[:3]), [0, 1, 0], atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", FINITE_AT_ZERO)
def test_values_and_derivatives_are_finite_at_zero_tiny_and_huge(name, dtype):
    function, limits = FINITE_AT_ZERO[name], jnp.finfo(dtype)
    sizes = [0, float(limits.tiny) ** 0.75, float(limits.max) ** 0.75]
    results = jax.jit(jax.vmap(jax.value_and_grad(lambda q: function(q).sum())))
    values, gradients = results(jnp.array(np.outer(sizes, Q[0, 0]), dtype))
    chex.assert_tree_all_finite((values, gradients))
    chex.assert_type(values, dtype)
    if dtype == jnp.float32:
        chex.assert_tree_all_finite(jax.jit(jax.hessian(function))(jnp.zeros(4)))


def test_block_layout():
    adjacent = np.arange(24).reshape(2, 12)
    blocks = ops.to_blocks(adjacent)
    assert blocks[0].tolist() == [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
    np.testing.assert_array_equal(ops.from_blocks(blocks.T, axis=0), adjacent.T)


class ProductTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_matches_the_vector_form_and_broadcasts(self):
        p, q = normal(0, 3, 1, 4), normal(1, 5, 4)
        actual = self.variant(ops.hamilton_product)(p, q)
        assert relative_error(actual, references.multiply_quaternions(p, q)) < 1e-6


def test_hamiltons_rules():
    one, i, j, k = np.eye(4, dtype=np.float32)
    for p, q, expected in [(i, j, k), (j, k, i), (k, i, j), (j, i, -k), (i, i, -one), (k, k, -one)]:
        np.testing.assert_array_equal(ops.hamilton_product(p, q), expected)


def test_product_is_associative_and_multiplies_norms():
    p, q, r = normal(0, 3, 50, 4)
    multiply = ops.hamilton_product
    norm = functools.partial(np.linalg.norm, axis=-1)
    chex.assert_trees_all_close(multiply(multiply(p, q), r), multiply(p, multiply(q, r)), atol=1e-5)
    chex.assert_trees_all_close(norm(multiply(p, q)), norm(p) * norm(q), rtol=1e-5)
