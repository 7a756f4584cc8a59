"""A U-Net (Ronneberger et al., 2015) that predicts a vector at each position of its input."""

import functools

from flax import linen
from jax import Array

from qcnn_jax import nn
from qcnn_jax.models.blocks import apply_conv_block
from qcnn_jax.models.layer_factory import LayerFactory

# By level. Level 0 has the input's size, and each further level halves every spatial axis.
_WIDTHS = (16, 24, 48, 96, 160)
# The large levels are memory-bound, so the encoder's depth is in the small ones.
_RESIDUAL_COUNTS = (0, 0, 1, 1, 3)
# Many input channels or outputs widen a level, up to this.
_MAX_WIDENED_WIDTH = 96


class SegmentationUNet(linen.Module):
    """A residual encoder, and a decoder of transposed convolutions with additive skip connections.

    Its parameters do not depend on the input's size, so it can train on patches.

    Attributes:
        output_count: The number of outputs at each position.
        kernel_size: The size of the convolutions that keep the resolution.
    """

    layers: LayerFactory
    output_count: int
    kernel_size: int = 3

    @linen.compact
    def __call__(self, inputs: Array, *, train: bool = False) -> Array:
        """Maps (batch, *space, channels), with 1 to 3 spatial axes, to (batch, *space, outputs)."""
        layers = self.layers
        convolve = functools.partial(apply_conv_block, layers, train=train)
        channels = max(inputs.shape[-1], self.output_count)
        widths = [
            max(width, min(channels * 2**level, _MAX_WIDENED_WIDTH))
            for level, width in enumerate(_WIDTHS)
        ]

        x = layers.encode(inputs)
        skips = [layers.conv(x, widths[0], 1, use_bias=True, name="pointwise")]
        for level, width in enumerate(widths[1:], start=1):
            x = convolve(x, width, 4 if level == 1 else 2, strides=2, name=f"down{level}")
            for index in range(_RESIDUAL_COUNTS[level]):
                x += convolve(x, width, self.kernel_size, name=f"residual{level}_{index}")
            skips.append(x)

        for level, skip in reversed(list(enumerate(skips[:-1]))):
            x = layers.linear(
                nn.ConvTranspose, x, skip.shape[-1], 2, strides=2, use_bias=False, name=f"up{level}"
            )
            # An odd size was rounded up when it was halved.
            x = skip + x[*map(slice, skip.shape)]
            if level:
                x = convolve(x, widths[level], self.kernel_size, name=f"merge{level}")
        return layers.logits(linen.relu(x), self.output_count)
