"""Sequences of layers that several models share. Call them inside a compact Flax method."""

from collections.abc import Sequence
from typing import Any

from flax import linen
from jax import Array

from qcnn_jax.models.layer_factory import LayerFactory


def apply_conv_block(
    layers: LayerFactory,
    x: Array,
    width: int,
    kernel_size: int | Sequence[int],
    train: bool,
    **options: Any,
) -> Array:
    """Applies `layers.conv` with `options`, then `layers.normalize` and ReLU."""
    return linen.relu(layers.normalize(layers.conv(x, width, kernel_size, **options), train))
