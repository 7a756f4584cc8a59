"""Values against float64 references. tests/nn/test_equivariant.py tests the equivariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax.ops import equivariant as ops
from tests import references
from tests.references import normal, relative_error

X = normal(0, 2, 7, 20)


def split_parts(x):
    quaternions = np.float64(x).reshape(*x.shape[:-1], -1, 4)
    return quaternions[..., 0], quaternions[..., 1:]


def merge_parts(scalars, vectors):
    return np.concatenate([scalars[..., None], vectors], -1).reshape(*scalars.shape[:-1], -1)


SCALARS, VECTORS = split_parts(X)
NORMS = np.linalg.norm(VECTORS, axis=-1)


def test_encode_vectors_matches_reference():
    actual = ops.encode_vectors(np.float32(VECTORS).reshape(2, 7, 15))
    assert relative_error(actual, merge_parts(NORMS, VECTORS)) < 1e-6


def test_dense_matches_reference_and_its_real_kernel():
    kernel, bias = normal(1, 2, 5, 6), normal(2, 6)
    scalars, vectors = SCALARS @ kernel[0], np.einsum("btic,io->btoc", VECTORS, kernel[1])
    actual = ops.equivariant_dense(X, kernel, bias)
    assert relative_error(actual, merge_parts(scalars + bias, vectors)) < 1e-6
    assert relative_error(X @ ops.EQUIVARIANT.matrix(kernel), merge_parts(scalars, vectors)) < 1e-6


@pytest.mark.parametrize(
    ("space", "kernel_size", "options"),
    [
        ((11,), (5,), {"strides": 2, "groups": 2}),
        ((7, 9), (2, 3), {"dilation": (1, 2), "padding": "VALID"}),
        ((3, 5, 7), (2, 1, 3), {"input_dilation": 2, "padding": 1}),
    ],
)
def test_conv_matches_reference(space, kernel_size, options):
    x, bias = normal(0, 2, *space, 16), normal(1, 6)
    kernel = normal(2, 2, *kernel_size, 4 // options.get("groups", 1), 6)
    scalars, vectors = split_parts(x)
    expected = merge_parts(
        references.conv(scalars, kernel[0], **options) + bias,
        np.stack([references.conv(vectors[..., c], kernel[1], **options) for c in range(3)], -1),
    )
    assert relative_error(ops.equivariant_conv(x, kernel, bias, **options), expected) < 1e-5


def test_multiply_features_matches_reference():
    y = normal(1, *X.shape)
    expected = references.multiply_quaternions(X.reshape(-1, 4), y.reshape(-1, 4))
    assert relative_error(ops.multiply_features(X, y), expected.reshape(X.shape)) < 1e-6


def test_gate_matches_reference():
    kernel, bias = normal(1, 10, 5), normal(2, 5)
    logits = np.concatenate([SCALARS, NORMS], -1) @ kernel + bias
    factors = 1 / (1 + np.exp(-logits)) / np.sqrt(1 + NORMS**2)
    expected = merge_parts(np.maximum(logits, 0), factors[..., None] * VECTORS)
    assert relative_error(ops.equivariant_gate(X, kernel, bias), expected) < 1e-6


def test_moments_and_standardize_match_reference():
    mean, variance = jax.jit(ops.equivariant_moments)(X)
    expected_variance = np.stack([SCALARS.var((0, 1)), np.square(VECTORS).mean((0, 1, 3))])
    assert relative_error(mean, SCALARS.mean((0, 1))) < 1e-6
    assert relative_error(variance, expected_variance) < 1e-6
    scale, bias = normal(1, 2, 5), normal(2, 5)
    factors = scale / np.sqrt(expected_variance + 0.1)
    expected = merge_parts(
        (SCALARS - SCALARS.mean((0, 1))) * factors[0] + bias, VECTORS * factors[1, :, None]
    )
    actual = ops.equivariant_standardize(X, mean, variance, scale, bias, epsilon=0.1)
    assert relative_error(actual, expected) < 1e-6


def test_readouts_match_reference():
    assert relative_error(ops.invariant_readout(X), np.concatenate([SCALARS, NORMS], -1)) < 1e-6
    kernel = normal(1, 5, 2)
    pairs = np.einsum("btic,io->btoc", VECTORS, kernel)
    assert relative_error(ops.vector_readout(X, kernel), pairs.reshape(2, 7, 6)) < 1e-6
    # The rotation takes the first vector to the x axis, and the second to the half plane y > 0.
    rotations = ops.rotation_readout(X, kernel)[:, :, None]
    aligned = references.rotate(rotations, np.pad(pairs, [(0, 0)] * 3 + [(1, 0)]))[..., 1:]
    assert abs(aligned[..., 0, 1]).max() < 1e-5
    assert abs(aligned[..., 2]).max() < 1e-5
    assert (aligned[..., [0, 1], [0, 1]] > 0).all()


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (ops.encode_vectors, [(2, 8)], "multiple of 3"),
        (ops.invariant_readout, [(2, 6)], "multiple of 4"),
        (ops.equivariant_dense, [(2, 8), (4, 2, 3)], r"kernel must have shape \(2, 2, out\)"),
        (ops.equivariant_conv, [(1, 5, 8), (4, 3, 2, 3)], r"kernel has shape \(2, \.\.\."),
        (ops.multiply_features, [(2, 8), (2, 4)], "same shape"),
        (ops.equivariant_gate, [(2, 8), (2, 2)], r"kernel must have shape \(4, 2\)"),
        (ops.vector_readout, [(2, 8), (3, 2)], r"kernel must have shape \(2, out\)"),
        (ops.rotation_readout, [(2, 8), (2, 3)], r"kernel must have shape \(in, 2\)"),
    ],
)
def test_wrong_shapes_are_rejected(function, shapes, message):
    with pytest.raises(ValueError, match=message):
        function(*map(jnp.ones, shapes))
