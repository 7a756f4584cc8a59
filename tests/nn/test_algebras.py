"""Each algebra satisfies its defining identities, as computed by its dense map."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn
from qcnn_jax.nn import algebras
from qcnn_jax.ops.multiplication_tables import create_cayley_dickson_table, create_clifford_table
from qcnn_jax.ops.quaternions import MULTIPLICATION_TABLE
from tests.references import multiply_quaternions, normal, phm_dense, relative_error


def multiply(algebra, *factors):
    """Multiplies from the right, with each left factor as the weight of a dense map."""
    *weights, x = (np.float32(factor) for factor in factors)
    for weight in reversed(weights):
        x = algebra.product.dense(x, weight.reshape(-1, 1, 1))
    return np.asarray(x, float)


def test_complex_numbers_match_numpy():
    w, x = normal(0, 2, 2)
    expected = complex(*w) * complex(*x)
    assert multiply(algebras.COMPLEX, w, x) == pytest.approx([expected.real, expected.imag])


def test_both_constructions_give_the_quaternions():
    np.testing.assert_array_equal(create_cayley_dickson_table(-1, -1), MULTIPLICATION_TABLE)
    np.testing.assert_array_equal(create_clifford_table(0, 2), MULTIPLICATION_TABLE)


@pytest.mark.parametrize(
    ("algebra", "squares", "commutation_sign"),
    [(algebras.TESSARINE, (-1, 1, -1), 1), (algebras.COQUATERNION, (-1, 1, 1), -1)],
    ids=["tessarine", "coquaternion"],
)
def test_units_of_four_dimensional_algebras(algebra, squares, commutation_sign):
    one, i, j, k = np.eye(4)
    for unit, square in zip((i, j, k), squares, strict=True):
        np.testing.assert_array_equal(multiply(algebra, unit, unit), square * one)
    np.testing.assert_array_equal(multiply(algebra, i, j), k)
    for a, b in itertools.combinations((i, j, k), 2):
        expected = commutation_sign * multiply(algebra, a, b)
        np.testing.assert_array_equal(multiply(algebra, b, a), expected)


@pytest.mark.parametrize(
    "algebra",
    [algebras.TESSARINE, algebras.COQUATERNION, algebras.DUAL_QUATERNION]
    + [nn.Algebra.clifford(*signature) for signature in ((2, 1), (1, 3))],
    ids=["tessarine", "coquaternion", "dual_quaternion", "clifford_2_1", "clifford_1_3"],
)
def test_algebra_is_associative_and_unital(algebra):
    a, b, c = normal(1, 3, algebra.size)
    expected = multiply(algebra, multiply(algebra, a, b), c)
    assert relative_error(multiply(algebra, a, b, c), expected) < 1e-5
    one = np.eye(algebra.size)[0]
    np.testing.assert_array_equal(multiply(algebra, one, a, one), a)


def test_dual_quaternions_have_a_nilpotent_dual_part():
    w, x = normal(2, 2, 2, 4)
    primal = multiply_quaternions(w[0], x[0])
    dual = multiply_quaternions(w[0], x[1]) + multiply_quaternions(w[1], x[0])
    actual = multiply(algebras.DUAL_QUATERNION, w.ravel(), x.ravel())
    assert relative_error(actual, np.r_[primal, dual]) < 1e-6


def test_octonions_are_a_normed_alternative_algebra_that_is_not_associative():
    def times(*factors):
        return multiply(algebras.OCTONION, *factors)

    a, b, c = normal(3, 3, 8)
    assert np.linalg.norm(times(a, b)) == pytest.approx(np.linalg.norm(a) * np.linalg.norm(b))
    assert relative_error(times(a, a, b), times(times(a, a), b)) < 1e-5
    assert relative_error(times(a, b, b), times(times(a, b), b)) < 1e-5
    # Moufang's identity.
    assert relative_error(times(c, a, c, b), times(times(c, a, c), b)) < 1e-5
    assert relative_error(times(a, b, c), times(times(a, b), c)) > 0.1
    i, j, k = np.eye(8)[1:4]
    np.testing.assert_array_equal(times(i, j), k)


@pytest.mark.parametrize(("p", "q"), [(0, 0), (1, 0), (2, 1), (1, 3), (4, 2)])
def test_clifford_vectors_square_to_their_quadratic_form_and_generate_the_basis(p, q):
    algebra = nn.Algebra.clifford(p, q)
    assert algebra.size == 2 ** (p + q)
    assert algebra is nn.Algebra.clifford(p, q)
    basis = np.eye(algebra.size)
    generators, coefficients = basis[1 : 1 + p + q], normal(4, p + q)
    vector = coefficients @ generators
    expected = (np.square(coefficients[:p]).sum() - np.square(coefficients[p:]).sum()) * basis[0]
    np.testing.assert_allclose(multiply(algebra, vector, vector), expected, atol=1e-5)
    blades = [
        multiply(algebra, *factors, basis[0])
        for grade in range(p + q + 1)
        for factors in itertools.combinations(generators, grade)
    ]
    np.testing.assert_array_equal(blades, basis)


@pytest.mark.parametrize("row_count", [2, 7])
def test_large_algebra_matches_its_table_and_keeps_the_dtype(row_count):
    product = nn.Algebra.clifford(3, 1).product
    x, kernel = normal(0, row_count, 48), normal(1, 16, 3, 5)
    expected = phm_dense(x, kernel, create_clifford_table(3, 1))
    assert relative_error(product.dense(x, kernel), expected) < 1e-6
    assert jax.eval_shape(product.dense, jnp.bfloat16(x), jnp.bfloat16(kernel)).dtype == "bfloat16"


@pytest.mark.parametrize(("p", "q"), [(-1, 2), (1.0, 0), (4, 3)])
def test_invalid_clifford_signature(p, q):
    with pytest.raises(ValueError, match=f"at most 6, got p={p} and q={q}"):
        nn.Algebra.clifford(p, q)


def test_table_must_be_finite():
    with pytest.raises(ValueError, match="only finite entries"):
        nn.Algebra.from_table([[[np.nan]]])
