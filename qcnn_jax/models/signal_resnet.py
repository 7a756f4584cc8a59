"""A small residual network for signals, whose depth and strides follow the input's shape."""

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

from qcnn_jax.models.blocks import apply_conv_block
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.ops.convolution.geometry import Shape

# The stem, then the residual stages.
_WIDTHS = (16, 24, 32, 48)
# Many input channels widen every layer, up to this.
_MAX_WIDENED_WIDTH = 64
# Convolutions at stride 4 reduce an axis to at most this size before the stem.
_MAX_STEM_INPUT_SIZE = 256
# A short axis is halved in the last stages only, and not below half this size.
_TARGET_SIZE = 8


def _choose_strides(x: Array, stride: int, max_size: int) -> Shape:
    """Returns `stride` for each spatial axis of `x` that exceeds `max_size`, and 1 for the rest."""
    return tuple(stride if size > max_size else 1 for size in x.shape[1:-1])


def _standardize_examples(inputs: Array) -> Array:
    """Gives each channel of each example mean 0 and variance 1."""
    axes = tuple(range(1, inputs.ndim - 1))
    return jax.nn.standardize(inputs, axes, epsilon=1e-6, algorithm="stable")  # type: ignore[call-arg]


class SignalResNet(linen.Module):
    """A stem, three residual stages, a weighted mean over space, and a head.

    The stem reads the input beside a copy that is standardized within each example. That exposes
    variations far smaller than their offset, such as the sway of a standing person beside gravity.

    Each channel has its own weights in the mean. They start equal, and let the outputs depend on
    position where the targets do. So the parameters fit one input size only.

    Attributes:
        output_count: The number of outputs.
        kernel_size: The size of the residual convolutions.
        bilinear: Whether each residual is a product of two linear maps, in place of every ReLU.
            This suits targets that are polynomials of the input, such as cross products. The
            stem then reads the input alone.
    """

    layers: LayerFactory
    output_count: int
    kernel_size: int = 3
    bilinear: bool = False

    @linen.compact
    def __call__(self, inputs: Array, *, train: bool = False) -> Array:
        """Maps (batch, *space, channels), with 1 to 3 spatial axes, to (batch, outputs)."""
        widths = [max(width, min(inputs.shape[-1], _MAX_WIDENED_WIDTH)) for width in _WIDTHS]
        x, reduction_count = self.layers.encode(inputs), 0
        if not self.bilinear:
            x = jnp.concatenate([x, self.layers.encode(_standardize_examples(inputs))], axis=-1)
        while max(strides := _choose_strides(x, 4, _MAX_STEM_INPUT_SIZE)) > 1:
            x = self._downsample(x, widths[0], strides, 4, train, f"reduce{reduction_count}")
            reduction_count += 1

        strides = _choose_strides(x, 2, _TARGET_SIZE * 2**3)
        x = self._downsample(x, widths[0], strides, 4, train, "stem")
        for stage, width in enumerate(widths[1:], start=1):
            strides = _choose_strides(x, 2, _TARGET_SIZE * 2 ** (3 - stage))
            x = self._downsample(x, width, strides, 2, train, f"down{stage}")
            x += self._compute_residual(x, width, train, f"residual{stage}")

        x = x.reshape(len(x), -1, x.shape[-1])
        # Not named as a kernel, because weight decay would pull it away from the plain mean.
        position_scale = self.param("position_scale", linen.initializers.ones, x.shape[1:])
        return self.layers.logits((x * position_scale[None]).mean(1), self.output_count)

    def _downsample(
        self, x: Array, width: int, strides: Shape, overlap: int, train: bool, name: str
    ) -> Array:
        """Applies a normalized convolution whose adjacent windows share `overlap` positions."""
        kernel_size = [stride + overlap for stride in strides]
        x = self.layers.conv(x, width, kernel_size, strides=strides, name=name)
        x = self.layers.normalize(x, train)
        return x if self.bilinear else linen.relu(x)

    def _compute_residual(self, x: Array, width: int, train: bool, name: str) -> Array:
        layers = self.layers
        if not self.bilinear:
            return apply_conv_block(layers, x, width, self.kernel_size, train, name=name)
        left, right = (
            layers.normalize(layers.conv(x, width, self.kernel_size, name=f"{name}_{side}"), train)
            for side in ("left", "right")
        )
        return left * right / 2
