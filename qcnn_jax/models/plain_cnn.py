"""Stacks of convolutions, pooling and dense layers, with a choice of activation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from flax import linen
from jax import Array
from ml_collections import ConfigDict

from qcnn_jax import nn, ops
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.models.layer_factory import NORMS, LayerFactory
from qcnn_jax.nn.initializers import nearly_linear

QUADRATIC_INITS = {
    "nearly_linear": nearly_linear(),
    "published": linen.initializers.normal(0.05),
    "ones": linen.initializers.ones_init(),
}
QUADRATIC_PAIRINGS = ("columns", "channels")


class Activation(NamedTuple):
    """An activation function, to apply inside a compact Flax method.

    Attributes:
        arity: Input units per output unit. Activations with `arity == 1` are monotonic, so they
            commute with max pooling.
    """

    apply: Callable[[Array], Array]
    arity: int = 1


def _create_quadratic_activation(config: ConfigDict, *, per_neuron: bool) -> Activation:
    init = get_choice(QUADRATIC_INITS, config.init, "model.quadratic.init")
    pairing = config.pairing

    def apply_quadratic(x: Array) -> Array:
        if x.ndim == 2:
            return nn.DenseQuadratic(per_neuron, init, x.dtype)(x)
        return nn.ConvQuadratic(per_neuron, init, x.dtype, pairing=pairing)(x)

    return Activation(apply_quadratic, arity=2)


# The config's `model.quadratic` section -> the activation.
ACTIVATIONS: dict[str, Callable[[ConfigDict], Activation]] = {
    "relu": lambda _: Activation(linen.relu),
    "sigmoid": lambda _: Activation(linen.sigmoid),
    "quadratic": functools.partial(_create_quadratic_activation, per_neuron=False),
    "quadratic_per_neuron": functools.partial(_create_quadratic_activation, per_neuron=True),
}


@dataclasses.dataclass(frozen=True)
class PlainLayout:
    """What distinguishes the models that `PlainCNN` implements.

    Attributes:
        conv_widths: The width of each convolution.
        padded: The indices of the convolutions that keep their input's size.
        pooled: The indices of the convolutions that 2x2 pooling and dropout follow.
        dense_widths: The width of each hidden dense layer, or None for `model.hidden`.
        normalize_dense: Whether hidden dense layers are normalized too.
    """

    conv_widths: tuple[int, ...] = ()
    padded: tuple[int, ...] = ()
    pooled: tuple[int, ...] = ()
    dense_widths: tuple[int, ...] | None = None
    normalize_dense: bool = False


class PlainCNN(linen.Module):
    """Convolutions, if any, and dense layers, each with its activation, then a head.

    Attributes:
        dropout: The dropout rate after pooling.
        dense_dropout: The dropout rate after a hidden dense layer.
        head_features: If not 0, the head is in the algebra and has this many outputs.
        norm_after: Whether normalization follows the activation, rather than the linear layer.
    """

    layers: LayerFactory
    num_classes: int
    layout: PlainLayout
    activation: Activation
    kernel_size: int
    dropout: float
    dense_dropout: float
    head_features: int
    norm_after: bool

    @linen.compact
    def __call__(self, images: Array, *, train: bool = False) -> Array:
        """Maps (batch, height, width, channels) to logits."""
        layers, layout = self.layers, self.layout
        x = layers.encode(images)
        for index, width in enumerate(layout.conv_widths):
            x = layers.linear(
                nn.Conv,
                x,
                self._scale_channels(width),
                self.kernel_size,
                padding="SAME" if index in layout.padded else "VALID",
                use_bias=self.norm_after or not NORMS[layers.norm].cancels_bias,
                name=f"conv{index}",
            )
            x = self._apply_activation(x, train, normalized=True, pooled=index in layout.pooled)
        x = x.reshape(x.shape[0], -1)
        for index, width in enumerate(layout.dense_widths or ()):
            x = layers.linear(nn.Dense, x, self._scale_channels(width), name=f"dense{index}")
            x = self._apply_activation(x, train, normalized=layout.normalize_dense, pooled=False)
            x = layers.dropout(x, self.dense_dropout, train)
        return layers.logits(x, self.head_features or self.num_classes, real=not self.head_features)

    def _scale_channels(self, width: int) -> int:
        """Scales `width` so that the activation's output is complete features of the algebra."""
        arity = self.activation.arity
        if width % arity:
            raise ValueError(f"A quadratic activation needs an even width, got {width}.")
        return arity * self.layers.scale_channels(width // arity)

    def _apply_activation(self, x: Array, train: bool, *, normalized: bool, pooled: bool) -> Array:
        def normalize(x: Array) -> Array:
            return self.layers.normalize(x, train) if normalized else x

        def pool(x: Array) -> Array:
            return ops.max_pool(x) if pooled else x

        activate = self.activation.apply
        if self.norm_after:
            x = pool(normalize(activate(x)))
        elif self.activation.arity == 1:
            # The same function as with pooling last, and a quarter of the work.
            x = activate(pool(normalize(x)))
        else:
            x = pool(activate(normalize(x)))
        return self.layers.dropout(x, self.dropout, train) if pooled else x


def build_plain_cnn(
    layout: PlainLayout, config: ConfigDict, layers: LayerFactory, num_classes: int
) -> PlainCNN:
    """Builds the model of `layout`, with the settings of the config's model section."""
    if 0 < config.head_features < num_classes:
        raise UserError(
            f"model.head_features={config.head_features} must be 0, or at least the number of "
            f"classes, {num_classes}."
        )
    if layout.dense_widths is None:
        layout = dataclasses.replace(layout, dense_widths=config.hidden)
    create_activation = get_choice(ACTIVATIONS, config.activation, "model.activation")
    return PlainCNN(
        layers,
        num_classes,
        layout,
        create_activation(config.quadratic),
        kernel_size=config.kernel_size,
        dropout=config.dropout,
        dense_dropout=config.dense_dropout,
        head_features=config.head_features,
        norm_after=config.norm_after and config.norm != "none",
    )
