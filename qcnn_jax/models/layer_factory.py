"""The layers that a model is written in, so that it is written once for every algebra."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.typing import Dtype
from jax import Array
from ml_collections import ConfigDict

from qcnn_jax import nn, ops
from qcnn_jax.errors import get_choice
from qcnn_jax.models.algebra_specs import REAL_SPEC, AlgebraSpec, get_algebra_spec
from qcnn_jax.nn.normalization import BatchNorm

# The config keys that reach a model through its `LayerFactory`. `downsample` adds
# model.pool_first.
LAYER_KEYS = frozenset(
    {
        *("model.algebra", "model.phm_size", "model.colour_parts", "model.width"),
        *("model.init", "model.norm", "model.standardize", "train.precision"),
    }
)
_NORM_GROUP_SIZE = 8
PRECISIONS = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
# The means and standard deviations of red, green and blue, for pixels from 0 to 1.
PIXEL_STATISTICS = {
    "none": None,
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


class NormSpec(NamedTuple):
    """One choice of `model.norm`.

    Attributes:
        create: (train, dtype, axis name) -> the layer.
        group_size: The number of adjacent channels that it normalizes together, in any algebra.
        cancels_bias: Whether it removes the bias of the preceding layer.
    """

    create: Callable[[bool, Dtype, str | None], Callable[[Array], Array]]
    group_size: int = 1
    cancels_bias: bool = True


def _create_batch_norm(
    layer_type: Any, train: bool, dtype: Dtype, axis_name: str | None, **options: Any
) -> Callable[[Array], Array]:
    # Flax's default momentum, 0.99, would evaluate a short run with its initial statistics.
    return layer_type(
        use_running_average=not train, momentum=0.9, dtype=dtype, axis_name=axis_name, **options
    )


_create_quaternion_norm = functools.partial(_create_batch_norm, nn.QuaternionBatchNorm)

NORMS = {
    "none": NormSpec(lambda *_: lambda x: x, cancels_bias=False),
    "batch": NormSpec(functools.partial(_create_batch_norm, BatchNorm)),
    "layer": NormSpec(
        lambda _, dtype, __: linen.LayerNorm(epsilon=1e-5, dtype=dtype), cancels_bias=False
    ),
    "rms": NormSpec(lambda _, dtype, __: nn.RMSNorm(dtype=dtype), cancels_bias=False),
    "group": NormSpec(
        lambda _, dtype, __: nn.GroupNorm(None, _NORM_GROUP_SIZE, dtype=dtype),
        group_size=_NORM_GROUP_SIZE,
        cancels_bias=False,
    ),
    "whitening": NormSpec(_create_quaternion_norm, group_size=4),
    "shared_variance": NormSpec(
        functools.partial(_create_quaternion_norm, whiten=False), group_size=4
    ),
}


# The class name is part of the run format: Flax derives the layer's random key from it.
class Dropout(linen.Module):
    """Dropout whose mask depends on each example's index in the batch across `axis_name`."""

    rate: float
    axis_name: str | None = None

    def __call__(self, x: Array, *, train: bool) -> Array:
        if not train or self.rate == 0:
            return x
        keys = ops.example_keys(self.make_rng("dropout"), len(x), self.axis_name)
        return ops.dropout(x, keys, self.rate)


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """Creates and applies the layers that the config selects, inside a compact Flax method.

    A model factory that has a parameter named `layers` receives one. A model written with it
    follows `model.algebra`, `model.width`, `model.init`, `model.norm` and `train.precision`.
    Widths count real channels. Convolutions and pooling take their number of spatial axes from
    their input.

    Attributes:
        algebra_spec: The algebra of the hidden layers, with its pixel encoder and initializers.
        init: The value of `model.init`.
        width: The factor on the width of every hidden layer.
        dtype: The type that the layers compute in. Parameters stay float32.
        norm: The value of `model.norm`.
        pool_first: Whether `downsample` pools before it normalizes.
        standardize: The function that `encode` applies to the pixels first.
        axis_name: The mapped axis that a training batch is split over, if there is one.
        vectors: The value of `data.vectors`: whether every three input channels are a 3-D vector.

    Example:
        >>> import flax.linen, jax, qcnn_jax
        >>> class Net(flax.linen.Module):
        ...     layers: LayerFactory
        ...     num_classes: int
        ...
        ...     @flax.linen.compact
        ...     def __call__(self, images, train=False):
        ...         x = self.layers.conv(self.layers.encode(images), 16, 3)
        ...         x = flax.linen.relu(self.layers.normalize(x, train))
        ...         return self.layers.logits(x.mean((1, 2)), self.num_classes)
        >>> model = Net(LayerFactory.from_config(qcnn_jax.base_config()), num_classes=5)
        >>> images = jax.numpy.ones((2, 8, 8, 3))
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), images)[0].shape
        (2, 5)
    """

    algebra_spec: AlgebraSpec
    init: str = "he"
    width: float = 1.0
    dtype: Dtype = jnp.float32
    norm: str = "none"
    pool_first: bool = False
    standardize: Callable[[Array], Array] = lambda images: images
    axis_name: str | None = None
    vectors: bool = False

    @classmethod
    def from_config(cls, config: ConfigDict, axis_name: str | None = None) -> Self:
        """Creates the factory that a run of `config` uses.

        Args:
            config: The settings of a run.
            axis_name: The mapped axis that a training batch is split over, if there is one.

        Returns:
            The factory.
        """
        model = config.model
        return cls(
            algebra_spec=get_algebra_spec(model),
            init=model.init,
            width=model.width,
            dtype=get_choice(PRECISIONS, config.train.precision, "train.precision"),
            norm=model.norm,
            pool_first=model.pool_first,
            standardize=_create_standardizer(config),
            axis_name=axis_name,
            vectors=config.data.vectors,
        )

    @property
    def real(self) -> Self:
        """The same factory in the real algebra."""
        return dataclasses.replace(self, algebra_spec=REAL_SPEC)

    def encode(self, images: Array) -> Array:
        """Applies `standardize`, and encodes every channel in features of the algebra.

        With `vectors`, and a feature size that is a multiple of 4, each vector becomes a pure
        quaternion. Otherwise 1, 3 or 4 channels take the algebra's pixel encoding. Any other
        channels keep their order, and zeros fill the last feature.

        Args:
            images: The model's input, (batch, *space, channels).

        Returns:
            (batch, *space, channels'), where channels' is a multiple of the feature size.
        """
        return self._encode_channels(self.standardize(images).astype(self.dtype))

    def _encode_channels(self, x: Array) -> Array:
        *shape, channels = x.shape
        size = self.algebra_spec.algebra.size
        if self.vectors and size % 4 == 0:
            x = ops.encode_pixels(x.reshape(*shape, channels // 3, 3))
            return ops.group_pixels(x.reshape(*shape, channels // 3 * 4), size)
        return self.algebra_spec.encode(x) if channels in (1, 3, 4) else ops.group_pixels(x, size)

    def conv(self, x: Array, width: int, kernel_size: int | Sequence[int], **options: Any) -> Array:
        """Applies a hidden convolution. It has no bias if `normalize` would cancel it.

        Args:
            x: (batch, *space, channels).
            width: The output channels before scaling by `model.width`.
            kernel_size: One size for every spatial axis, or one for each.
            **options: Other arguments of `nn.Conv`, such as `strides`, `padding` or `name`.

        Returns:
            (batch, *space', `scale_channels(width)`).
        """
        options.setdefault("use_bias", not NORMS[self.norm].cancels_bias)
        return self.linear(nn.Conv, x, self.scale_channels(width), kernel_size, **options)

    def dense(self, x: Array, width: int, **options: Any) -> Array:
        """Applies a hidden dense layer.

        Args:
            x: (..., channels).
            width: The output channels before scaling by `model.width`.
            **options: Other arguments of `nn.Dense`, such as `use_bias` or `name`.

        Returns:
            (..., `scale_channels(width)`).
        """
        return self.linear(nn.Dense, x, self.scale_channels(width), **options)

    def normalize(self, x: Array, train: bool) -> Array:
        """Applies the normalization layer that `model.norm` selects, if any.

        Args:
            x: (..., channels).
            train: Whether to use the batch's statistics and update the running averages.

        Returns:
            An array of the same shape.
        """
        return NORMS[self.norm].create(train, self.dtype, self.axis_name)(x)

    def dropout(self, x: Array, rate: float, train: bool) -> Array:
        """Applies dropout to single channels. The mask does not depend on the device count.

        Args:
            x: (batch, ...).
            rate: The probability of zeroing a value.
            train: Whether dropout is active.

        Returns:
            An array of the same shape.
        """
        return Dropout(rate, self.axis_name)(x, train=train)

    def downsample(self, x: Array, train: bool) -> Array:
        """Applies `normalize`, max pooling of size 3 at stride 2, and ReLU.

        Args:
            x: (batch, *space, channels).
            train: As for `normalize`.

        Returns:
            (batch, *space', channels), with each spatial size halved and rounded up.
        """
        pool = functools.partial(ops.max_pool, size=3, strides=2, padding=1)
        x = self.normalize(pool(x), train) if self.pool_first else pool(self.normalize(x, train))
        return linen.relu(x)

    def logits(self, x: Array, count: int, *, real: bool = True, name: str = "head") -> Array:
        """Applies the output layer of a classifier, which `model.width` does not scale.

        Args:
            x: (..., channels).
            count: The number of outputs.
            real: Whether the layer is real. Otherwise it is in the algebra.
            name: The layer's name. `train.trainable` and `optimizer.head_rate_factor` use "head".

        Returns:
            (..., count) in float32.
        """
        head = self.real if real else self
        y = head.linear(nn.Dense, x, head.round_up_channels(count), name=name)
        return y[..., :count].astype(jnp.float32)

    def image_head(self, x: Array, channels: int, kernel_size: int) -> Array:
        """Applies an output convolution named "head", then inverts the pixel encoding.

        Args:
            x: (batch, *space, features).
            channels: The channels of the image.
            kernel_size: The size of the kernel on every spatial axis.

        Returns:
            (batch, *space, channels) in float32.
        """
        encoding = self._encode_channels(jnp.eye(channels, dtype=jnp.float32))
        decoding = (encoding / encoding.sum(1, keepdims=True)).T
        y = self.linear(nn.Conv, x, encoding.shape[1], kernel_size, name="head")
        return jnp.matmul(y.astype(jnp.float32), decoding, precision="highest")

    def linear(
        self,
        layer_type: Any,
        x: Array,
        features: int,
        kernel_size: int | Sequence[int] = (),
        **options: Any,
    ) -> Array:
        """Applies a linear layer in the algebra, without scaling its width.

        Args:
            layer_type: `nn.Dense`, `nn.Conv`, `nn.ConvTranspose` or a subclass.
            x: (..., channels).
            features: The output channels.
            kernel_size: For a convolution, one size for every spatial axis, or one for each.
            **options: Other arguments of `layer_type`. They take precedence over the factory's.

        Returns:
            (..., features).
        """
        if isinstance(kernel_size, int):
            if x.ndim < 3:
                raise ValueError(
                    f"A convolution needs an input (batch, *space, channels), got shape {x.shape}."
                )
            kernel_size = (kernel_size,) * (x.ndim - 2)
        init = self.algebra_spec.inits[self.init]
        defaults: dict[str, Any] = {"dtype": self.dtype, "algebra": self.algebra_spec.algebra}
        if kernel_size:
            defaults |= {"kernel_size": tuple(kernel_size), "kernel_init": init.conv}
        else:
            defaults["kernel_init"] = init.dense or init.conv
        if init.random_bias:
            limit = (math.prod(kernel_size) * x.shape[-1]) ** -0.5
            defaults["bias_init"] = functools.partial(
                jax.random.uniform, minval=-limit, maxval=limit
            )
        return layer_type(features, **defaults | options)(x)

    def scale_channels(self, width: int) -> int:
        """Scales a layer's width by `model.width`.

        Args:
            width: The channels before scaling.

        Returns:
            The scaled count, rounded up to suit the algebra and the normalization layer.
        """
        return self.round_up_channels(width * self.width, NORMS[self.norm].group_size)

    def round_up_channels(self, channels: float, multiple: int = 1) -> int:
        """Rounds a channel count up to complete features of the algebra.

        Args:
            channels: The count.
            multiple: Another number that must divide the result.

        Returns:
            The smallest such count that is at least `channels`.
        """
        multiple = math.lcm(self.algebra_spec.algebra.size, multiple)
        # Rounded first, or 100 * 0.28 = 28.000000000000004 would go up to the next multiple.
        return multiple * math.ceil(round(channels, 6) / multiple)


def _create_standardizer(config: ConfigDict) -> Callable[[Array], Array]:
    """Returns the map from `data.pixel_range` to mean 0 and variance 1. It expands grey to RGB."""
    name = "imagenet" if config.model.weights else config.model.standardize
    statistics = get_choice(PIXEL_STATISTICS, name, "model.standardize")
    if not statistics:
        return lambda images: images
    low, high = config.data.pixel_range
    mean, stddev = np.array(statistics, np.float32) * (high - low)

    def standardize(images: Array) -> Array:
        if images.shape[-1] not in (1, 3):
            raise ValueError(f"The statistics of {name} are for RGB images. Set data.channels=3.")
        shape = (1,) * (images.ndim - 1) + (3,)
        return (images - (low + mean).reshape(shape)) / stddev.reshape(shape)

    return standardize
