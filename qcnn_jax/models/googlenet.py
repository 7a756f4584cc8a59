"""A GoogLeNet (Szegedy et al., 2015) reduced for small images."""

import jax.numpy as jnp
from flax import linen
from jax import Array

from qcnn_jax import ops
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.models.outputs import LogitsWithAuxiliary

# Each group's block count and widths: 1x1, 3x3 reduction, 3x3, 5x5 reduction, 5x5, pool projection.
_GROUPS = (
    (2, (16, 32, 32, 16, 8, 8)),
    (5, (24, 32, 48, 16, 12, 12)),
    (2, (32, 48, 64, 16, 16, 16)),
)
# Blocks 4a and 4d of the paper.
_AUXILIARY_BLOCKS = ("group1_0", "group1_3")


class GoogLeNet(linen.Module):
    """A stem, three groups of inception blocks that each halve the size, the mean and a head."""

    layers: LayerFactory
    num_classes: int
    auxiliary_heads: bool = False

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array | LogitsWithAuxiliary:
        """Maps (batch, height, width, channels) to logits."""
        layers, auxiliary = self.layers, []
        x = self._apply_conv(layers.encode(images), 64, 3, train, "stem0")
        x = self._apply_conv(x, 64, 1, train, "stem1")
        x = layers.downsample(layers.conv(x, 64, 3, use_bias=True, name="stem2"), train)
        for group, (block_count, widths) in enumerate(_GROUPS):
            x = ops.max_pool(x, 3, strides=2, padding=1) if group else x
            for name in (f"group{group}_{block}" for block in range(block_count)):
                x = self._apply_inception(x, widths, train, name)
                if self.auxiliary_heads and name in _AUXILIARY_BLOCKS:
                    y = self._apply_conv(x, 32, 1, train, f"{name}_auxiliary").mean(axis=(1, 2))
                    auxiliary.append(layers.logits(y, self.num_classes, name=f"{name}_head"))
        logits = layers.logits(x.mean(axis=(1, 2)), self.num_classes)
        return LogitsWithAuxiliary(logits, tuple(auxiliary)) if auxiliary else logits

    def _apply_conv(self, x: Array, width: int, size: int, train: bool, name: str) -> Array:
        x = self.layers.conv(x, width, size, use_bias=True, name=name)
        return linen.relu(self.layers.normalize(x, train))

    def _apply_inception(self, x: Array, widths: tuple[int, ...], train: bool, name: str) -> Array:
        width1, reduction3, width3, reduction5, width5, pool_width = widths
        branches = [self._apply_conv(x, width1, 1, train, f"{name}_1x1")]
        for size, reduction, width in ((3, reduction3, width3), (5, reduction5, width5)):
            y = self._apply_conv(x, reduction, 1, train, f"{name}_before{size}x{size}")
            branches.append(self._apply_conv(y, width, size, train, f"{name}_{size}x{size}"))
        y = ops.max_pool(x, 3, strides=1, padding=1)
        return jnp.concatenate(
            [*branches, self._apply_conv(y, pool_width, 1, train, f"{name}_pool")], -1
        )
