"""A DenseNet with bottlenecks (Huang et al., 2017), reduced for small images."""

import jax.numpy as jnp
from flax import linen
from jax import Array

from qcnn_jax import ops
from qcnn_jax.models.layer_factory import LayerFactory


class DenseNet(linen.Module):
    """A stem and pooling, four blocks of four layers, the mean over space, and a head."""

    layers: LayerFactory
    num_classes: int

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels), at least 15 pixels a side, to logits."""
        layers = self.layers

        def activate(x: Array) -> Array:
            return linen.relu(layers.normalize(x, train))

        def convolve(x: Array, width: int, size: int, name: str) -> Array:
            return layers.conv(x, width, size, use_bias=True, name=name)

        x = layers.downsample(convolve(layers.encode(images), 64, 3, "stem"), train)
        for block in range(4):
            if block:
                # The mean commutes with a 1x1 convolution, and leaves it a quarter of the work.
                x = convolve(ops.avg_pool(activate(x)), 64, 1, f"transition{block}")
            for name in (f"block{block}_{layer}" for layer in range(4)):
                y = convolve(activate(x), 64, 1, f"{name}_1x1")
                x = jnp.concatenate([x, convolve(activate(y), 16, 3, f"{name}_3x3")], axis=-1)
        return layers.logits(activate(x).mean(axis=(1, 2)), self.num_classes)
