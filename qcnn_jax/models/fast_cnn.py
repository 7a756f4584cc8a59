"""A model that converges in few steps, after the ideas of Jordan's airbench (2024)."""

import functools

import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

from qcnn_jax import ops
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.nn.normalization import BatchNorm

_WIDTHS = (64, 192, 384)
# Lets the head use the large learning rate of the other layers.
_HEAD_SCALE = 0.1


def _create_dct_basis(size: int) -> np.ndarray:
    """Returns the discrete cosine transform, as (values, frequencies)."""
    basis = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(size)))
    return (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)


class FastCNN(linen.Module):
    """Whitened 2x2 patches, three convolutions with pooling, norm and GELU, and a head.

    Attributes:
        deep: Whether patches overlap, a residual convolution ends each stage, and the head reads
            the maximum over space.
    """

    layers: LayerFactory
    num_classes: int
    deep: bool = False

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels), at least 16 pixels a side, to logits."""
        layers, x = self.layers, self._whiten_patches(images, train)
        for index, width in enumerate(_WIDTHS):
            x = ops.max_pool(layers.conv(x, width, 3, name=f"conv{index}"))
            x = linen.gelu(layers.normalize(x, train))
            if self.deep:
                y = layers.conv(x, width, 3, name=f"residual{index}")
                x += linen.gelu(layers.normalize(y, train))
        if self.deep:
            positions = x.reshape(len(x), -1, x.shape[-1])
            x = ops.max_pool(positions, positions.shape[1])
        return layers.logits(_HEAD_SCALE * x.reshape(len(x), -1), self.num_classes)

    def _whiten_patches(self, images: Array, train: bool) -> Array:
        """Applies a DCT over space and color, which nearly decorrelates a photograph."""
        patch = 2, 2, images.shape[-1]
        basis = functools.reduce(np.kron, map(_create_dct_basis, patch)).reshape(*patch, -1)
        stride = 1 if self.deep else 2
        x = ops.conv(self.layers.standardize(images), jnp.asarray(basis), strides=stride)
        x = BatchNorm(
            use_running_average=not train,
            momentum=0.9,
            dtype=self.layers.dtype,
            use_bias=False,
            use_scale=False,
            axis_name=self.layers.axis_name,
        )(x)
        x = linen.gelu(jnp.concatenate([x, -x], axis=-1))
        padding = self.layers.round_up_channels(x.shape[-1]) - x.shape[-1]
        return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, padding)])
