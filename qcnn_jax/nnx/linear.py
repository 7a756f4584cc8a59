"""Linear, convolutional and transposed NNX layers for any algebra."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax.nn.algebras import HAMILTON, REAL, Algebra
from qcnn_jax.nnx.layer import Layer
from qcnn_jax.ops.affine import ConvMap, ConvTransposeMap, DenseMap, add_bias
from qcnn_jax.ops.convolution.geometry import Padding, PerAxis


class LinearLayer(Layer):
    """The base class of the linear layers. A subclass defines `_create_map`."""

    _default_algebra: ClassVar[Algebra] = REAL

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer | None = None,
        bias_init: Initializer = nnx.initializers.zeros,
        algebra: Algebra | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.precision = precision
        self.algebra = algebra or self._default_algebra
        linear_map = self._create_map()
        counts = self._count_features(
            self.algebra.size, linear_map.groups, in_features=in_features, out_features=out_features
        )
        specs = self.algebra.get_weight_specs(linear_map.get_weight_shape(*counts), kernel_init)
        bias_spec = (bias_init, (self._count_biases(),)) if use_bias else None
        self._create_params(in_features, {**specs, "bias": bias_spec}, dtype, param_dtype, rngs)

    def __call__(self, inputs: Array) -> Array:
        """Applies the layer.

        Args:
            inputs: An array whose last axis has `in_features` channels.

        Returns:
            An array whose last axis has `out_features` channels.
        """
        x, *weights, bias = self._promote_with_params(inputs)
        return add_bias(self._apply_map(x, *weights), bias)

    def _apply_map(self, x: Array, *weights: Array) -> Array:
        return self._create_map().apply(self.algebra.product, x, *weights, precision=self.precision)

    def _count_biases(self) -> int:
        return self.out_features

    def _create_map(self) -> DenseMap:
        raise NotImplementedError


class Linear(LinearLayer):
    """The NNX form of `nn.Dense`. In the default algebra it matches `flax.nnx.Linear`.

    Args:
        in_features: Number of real input channels, a multiple of the algebra's size.
        out_features: Number of real output channels, a multiple of the algebra's size.
        use_bias: Whether to add a bias to each real output channel.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel. The default is the algebra's.
        bias_init: Initializer of the bias.
        algebra: The product of a weight and a feature. The default is the class's.
        rngs: Supplies the keys of the initializers.
    """

    def _create_map(self) -> DenseMap:
        return DenseMap()


class Conv(LinearLayer):
    """The NNX form of `nn.Conv`. In the default algebra it matches `flax.nnx.Conv`.

    Args:
        in_features: Number of real input channels.
        out_features: Number of real output channels.
        kernel_size: One size per spatial axis. An integer means one spatial axis.
        strides: Step between windows, once or per axis.
        padding: Any padding of `ops.conv`, `"CIRCULAR"`, `"REFLECT"` or, in 1-D, `"CAUSAL"`.
        input_dilation: Step between the elements of the input, with zeros inserted between them.
        kernel_dilation: Step between the taps of the kernel, once or per axis.
        feature_group_count: Number of groups of whole features that are convolved separately.
        rngs: Supplies the keys of the initializers.
        **options: The other keyword arguments of `Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: PerAxis | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: PerAxis | None = 1,
        kernel_dilation: PerAxis | None = 1,
        feature_group_count: int = 1,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.kernel_size = (
            tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,)
        )
        self.strides = strides
        self.padding = padding
        self.input_dilation = input_dilation
        self.kernel_dilation = kernel_dilation
        self.feature_group_count = feature_group_count
        super().__init__(in_features, out_features, rngs=rngs, **options)

    def _create_map(self) -> DenseMap:
        return ConvMap.from_layer(self)


class ConvTranspose(Conv):
    """The NNX form of `nn.ConvTranspose`. In the default algebra it is `flax.nnx.ConvTranspose`.

    Args:
        in_features: Number of real input channels.
        out_features: Number of real output channels.
        kernel_size: One size per spatial axis. An integer means one spatial axis.
        strides: Upsampling factor, once or per axis.
        transpose_kernel: Whether the layer is the adjoint of the `Conv` with the same weights.
        rngs: Supplies the keys of the initializers.
        **options: The other keyword arguments of `Conv`, except `input_dilation`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: PerAxis | None = None,
        *,
        transpose_kernel: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.transpose_kernel = transpose_kernel
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **options)

    def _create_map(self) -> DenseMap:
        return ConvTransposeMap.from_layer(self, transpose_kernel=self.transpose_kernel)


class QuaternionLinear(Linear):
    """A `Linear` layer of Hamilton products `w x`: the NNX form of `nn.QuaternionDense`.

    Examples:
        >>> layer = nnx.QuaternionLinear(8, 12, rngs=flax.nnx.Rngs(0))
        >>> layer(jnp.ones((5, 8))).shape, layer.kernel.shape
        ((5, 12), (4, 2, 3))
    """

    _default_algebra = HAMILTON


class QuaternionConv(Conv):
    """A `Conv` layer of Hamilton products `w x`: the NNX form of `nn.QuaternionConv`.

    Examples:
        >>> layer = nnx.QuaternionConv(8, 12, (1, 1), rngs=flax.nnx.Rngs(0))
        >>> layer.kernel.shape
        (4, 1, 1, 2, 3)
    """

    _default_algebra = HAMILTON


class QuaternionConvTranspose(ConvTranspose):
    """A `ConvTranspose` of Hamilton products: the NNX form of `nn.QuaternionConvTranspose`."""

    _default_algebra = HAMILTON
