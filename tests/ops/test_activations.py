import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from qcnn_jax import ops
from tests.references import normal


def test_magnitude_and_mod_relu():
    x = np.float32([[3, 0, 4, 0, 0, -1, 0, 0]])
    np.testing.assert_allclose(ops.magnitude(x), [[5, 1]])
    actual = ops.mod_relu(x, np.float32([-2.5, -2]))
    np.testing.assert_allclose(actual, [[1.5, 0, 2, 0, 0, 0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("adjacent", [False, True])
def test_quadratic_derivatives(adjacent):
    def quadratic(x, coefficients):
        return ops.quadratic(x, coefficients, axis=1, adjacent=adjacent)

    with jax.enable_x64():
        arrays = (jnp.asarray(normal(0, *shape), float) for shape in ((2, 8, 3), (4, 1, 6)))
        check_grads(jax.jit(quadratic), tuple(arrays), order=2)
