import jax
import numpy as np
import pytest

from qcnn_jax.ops.matmul import count_gradient_chunks, multiply_rows
from tests.references import normal, relative_error


@pytest.mark.parametrize(
    ("row_count", "channels", "expected"),
    [(28800, 64, 90), (1568, 64, 4), (1000, 64, 1), (1031, 64, 1), (4096, 2048, 4), (4096, 0, 1)],
)
def test_chunks_divide_the_rows(row_count, channels, expected):
    assert count_gradient_chunks(row_count, channels, channels) == expected


@pytest.mark.parametrize("argnums", [(0,), (1,), (0, 1)], ids=str)
def test_chunked_gradient_matches_float64(argnums):
    rows, weights, cotangent = normal(0, 2, 1568, 3), normal(1, 2, 3, 5), normal(2, 2, 1568, 5)
    gradient = jax.grad(lambda *operands: (multiply_rows(*operands) * cotangent).sum(), argnums)
    expected = np.float64(cotangent) @ weights.mT, np.float64(rows).mT @ cotangent
    for index, actual in zip(argnums, jax.jit(gradient)(rows, weights), strict=True):
        assert relative_error(actual, expected[index]) < 1e-6
