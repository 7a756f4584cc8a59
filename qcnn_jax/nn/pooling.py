"""Pooling of whole quaternions."""

import flax.linen as nn
from jax import Array

from qcnn_jax import ops
from qcnn_jax.ops.convolution.geometry import Padding, PerAxis


class MagnitudeMaxPool(nn.Module):
    """Takes the quaternion with the largest norm in each window, by `ops.magnitude_max_pool`.

    Attributes:
        size: Window size, once or per axis.
        strides: Step between windows, once or per axis. The default is `size`.
        padding: As in `ops.conv`, with zeros.
    """

    size: PerAxis = 2
    strides: PerAxis | None = None
    padding: Padding = "VALID"

    def __call__(self, x: Array) -> Array:
        """Pools `x`.

        Args:
            x: Input of shape `(batch, *spatial, 4n)`.

        Returns:
            An array of shape `(batch, *output_spatial, 4n)`.
        """
        return ops.magnitude_max_pool(x, self.size, strides=self.strides, padding=self.padding)
