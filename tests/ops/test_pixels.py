import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import ops


@pytest.mark.parametrize(
    ("pixel", "parts", "expected"),
    [
        ([1, 2, 3], "ijk", [0, 1, 2, 3]),
        ([1, 2, 3], "rij", [1, 2, 3, 0]),
        ([5], "ijk", [0, 5, 5, 5]),
        ([1, 2, 3, 9], "ijk", [9, 1, 2, 3]),
    ],
)
def test_encode_pixels(pixel, parts, expected):
    assert ops.encode_pixels(jnp.array([pixel]), parts).tolist() == [expected]


def test_group_pixels():
    assert ops.group_pixels(np.ones((2, 1)), 3).tolist() == [[1, 1, 1]] * 2
    assert ops.group_pixels(np.arange(1, 5), 3).tolist() == [1, 2, 3, 4, 0, 0]
    assert ops.group_pixels(np.arange(1, 4), 3).tolist() == [1, 2, 3]
