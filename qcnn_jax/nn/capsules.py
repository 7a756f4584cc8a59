"""Capsule layers. Capsules have the shape (batch, count, size), so routed layers can be stacked."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax import ops
from qcnn_jax.nn.linear import Conv
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.sharding import reshape_batch


class PrimaryCapsules(Conv):
    """A convolution whose outputs are squashed into capsules (Sabour, Frosst and Hinton, 2017).

    It has all the attributes of `Conv`, including `algebra`.

    Attributes:
        features: Number of real output channels at each position, a multiple of `size`.
        size: Number of adjacent channels per capsule.
        activation: Applied before `ops.squash`, if given.
    """

    size: int = 8
    activation: Callable[[Array], Array] | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Computes the capsules.

        Args:
            x: Input of shape `(batch, *spatial, channels)`.

        Returns:
            Capsules of shape `(batch, count, size)`, with `features / size` per output position.
        """
        if self.size < 1 or self.features % self.size:
            raise ValueError(
                f"features must be a multiple of the capsule size {self.size}, got {self.features}."
            )
        y = super().__call__(x)
        y = self.activation(y) if self.activation else y
        count = math.prod(y.shape[1:]) // self.size
        return ops.squash(reshape_batch(y, (len(y), count, self.size)))


class RoutedCapsules(nn.Module):
    """A fully connected capsule layer, computed by `ops.dynamic_routing`.

    For I input capsules of size K, the parameter `kernel` has shape `(I, count, size, K)`.

    Attributes:
        count: Number of output capsules.
        size: Size of each output capsule.
        iterations: Number of routing iterations.
        use_bias: Whether to add a bias of shape `(count, size)` before each squash.
        detach: Whether the gradient treats the couplings as constants.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel. The default is normal with standard deviation
            `count / sqrt(I size)`, at which the outputs neither saturate nor vanish.
        bias_init: Initializer of the bias.

    Examples:
        >>> layer = nn.RoutedCapsules(count=10, size=16)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 6, 8)))
        >>> y.shape
        (2, 10, 16)
    """

    count: int
    size: int = 16
    iterations: int = 3
    use_bias: bool = False
    detach: bool = False
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros_init()

    @nn.compact
    def __call__(self, u: Array) -> Array:
        """Routes the input capsules.

        Args:
            u: Capsules of shape `(batch, I, K)`.

        Returns:
            Capsules of shape `(batch, count, size)`.
        """
        *_, input_count, input_size = u.shape
        # Couplings start at 1 / count, so this makes each sum of votes as long as an input.
        stddev = self.count / math.sqrt(input_count * self.size)
        kernel_init = self.kernel_init or nn.initializers.normal(stddev)
        kernel_shape = (input_count, self.count, self.size, input_size)
        kernel = self.param("kernel", kernel_init, kernel_shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.count, self.size), self.param_dtype)
        u, kernel, bias = promote_dtype(promote_to_float(u), kernel, bias, dtype=self.dtype)
        return ops.dynamic_routing(
            u,
            kernel,
            iterations=self.iterations,
            bias=bias,
            detach=self.detach,
            precision=self.precision,
        )


class CapsuleDecoder(nn.Module):
    """Reconstructs an image from one capsule per example (Sabour, Frosst and Hinton, 2017).

    It applies `ops.mask_capsules`, dense layers with ReLU, and a dense layer with a sigmoid.

    Attributes:
        shape: Shape of one image.
        hidden: Widths of the hidden layers.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        kernel_init: Initializer of every kernel.
    """

    shape: Sequence[int]
    hidden: Sequence[int] = (512, 1024)
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.glorot_uniform()

    @nn.compact
    def __call__(self, capsules: Array, labels: Array | None = None) -> Array:
        """Decodes one capsule of each example.

        Args:
            capsules: Class capsules of shape `(batch, count, size)`.
            labels: Indices of the capsules to decode, of shape `(batch,)`. The default is the
                longest capsule.

        Returns:
            Images of shape `(batch, *shape)`, with values from 0 to 1.
        """
        dense = functools.partial(
            nn.Dense, dtype=self.dtype, param_dtype=self.param_dtype, kernel_init=self.kernel_init
        )
        x = ops.mask_capsules(capsules, labels).reshape(len(capsules), -1)
        for index, width in enumerate(self.hidden):
            x = nn.relu(dense(width, name=f"dense{index}")(x))
        pixels = dense(math.prod(self.shape), name="pixels")(x)
        return nn.sigmoid(pixels).reshape(-1, *self.shape)
