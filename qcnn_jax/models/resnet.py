"""Residual networks of two convolutions a block (He et al., 2016)."""

from flax import linen
from jax import Array

from qcnn_jax.models.layer_factory import LayerFactory


class ResNet(linen.Module):
    """A stem and pooling, stages that each halve the size, the mean over space, and a head.

    Attributes:
        widths: The width of each stage.
        block_count: The number of blocks in each stage.
        imagenet: Whether the stem is 7x7 at stride 2, shortcuts are normalized, and normalized
            convolutions have no bias. Otherwise the stem is 3x3 and every convolution has a bias.
    """

    layers: LayerFactory
    num_classes: int
    widths: tuple[int, ...] = (16, 32, 64)
    block_count: int = 3
    imagenet: bool = False

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels) to logits."""
        layers = self.layers
        size, stride = (7, 2) if self.imagenet else (3, 1)
        x = layers.downsample(
            self._apply_conv(layers.encode(images), 64, size, stride, "stem"), train
        )
        for stage, width in enumerate(self.widths):
            for block in range(self.block_count):
                stride = 2 if stage and not block else 1
                x = self._apply_block(x, width, stride, train, f"stage{stage}_{block}")
        return layers.logits(x.mean(axis=(1, 2)), self.num_classes)

    def _apply_conv(self, x: Array, width: int, size: int, stride: int, name: str) -> Array:
        bias = {} if self.imagenet else {"use_bias": True}
        # "SAME" would pad only the end of each axis at stride 2.
        return self.layers.conv(
            x, width, size, strides=stride, padding=size // 2, name=name, **bias
        )

    def _apply_block(self, x: Array, width: int, stride: int, train: bool, name: str) -> Array:
        normalize = self.layers.normalize
        y = linen.relu(normalize(self._apply_conv(x, width, 3, stride, f"{name}_conv0"), train))
        y = normalize(self._apply_conv(y, width, 3, 1, f"{name}_conv1"), train)
        if stride > 1 or x.shape != y.shape:
            x = self._apply_conv(x, width, 1, stride, f"{name}_shortcut")
            x = normalize(x, train) if self.imagenet else x
        return linen.relu(x + y)
