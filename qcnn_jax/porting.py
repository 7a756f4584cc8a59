"""Conversion of weights from PyTorch libraries of quaternion and PHM layers.

Those libraries store a quaternion weight as four arrays (r, i, j, k), and order channels in blocks:
all r, all i, all j, all k. Each function takes arrays or PyTorch CPU tensors, and returns the
`"params"` of a layer of `qcnn_jax.nn`. `source` names the library and so the layer:

- `"orkis"`, `"htorch"`, `"speechbrain"`: Hamilton products, for the `Quaternion` layers.
- `"orkis_rotation"`: Orkis-Research's `rotation=True`, for the real `Conv` and `Dense`.
- `"hypernets"`: HyperNets' `PHConv` and `PHMLinear` layers, for `PHMConv` and `PHMDense`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from qcnn_jax import ops
from qcnn_jax.ops.arrays import convert_to_array, promote_to_float, promote_to_float32

__all__ = ["conv", "conv_transpose", "dense", "from_channels_first", "real_dense"]

type Params = dict[str, Array]

_SOURCES = ("orkis", "orkis_rotation", "htorch", "speechbrain", "hypernets")
# Orkis-Research's rotation layers add this to the squared norm of a weight before dividing by it.
_ORKIS_EPSILON = 1e-4


def from_channels_first(x: Any, *, size: int = 4) -> Array:
    """Converts activations from channels-first blocks to channels-last adjacent features.

    Args:
        x: Activations of shape `(batch, channels, *spatial)`.
        size: Number of blocks: 4 for quaternions, and n for a PHM layer.

    Returns:
        An array of shape `(batch, *spatial, channels)`.
    """
    return ops.from_blocks(jnp.moveaxis(convert_to_array(x), 1, -1), size=size)


def conv(
    parts: Sequence[Any],
    bias: Any = None,
    *,
    source: str = "orkis",
    scale: Any = None,
    rule: Any = None,
) -> Params:
    """Converts the weights of an ungrouped convolution.

    Args:
        parts: The r, i, j and k weights, each of shape `(out, in, *kernel_size)`, or
            `(in, out, *kernel_size)` for `"htorch"`. For `"hypernets"`, the parameter `F`.
        bias: The layer's bias, if it has one. For `"hypernets"` it becomes zeros, because that
            library's convolutions store a bias and never add it.
        source: `"orkis"`, `"orkis_rotation"`, `"htorch"`, `"speechbrain"` or `"hypernets"`.
        scale: For `"orkis_rotation"`, the parameter `scale_param`, if the layer has one.
        rule: For `"hypernets"`, the parameter `A`.

    Returns:
        The parameters of `nn.QuaternionConv`, of `nn.Conv` for `"orkis_rotation"`, or of
        `nn.PHMConv` for `"hypernets"`.

    Examples:
        >>> parts = [np.ones((2, 6, 3, 3))] * 4
        >>> porting.conv(parts, source="htorch")["kernel"].shape
        (4, 3, 3, 2, 6)
    """
    source = _validate_source(source, _SOURCES)
    weights = _stack_weights(parts, source, scale, rule, is_conv=True)
    in_out_axes = (1, 2) if source == "htorch" else (2, 1)
    weights = jnp.moveaxis(weights, in_out_axes, (-2, -1))
    if source == "speechbrain":
        # Its layers swap the first spatial axis with the channels, which reverses two spatial axes.
        weights = weights.swapaxes(1, -3)
    if source == "hypernets" and bias is not None:
        bias = jnp.zeros_like(convert_to_array(bias))
    return _create_params(weights, bias, source, rule)


def conv_transpose(parts: Sequence[Any], bias: Any = None, *, source: str = "orkis") -> Params:
    """Converts the weights of an ungrouped transposed convolution.

    The source layer is the adjoint of a convolution, so the kernel is flipped and conjugated.

    Args:
        parts: The r, i, j and k weights, each of shape `(in, out, *kernel_size)`, or
            `(out, in, *kernel_size)` for `"htorch"`.
        bias: The layer's bias, if it has one.
        source: `"orkis"` or `"htorch"`.

    Returns:
        The parameters of `nn.QuaternionConvTranspose`, without `transpose_kernel`.
    """
    source = _validate_source(source, ("orkis", "htorch"))
    weights = _stack_weights(parts, source, scale=None, rule=None, is_conv=True)
    in_out_axes = (2, 1) if source == "htorch" else (1, 2)
    kernel = jnp.moveaxis(weights, in_out_axes, (-2, -1))
    kernel = jnp.flip(kernel.at[1:].multiply(-1), range(1, kernel.ndim - 2))
    return _create_params(kernel, bias, source, rule=None)


def dense(
    parts: Sequence[Any],
    bias: Any = None,
    *,
    flattened: Sequence[int] = (),
    source: str = "orkis",
    scale: Any = None,
    rule: Any = None,
) -> Params:
    """Converts the weights of a dense layer.

    Args:
        parts: The r, i, j and k weights, each of shape `(in, out)`. For `"hypernets"`, the
            parameter `s`, of shape `(n, out, in)`.
        bias: The layer's bias, if it has one.
        flattened: If the input is a flattened feature map, its spatial size, such as
            `(height, width)`.
        source: `"orkis"`, `"orkis_rotation"`, `"htorch"`, `"speechbrain"` or `"hypernets"`.
        scale: For `"orkis_rotation"`, the parameter `scale_param`, if the layer has one.
        rule: For `"hypernets"`, the parameter `a`.

    Returns:
        The parameters of `nn.QuaternionDense`, of `nn.Dense` for `"orkis_rotation"`, or of
        `nn.PHMDense` for `"hypernets"`.

    Examples:
        >>> params = porting.dense([np.ones((24, 5))] * 4, np.zeros(20), flattened=(2, 3))
        >>> nn.QuaternionDense(20).apply({"params": params}, jnp.ones((1, 96))).shape
        (1, 20)
    """
    source = _validate_source(source, _SOURCES)
    if source == "speechbrain" and math.prod(flattened) > 1:
        raise ValueError(
            f"flattened={tuple(flattened)} is not supported with source='speechbrain', whose "
            "flatten regroups the channels into different quaternions. Omit it, and flatten with "
            "ops.from_blocks(ops.to_blocks(x).reshape(len(x), -1))."
        )
    weights = _stack_weights(parts, source, scale, rule, is_conv=False)
    if source == "hypernets":
        weights = weights.swapaxes(1, 2)
    weights = _reorder_flattened_inputs(weights, flattened)
    return _create_params(weights, bias, source, rule)


def real_dense(
    weight: Any,
    bias: Any = None,
    *,
    flattened: Sequence[int] = (),
    source: str = "orkis",
    size: int = 4,
) -> Params:
    """Converts the weights of a `torch.nn.Linear` whose input is in blocks.

    Args:
        weight: The layer's weight, of shape `(out, in)`.
        bias: The layer's bias, if it has one.
        flattened: If the input is a flattened feature map, its spatial size, such as
            `(height, width)`.
        source: The library of the preceding layer. The feature maps of `"speechbrain"` are
            channels-last, and those of the others channels-first.
        size: Number of blocks: 4 for quaternions, and n after a PHM layer.

    Returns:
        The parameters of `nn.Dense` or `flax.linen.Dense`.
    """
    source = _validate_source(source, _SOURCES)
    kernel = convert_to_array(weight).T
    position_count = math.prod(flattened)
    if kernel.ndim != 2 or len(kernel) % (size * position_count):
        raise ValueError(
            f"weight must have the shape (out, in), where in is a multiple of {size} channels "
            f"times the positions of flattened={tuple(flattened)}, got {kernel.T.shape}."
        )
    if source != "speechbrain":
        kernel = _reorder_flattened_inputs(kernel[None], flattened)[0]
    positions = kernel.reshape(position_count, -1, kernel.shape[1])
    params = {"kernel": ops.from_blocks(positions, axis=1, size=size).reshape(kernel.shape)}
    if bias is not None:
        params["bias"] = _validate_bias(bias, kernel.shape[1])
    return params


def _validate_source(source: str, choices: tuple[str, ...]) -> str:
    name = str(source).lower()
    if name not in choices:
        raise ValueError(f"source must be one of {choices}, got {source!r}.")
    return name


def _validate_bias(bias: Any, channel_count: int) -> Array:
    bias = convert_to_array(bias)
    if bias.shape != (channel_count,):
        raise ValueError(f"bias must have the shape ({channel_count},), got {bias.shape}.")
    return bias


def _stack_weights(
    parts: Sequence[Any], source: str, scale: Any, rule: Any, *, is_conv: bool
) -> Array:
    """Validates and stacks `parts`. For "orkis_rotation", the scale follows as a fifth array."""
    if scale is not None and source != "orkis_rotation":
        raise ValueError(f"scale requires source='orkis_rotation', got source={source!r}.")
    if rule is not None and source != "hypernets":
        raise ValueError(f"rule requires source='hypernets', got source={source!r}.")
    if rule is None and source == "hypernets":
        raise ValueError("source='hypernets' requires rule, the layer's parameter A or a.")

    arrays = [promote_to_float(convert_to_array(part)) for part in parts]
    shapes = [array.shape for array in arrays]
    expected_count = 4 if rule is None else len(rule)
    has_expected_rank = all(len(shape) > 2 if is_conv else len(shape) == 2 for shape in shapes)
    if len(shapes) != expected_count or len(set(shapes)) != 1 or not has_expected_rank:
        raise ValueError(
            f"parts must be {expected_count} arrays of one shape, with "
            f"{'at least 3' if is_conv else '2'} axes, got shapes {shapes}."
        )
    if source == "orkis_rotation":
        scale = jnp.ones_like(arrays[0]) if scale is None else convert_to_array(scale)
        if scale.shape != shapes[0]:
            raise ValueError(f"scale must have the shape {shapes[0]}, got {scale.shape}.")
        arrays.append(scale)
    return jnp.stack(arrays)


def _reorder_flattened_inputs(weights: Array, flattened: Sequence[int]) -> Array:
    """Reorders the inputs of (count, in, out) from (channels, *spatial) to (*spatial, channels)."""
    count, input_count, output_count = weights.shape
    if input_count % math.prod(flattened):
        raise ValueError(
            f"The layer's {input_count} input features are not a multiple of the positions of "
            f"flattened={tuple(flattened)}."
        )
    maps = weights.reshape(count, -1, math.prod(flattened), output_count)
    return maps.swapaxes(1, 2).reshape(weights.shape)


def _create_params(weights: Array, bias: Any, source: str, rule: Any) -> Params:
    """Returns a layer's parameters from stacked weights of shape (count, ..., in, out)."""
    size = 4
    if source == "orkis_rotation":
        params = {"kernel": _expand_orkis_rotation(weights[:4], scale=weights[4])}
    elif source == "hypernets":
        size = len(weights)
        rule = convert_to_array(rule)
        if rule.shape != (size,) * 3:
            raise ValueError(f"rule must have the shape {(size,) * 3}, got {rule.shape}.")
        params = {"kernel": weights, "rule": rule.swapaxes(1, 2)}
    else:
        params = {"kernel": weights}
    if bias is not None:
        params["bias"] = ops.from_blocks(_validate_bias(bias, size * weights.shape[-1]), size=size)
    return params


def _expand_orkis_rotation(kernel: Array, scale: Array) -> Array:
    """Returns the real kernel of a layer that normalizes its weights with `_ORKIS_EPSILON`.

    The epsilon blends each rotation with the identity, and the layer drops the real component. No
    weights of `ops.ROTATION` give that map.
    """
    kernel, scale = promote_to_float32(kernel), promote_to_float32(scale)
    squared_norm = jnp.square(kernel).sum(0)
    rotation_fraction = squared_norm / (squared_norm + _ORKIS_EPSILON)
    rotation = ops.rotation_matrix(kernel, scale * rotation_fraction)
    identity = ops.rotation_matrix(jnp.zeros_like(kernel), scale * (1 - rotation_fraction))
    return (rotation + identity).at[..., ::4, :].set(0)
