"""Compares converted layers with NumPy models of the PyTorch libraries' layouts."""

import flax.linen
import numpy as np
import pytest

from qcnn_jax import nn, ops, porting
from tests import references
from tests.references import FakeTensor, normal, relative_error


def expand_blocks(parts):
    """Four (out, in, ...) -> (4 out, 4 in, ...)."""
    r, i, j, k = np.asarray(parts, float)
    rows = [[r, -i, -j, -k], [i, r, -k, j], [j, k, r, -i], [k, -j, i, r]]
    return np.concatenate([np.concatenate(row, 1) for row in rows])


@pytest.mark.parametrize("head_only", [False, True])
def test_network_with_flatten_matches_reference(head_only):
    x, conv, conv_bias = normal(0, 2, 8, 7, 9), normal(1, 4, 3, 2, 3, 2), normal(2, 12)
    dense, dense_bias = normal(3, 4, 3 * 5 * 8, 6), normal(4, 24)
    head, head_bias = normal(5, 7, 480 if head_only else 24), normal(6, 7)

    y = references.conv(
        x.transpose(0, 2, 3, 1), expand_blocks(conv).transpose(2, 3, 1, 0), padding=0
    )
    y = np.maximum(y + conv_bias, 0).transpose(0, 3, 1, 2).reshape(2, -1)
    layers = [(nn.QuaternionConv(12, (3, 2), padding=0), porting.conv(conv, conv_bias))]
    layers.append((lambda x: flax.linen.relu(x).reshape(2, -1), None))
    if not head_only:
        y = y @ expand_blocks(dense.swapaxes(1, 2)).T + dense_bias
        layers.append((nn.QuaternionDense(24), porting.dense(dense, dense_bias, flattened=(5, 8))))
    flattened = (5, 8) if head_only else ()
    layers.append((nn.Dense(7), porting.real_dense(head, head_bias, flattened=flattened)))

    actual = porting.from_channels_first(x)
    for layer, params in layers:
        actual = layer.apply({"params": params}, actual) if params else layer(actual)
    assert relative_error(actual, y @ head.T + head_bias) < 1e-5


@pytest.mark.parametrize("source", ["orkis", "htorch"])
def test_conv_transpose_matches_reference(source):
    x, parts = normal(0, 2, 8, 4, 5), normal(1, 4, 2, 3, 3, 2)
    expected = np.zeros((2, 12, 9, 10))
    for row, column in np.ndindex(4, 5):
        patch = np.einsum("bi,iohw->bohw", x[..., row, column], expand_blocks(parts))
        expected[..., 2 * row : 2 * row + 3, 2 * column : 2 * column + 2] += patch
    layer = nn.QuaternionConvTranspose(12, (3, 2), 2, "VALID", use_bias=False)
    params = porting.conv_transpose(
        parts if source == "orkis" else parts.swapaxes(1, 2), source=source
    )
    actual = layer.apply({"params": params}, porting.from_channels_first(x))
    assert relative_error(actual, np.asarray(porting.from_channels_first(expected))) < 1e-5


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="4 arrays of one shape"):
        porting.conv(normal(0, 4, 3, 5))
    with pytest.raises(ValueError, match=r"flattened=\(2, 2\)"):
        porting.dense(normal(0, 4, 6, 5), flattened=(2, 2))
    with pytest.raises(ValueError, match=r"bias must have the shape \(20,\)"):
        porting.dense(normal(0, 4, 6, 5), normal(1, 5))
    with pytest.raises(ValueError, match=r"source must be one of .*, got 'keras'"):
        porting.dense(normal(0, 4, 6, 5), source="keras")
    with pytest.raises(ValueError, match="requires rule"):
        porting.dense(normal(0, 4, 6, 5), source="hypernets")
    with pytest.raises(ValueError, match="scale requires"):
        porting.dense(normal(0, 4, 6, 5), scale=normal(1, 6, 5))
    with pytest.raises(ValueError, match="not supported with source='speechbrain'"):
        porting.dense(normal(0, 4, 6, 5), flattened=(2, 3), source="speechbrain")


def convolve_channels_first(x, weight):
    """Computes an unpadded 2-D convolution with a real (out, in, height, width) weight."""
    y = references.conv(x.transpose(0, 2, 3, 1), weight.transpose(2, 3, 1, 0), padding=0)
    return y.transpose(0, 3, 1, 2)


def assert_port_matches(layer, params, x, expected, size=4):
    actual = layer.apply({"params": params}, porting.from_channels_first(x, size=size))
    expected = np.asarray(porting.from_channels_first(expected, size=size))
    assert relative_error(actual, expected) < 1e-5


