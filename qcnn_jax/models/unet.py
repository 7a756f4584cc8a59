"""Image-to-image models: an encoder of three scales, and two decoders for it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

from qcnn_jax import nn, ops
from qcnn_jax.models.blocks import apply_conv_block
from qcnn_jax.models.layer_factory import LayerFactory


class _UNet(linen.Module):
    layers: LayerFactory
    kernel_size: int

    def _apply_convs(self, x: Array, widths: Sequence[int], name: str, train: bool) -> Array:
        for index, width in enumerate(widths):
            x = apply_conv_block(
                self.layers, x, width, self.kernel_size, train, name=f"{name}_{index}"
            )
        return x

    def _encode_scales(self, x: Array, widths: Sequence[int], train: bool) -> list[Array]:
        """Returns features at the input's size, then at each halving of it."""
        scales: list[Array] = []
        for level, width in enumerate(widths):
            x = ops.avg_pool(scales[-1]) if scales else x
            scales.append(self._apply_convs(x, (width, width), f"down{level}", train))
        return scales


def _pad_to_multiple(images: Array, multiple: int) -> Array:
    widths = ((0, -side % multiple) for side in images.shape[1:3])
    return jnp.pad(images, [(0, 0), *widths, (0, 0)], mode="symmetric")


def _init_thresholds(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    return jax.random.uniform(key, shape, dtype, -0.3, 0.3)


class UNet(_UNet):
    """Fully convolutional: transposed convolutions upsample, with additive skip connections."""

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels) to the same shape."""
        _, height, width, channels = images.shape
        widths = (24, 48, 96)
        # Thresholds on each pixel alone detect outliers before any kernel spreads them.
        x = self.layers.encode(_pad_to_multiple(images, 4))
        x = self.layers.conv(x, 24, 1, name="pixel", use_bias=True, bias_init=_init_thresholds)
        *skips, x = self._encode_scales(linen.relu(x), widths, train)
        for level, skip in reversed(list(enumerate(skips))):
            x = self.layers.linear(
                nn.ConvTranspose, x, skip.shape[-1], 2, strides=2, name=f"rise{level}"
            )
            x = self._apply_convs(x + skip, [widths[level]], f"up{level}", train)
        return self.layers.image_head(x, channels, self.kernel_size)[:, :height, :width]


def _upsample(x: Array, factor: int) -> Array:
    return x.repeat(factor, axis=1).repeat(factor, axis=2)


class DenseCodeUNet(_UNet):
    """The denoiser of Zhu et al. Its dense layers fix its size, so it works a tile at a time."""

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels) to the same shape, with values within ±1."""
        layers, side = self.layers, 128
        batch, height, width, channels = images.shape
        row_count = math.ceil(height / side)
        grid = _pad_to_multiple(images, side).reshape(batch, row_count, side, -1, side, channels)
        tiles = grid.swapaxes(2, 3).reshape(-1, side, side, channels)

        _, half, quarter = self._encode_scales(layers.encode(tiles), (69, 135, 270), train)
        x = linen.relu(layers.dense(quarter.reshape(len(tiles), -1), 270, name="code0"))
        x = linen.relu(layers.linear(nn.Dense, x, 64 * layers.scale_channels(9), name="code1"))
        x = self._apply_convs(_upsample(x.reshape(len(x), 8, 8, -1), 4), (270, 270), "up2", train)
        x = self._apply_convs(_upsample(x + quarter, 2), (135, 135), "up1", train)
        x = self._apply_convs(_upsample(x + half, 2), (24,), "up0", train)
        tiles = jnp.tanh(layers.image_head(x, channels, self.kernel_size))

        grid = tiles.reshape(batch, row_count, -1, side, side, channels).swapaxes(2, 3)
        return grid.reshape(batch, row_count * side, -1, channels)[:, :height, :width]
