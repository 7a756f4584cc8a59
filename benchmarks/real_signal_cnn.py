"""The real network that the equivariant classifier is timed against."""

from flax import linen
from jax import Array

from qcnn_jax import nn

# The classifier's five convolutions, at the nearest parameter count.
_WIDTHS = (44, 44, 44, 44, 46)


class RealSignalCNN(linen.Module):
    """Convolutions at stride 2 with batch norm, the mean over time, and a head."""

    num_classes: int
    kernel_size: int = 5

    @linen.compact
    def __call__(self, x: Array, *, train: bool = False) -> Array:
        for width in _WIDTHS:
            x = nn.Conv(width, self.kernel_size, strides=2, use_bias=False)(x)
            x = linen.relu(nn.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(self.num_classes, name="head")(x.mean(1))
