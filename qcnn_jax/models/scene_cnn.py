"""The small classifiers of 15 scenes. `scenes_improved` adds normalization to `scenes_shallow`."""

import dataclasses

from flax import linen
from jax import Array

from qcnn_jax import ops
from qcnn_jax.models.layer_factory import LayerFactory


class SceneCNN(linen.Module):
    """Three unpadded convolutions with pooling between them, and a head.

    Attributes:
        dropout: The dropout rate after pooling.
        dense_dropout: The dropout rate before the head.
        last_relu: Whether ReLU follows the third convolution too.
    """

    layers: LayerFactory
    num_classes: int
    dropout: float
    dense_dropout: float
    last_relu: bool

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels) to logits."""
        layers = self.layers
        x = layers.encode(images)
        for index, width in enumerate((8, 16, 32)):
            if index:
                x = layers.dropout(linen.relu(ops.max_pool(x)), self.dropout, train)
            x = layers.conv(x, width, 3, padding="VALID", use_bias=True, name=f"conv{index}")
            x = layers.normalize(x, train)
        x = (linen.relu(x) if self.last_relu else x).reshape(len(x), -1)
        logits = layers.logits(layers.dropout(x, self.dense_dropout, train), self.num_classes)
        # Logits are real, so they take a real batch norm whatever `model.norm` is.
        head = layers if layers.norm == "none" else dataclasses.replace(layers, norm="batch")
        return head.normalize(logits, train)
