import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import ops
from tests import references
from tests.ops.cases import CASES
from tests.references import FakeTensor, relative_error, sample_integers


def test_cases_cover_every_exported_function():
    products = {name for name in ops.__all__ if isinstance(getattr(ops, name), ops.Product)}
    samplers = {"example_keys", "random_rotations"}
    assert set(ops.__all__) - set(CASES) == {"Product", *samplers, *products}


@pytest.mark.parametrize("name", CASES)
def test_integer_and_bool_inputs_match_floats(name):
    function, shapes = CASES[name]
    function = jax.jit(function)
    for dtype in (np.uint8, np.int8, bool):
        arrays = [sample_integers(seed, shape, dtype) for seed, shape in enumerate(shapes)]
        actual = jax.tree.map(np.float32, function(*arrays))
        expected = function(*map(np.float32, arrays))
        chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_dense_on_uint8_pixels_matches_float64():
    x = ops.encode_pixels(sample_integers(0, (2, 3), np.uint8))
    kernel = references.normal(1, 4, 1, 5)
    expected = references.dense(np.asarray(x), kernel)
    assert relative_error(ops.quaternion_dense(x, kernel), expected) < 1e-6


def test_integer_input_is_not_rounded_to_a_bfloat16_kernel():
    x, kernel = np.full((1, 1, 1), 1001, np.int32), jnp.ones((1, 1, 1), jnp.bfloat16)
    assert ops.conv(x, kernel).item() == 1001


def test_uint8_labels_with_more_than_256_classes():
    loss = ops.margin_loss(jnp.zeros((1, 300)), np.uint8([3]))
    np.testing.assert_allclose(loss, [0.81], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_layouts_accept_pytorch_tensors(dtype):
    tensor = FakeTensor(np.arange(8), dtype)
    assert ops.to_blocks(tensor).tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert ops.from_blocks(tensor).tolist() == [0, 2, 4, 6, 1, 3, 5, 7]
    assert ops.from_blocks(tensor).dtype == dtype