def test_htorch_stores_inputs_first():
    x, parts = normal(0, 2, 8, 5, 6), normal(1, 4, 2, 2, 3, 2)
    expected = convolve_channels_first(x, expand_blocks(parts.swapaxes(1, 2)))
    layer = nn.QuaternionConv(8, (3, 2), padding=0, use_bias=False)
    assert_port_matches(layer, porting.conv(parts, source="htorch"), x, expected)


def test_speechbrain_swaps_the_spatial_axes_and_reflects():
    x, parts, head = normal(0, 2, 6, 7, 8), normal(1, 4, 3, 2, 3, 5), normal(2, 5, 6 * 7 * 12)
    padded = np.pad(x.swapaxes(1, 3), [(0, 0), (0, 0), (1, 1), (2, 2)], mode="reflect")
    expected = convolve_channels_first(padded, expand_blocks(parts)).swapaxes(1, 3)
    layer = nn.QuaternionConv(12, (5, 3), padding="REFLECT", use_bias=False)
    y = layer.apply({"params": porting.conv(parts, source="speechbrain")}, ops.from_blocks(x))
    assert relative_error(ops.to_blocks(y), expected) < 1e-5
    kernel = porting.real_dense(head, flattened=(6, 7), source="speechbrain")["kernel"]
    assert relative_error(y.reshape(2, -1) @ kernel, expected.reshape(2, -1) @ head.T) < 1e-5


def test_orkis_rotation_keeps_its_epsilon_and_drops_the_real_part():
    x, parts = normal(0, 2, 8, 5, 6), normal(1, 4, 3, 2, 3, 2) / 100
    scale, bias = normal(2, 3, 2, 3, 2), normal(3, 12)
    r, *vector = parts / np.sqrt(np.square(parts, dtype=float).sum(0) + 1e-4)
    # Rodrigues' formula, I + 2 r K + 2 K K, where K is the cross product with the vector part.
    cross = np.cross(np.eye(3), np.stack(vector, -1)[..., None, :])
    matrices = np.zeros((*r.shape, 4, 4))
    matrices[..., 1:, 1:] = np.eye(3) + 2 * r[..., None, None] * cross + 2 * cross @ cross
    weight = np.einsum("oihw,oihwab->aobihw", scale, matrices).reshape(12, 8, 3, 2)

    params = porting.conv(parts, bias, source="orkis_rotation", scale=scale)
    expected = convolve_channels_first(x, weight) + bias[:, None, None]
    assert_port_matches(nn.Conv(12, (3, 2), padding=0), params, x, expected)
    dense_parts, dense_scale = parts[..., 0, 0].swapaxes(1, 2), scale[..., 0, 0].T
    params = porting.dense(dense_parts, bias, source="orkis_rotation", scale=dense_scale)
    rows = x[..., 0, 0]
    assert_port_matches(nn.Dense(12), params, rows, rows @ weight[..., 0, 0].T + bias)


def test_hypernets_weight_is_a_sum_of_kronecker_products():
    x, rule, bias = normal(0, 2, 6, 4, 5), np.float64(normal(1, 3, 3, 3)), normal(2, 9)
    filters = normal(3, 3, 3, 2, 3, 3)
    weight = sum(np.kron(a[..., None, None], f) for a, f in zip(rule, filters, strict=True))
    params = porting.conv(filters, bias, source="hypernets", rule=rule)
    layer = nn.PHMConv(9, (3, 3), padding=0, n=3)
    assert_port_matches(layer, params, x, convolve_channels_first(x, weight), size=3)

    factors = normal(4, 3, 3, 40)
    weight = sum(np.kron(a, s) for a, s in zip(rule, factors, strict=True))
    params = porting.dense(factors, bias, flattened=(4, 5), source="hypernets", rule=rule)
    rows = porting.from_channels_first(x, size=3).reshape(2, -1)
    actual = ops.to_blocks(nn.PHMDense(9, n=3).apply({"params": params}, rows), size=3)
    assert relative_error(actual, x.reshape(2, -1) @ weight.T + bias) < 1e-5


def test_bfloat16_tensors_keep_their_values_and_dtype():
    parts, bias = np.arange(24).reshape(4, 3, 2), np.arange(8)
    tensors = [FakeTensor(part, "bfloat16") for part in parts]
    params = porting.dense(tensors, FakeTensor(bias, "bfloat16"))
    for name, expected in porting.dense(parts, bias).items():
        assert params[name].dtype == "bfloat16"
        np.testing.assert_array_equal(np.float32(params[name]), expected)
