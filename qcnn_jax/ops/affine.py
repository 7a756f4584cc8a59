"""What a linear layer computes, by Flax's conventions. The Linen and NNX modules share it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.convolution.geometry import (
    Padding,
    PerAxis,
    Shape,
    broadcast_to_axes,
    dilate_shape,
)
from qcnn_jax.ops.products import Product
from qcnn_jax.ops.sharding import broadcast_like, flatten_leading_axes, reshape_batch

_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def count_features(
    layer_name: str,
    channels: Mapping[str, int],
    size: int,
    groups: int = 1,
    group_name: str = "groups",
) -> Shape:
    """Converts named counts of real `channels` to features of `size` channels, in whole groups."""
    for name, count in channels.items():
        if count < 1 or count % (size * groups):
            per_group = f" in each of {groups} {group_name}" if groups > 1 else ""
            raise ValueError(
                f"{layer_name} counts {name} in real channels and needs a multiple "
                f"of {size}{per_group}, got {count}."
            )
    return tuple(count // size for count in channels.values())


@jax.jit
def add_bias(y: Array, bias: Array | None) -> Array:
    """Adds a bias, if there is one, to each channel of `y`."""
    return y if bias is None else y + broadcast_like(bias, y)


class DenseMap:
    """The linear map of a dense layer."""

    groups: int = 1

    def get_weight_shape(self, in_features: int, out_features: int) -> Shape:
        """Returns the last axes of the kernel. Features are counted in units of the algebra."""
        return in_features, out_features

    def apply(
        self, product: Product, x: Array, *weights: Array, precision: lax.PrecisionLike
    ) -> Array:
        """Applies the map with the `weights` of `product` to `x`."""
        return product.dense(x, *weights, precision=precision)


@dataclasses.dataclass(frozen=True)
class ConvMap(DenseMap):
    """The linear map of a convolutional layer, for inputs with any number of batch axes."""

    kernel_size: Shape
    strides: Shape
    padding: Padding
    input_dilation: PerAxis
    dilation: Shape
    groups: int

    @classmethod
    def from_layer(cls, layer: Any, **other_fields: bool) -> Self:
        """Validates the attributes of a `layer`, which Linen and NNX name alike."""
        rank = len(layer.kernel_size) if isinstance(layer.kernel_size, Sequence) else 1
        return cls(
            broadcast_to_axes("kernel_size", layer.kernel_size, rank),
            broadcast_to_axes("strides", layer.strides or 1, rank),
            layer.padding,
            layer.input_dilation or 1,
            broadcast_to_axes("kernel_dilation", layer.kernel_dilation or 1, rank),
            broadcast_to_axes("feature_group_count", layer.feature_group_count, 1)[0],
            **other_fields,
        )

    def get_weight_shape(self, in_features: int, out_features: int) -> Shape:
        return *self.kernel_size, in_features // self.groups, out_features

    def apply(
        self, product: Product, x: Array, *weights: Array, precision: lax.PrecisionLike
    ) -> Array:
        rank = len(self.kernel_size)
        batch, padding = self._pad(flatten_leading_axes(x, trailing_ndim=rank + 1))
        y = self._get_convolution(product)(
            batch,
            *weights,
            strides=self.strides,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
            precision=precision,
        )
        return reshape_batch(y, (*x.shape[: -rank - 1], *y.shape[1:]))

    def _get_convolution(self, product: Product) -> Callable[..., Array]:
        return functools.partial(product.conv, input_dilation=self.input_dilation)

    def _pad(self, x: Array) -> tuple[Array, Padding]:
        """Resolves the padding modes that `ops.conv` lacks. Returns its input and its padding."""
        effective_kernel_size = dilate_shape(self.kernel_size, self.dilation)
        if self.padding == "CAUSAL":
            if len(self.kernel_size) != 1:
                raise ValueError(
                    'padding="CAUSAL" needs a 1-D convolution, got '
                    f"kernel_size={self.kernel_size}. "
                    "Pass a (before, 0) pair for the causal axis instead."
                )
            return x, [(effective_kernel_size[0] - 1, 0)]
        if isinstance(self.padding, str) and self.padding in _PAD_MODES:
            widths = [((size - 1) // 2, size // 2) for size in effective_kernel_size]
            return jnp.pad(x, [(0, 0), *widths, (0, 0)], mode=_PAD_MODES[self.padding]), "VALID"
        return x, self.padding


@dataclasses.dataclass(frozen=True)
class ConvTransposeMap(ConvMap):
    """The linear map of a transposed convolutional layer."""

    transpose_kernel: bool = False

    def __post_init__(self) -> None:
        if self.input_dilation != 1:
            raise ValueError(
                f"input_dilation must be 1 in a transposed convolution, got {self.input_dilation}. "
                "Use strides instead."
            )

    def get_weight_shape(self, in_features: int, out_features: int) -> Shape:
        if self.transpose_kernel:
            in_features, out_features = out_features, in_features
        return super().get_weight_shape(in_features, out_features)

    def _get_convolution(self, product: Product) -> Callable[..., Array]:
        return functools.partial(product.conv_transpose, transpose_kernel=self.transpose_kernel)

    def _pad(self, x: Array) -> tuple[Array, Padding]:
        if self.padding != "CIRCULAR":
            return x, self.padding
        # The input is extended periodically, and the padding crops the output to one period.
        effective_kernel_size = dilate_shape(self.kernel_size, self.dilation)
        padding = []
        for size, stride in zip(effective_kernel_size, self.strides, strict=True):
            # The adjoint is shifted by the left padding of `ConvMap`. The other offset is Flax's.
            offset = (size - 1) // 2 if self.transpose_kernel else max(size - stride, 0) // 2
            extension = size * stride
            padding.append((size - 1 - offset - extension, stride - 1 + offset - extension))
        widths = [(size, size) for size in effective_kernel_size]
        return jnp.pad(x, [(0, 0), *widths, (0, 0)], mode="wrap"), padding
