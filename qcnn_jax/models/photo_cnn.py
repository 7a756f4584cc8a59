"""A model for photographs of any size, which ends in global pooling."""

from flax import linen
from jax import Array

from qcnn_jax import ops
from qcnn_jax.models.layer_factory import LayerFactory

# The width of each convolution after the stem, and whether 2x2 pooling follows it.
_CONVS = ((64, True), (128, False), (128, True), (256, False), (256, True), (512, False))


class PhotoCNN(linen.Module):
    """A strided stem, six padded convolutions with norm and ReLU, the mean over space, a head."""

    layers: LayerFactory
    num_classes: int
    kernel_size: int
    dense_dropout: float

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels), at least 16 pixels a side, to logits."""
        layers = self.layers
        x = layers.conv(layers.encode(images), 32, self.kernel_size, strides=2, name="stem")
        x = linen.relu(layers.normalize(x, train))
        for index, (width, pooled) in enumerate(_CONVS):
            x = layers.conv(x, width, self.kernel_size, name=f"conv{index}")
            # Pooling first leaves the normalization a quarter of the work.
            x = linen.relu(layers.normalize(ops.max_pool(x) if pooled else x, train))
        x = layers.dropout(x.mean(axis=(1, 2)), self.dense_dropout, train)
        return layers.logits(x, self.num_classes)
