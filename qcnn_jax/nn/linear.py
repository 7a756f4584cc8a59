"""Dense, convolutional and transposed layers for any algebra, and their named subclasses."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax.nn.algebras import GREY_AXIS, HAMILTON, REAL, ROTATION, Algebra, phm
from qcnn_jax.ops.affine import ConvMap, ConvTransposeMap, DenseMap, add_bias, count_features
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import Padding, PerAxis, Shape


class _Linear(nn.Module):
    """The parameters of a linear layer."""

    features: int

    def _apply_map(self, linear_map: DenseMap, x: Array) -> Array:
        """Validates the widths, and applies `linear_map` in the layer's algebra."""
        channels = {"features": self.features, "input channels": x.shape[-1]}
        out_features, in_features = count_features(
            type(self).__name__, channels, self.algebra.size, linear_map.groups
        )
        shape = linear_map.get_weight_shape(in_features, out_features)
        return self._apply_affine(
            functools.partial(linear_map.apply, self.algebra.product), x, shape
        )

    def _apply_affine(self, linear_map: Callable[..., Array], x: Array, shape: Shape) -> Array:
        """Applies `linear_map` with weights for connections of `shape`, and adds the bias."""
        specs = self.algebra.get_weight_specs(shape, self.kernel_init)
        weights = [self._get_param(name, *spec) for name, spec in specs.items()]
        bias = self._get_param("bias", self.bias_init, (self.features,)) if self.use_bias else None
        x, bias, *weights = promote_dtype(promote_to_float(x), bias, *weights, dtype=self.dtype)
        return add_bias(linear_map(x, *weights, precision=self.precision), bias)

    def _get_param(self, name: str, init: Initializer, shape: Shape) -> Array:
        # Flax traces the initializer on every call, only to check the shape. Zeros trace faster.
        init = nn.initializers.zeros if self.has_variable("params", name) else init
        return self.param(name, init, shape, self.param_dtype)


class Dense(_Linear):
    """A dense layer in any algebra. In the default algebra it matches `flax.linen.Dense`.

    With features of n channels, it maps `(..., n I)` to `(..., n O)`. Its parameters are `kernel`,
    whose shape ends in `(I, O)`, any extra weights of the algebra, and `bias`.

    Attributes:
        features: Number of real output channels, a multiple of n.
        use_bias: Whether to add a bias to each real output channel.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel. The default is the algebra's.
        bias_init: Initializer of the bias.
        algebra: The product of a weight and a feature.

    Examples:
        >>> layer = nn.Dense(6, algebra=nn.algebras.GREY_AXIS)
        >>> layer.init(jax.random.key(0), jnp.ones((1, 9)))["params"]["kernel"].shape
        (2, 3, 2)
    """

    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros_init()
    algebra: Algebra = REAL

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., channels)`.

        Returns:
            An array of shape `(..., features)`.
        """
        return self._apply_map(DenseMap(), x)


class _Convolution(_Linear):
    """The fields of both convolutions. A subclass defines `_create_map`."""

    kernel_size: int | Sequence[int]
    strides: PerAxis | None = 1
    padding: Padding = "SAME"
    input_dilation: PerAxis | None = 1
    kernel_dilation: PerAxis | None = 1
    feature_group_count: int = 1
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros_init()
    algebra: Algebra = REAL

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(*batch, *spatial, channels)`, with any number of batch axes.

        Returns:
            An array of shape `(*batch, *output_spatial, features)`.
        """
        return self._apply_map(self._create_map(), x)


class Conv(_Convolution):
    """A convolution in any algebra. In the default algebra it matches `flax.linen.Conv`.

    With features of n channels, it maps `(*batch, *spatial, n I)` to
    `(*batch, *output_spatial, n O)`. Its parameters are `kernel`, whose shape ends in
    `(*kernel_size, I / feature_group_count, O)`, any extra weights of the algebra, and `bias`.

    Attributes:
        features: Number of real output channels, a multiple of n.
        kernel_size: One size per spatial axis. An integer means one spatial axis.
        strides: Step between windows, once or per axis.
        padding: Any padding of `ops.conv`, `"CIRCULAR"`, `"REFLECT"` or, in 1-D, `"CAUSAL"`.
        input_dilation: Step between the elements of the input, with zeros inserted between them.
        kernel_dilation: Step between the taps of the kernel, once or per axis.
        feature_group_count: Number of groups of whole features that are convolved separately.
        use_bias: Whether to add a bias to each real output channel.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel. The default is the algebra's.
        bias_init: Initializer of the bias.
        algebra: The product of a weight and a feature.

    Examples:
        >>> layer = nn.Conv(8, 3, padding="CAUSAL", algebra=nn.algebras.HAMILTON)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 10, 4)))
        >>> y.shape
        (1, 10, 8)
    """

    def _create_map(self) -> ConvMap:
        return ConvMap.from_layer(self)


class ConvTranspose(_Convolution):
    """A transposed convolution in any algebra, with the padding of `flax.linen.ConvTranspose`.

    Its shapes and parameters are those of `Conv`. So are the attributes that are not listed here.

    Attributes:
        strides: Upsampling factor, once or per axis.
        padding: Any padding of `ops.conv_transpose`, or `"CIRCULAR"`.
        input_dilation: Must be 1, because `strides` dilates the input.
        transpose_kernel: Whether the layer is the adjoint of the `Conv` that has the same weights,
            strides, dilation, groups and named padding. The kernel's shape then ends in
            `(*kernel_size, O / feature_group_count, I)`.

    Examples:
        >>> layer = nn.ConvTranspose(6, (3, 3), strides=2, transpose_kernel=True)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 5, 5, 2)))
        >>> y.shape, variables["params"]["kernel"].shape
        ((1, 10, 10, 6), (3, 3, 6, 2))
    """

    transpose_kernel: bool = False

    def _create_map(self) -> ConvMap:
        return ConvTransposeMap.from_layer(self, transpose_kernel=self.transpose_kernel)


class _PHMMixin:
    """Sets the layer's `algebra` from its field `n`."""

    n: int

    def __post_init__(self) -> None:
        self.algebra = phm(self.n)
        super().__post_init__()  # type: ignore[misc]


class QuaternionDense(Dense):
    """A dense layer of Hamilton products `w x`.

    It maps `(..., 4I)` to `(..., 4O)` by `ops.quaternion_dense`. Its parameters are `kernel` of
    shape `(4, I, O)` and `bias`. It has all the attributes of `Dense`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        algebra: `algebras.HAMILTON` by default.

    Examples:
        >>> layer = nn.QuaternionDense(12)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((5, 8)))
        >>> y.shape, variables["params"]["kernel"].shape
        ((5, 12), (4, 2, 3))
    """

    algebra: Algebra = HAMILTON


class QuaternionConv(Conv):
    """A convolution of Hamilton products `w x`.

    It maps `(*batch, *spatial, 4I)` to `(*batch, *output_spatial, 4O)` by `ops.quaternion_conv`.
    Its parameters are `kernel` of shape `(4, *kernel_size, I / groups, O)` and `bias`. It has all
    the attributes of `Conv`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        algebra: `algebras.HAMILTON` by default.

    Examples:
        >>> layer = nn.QuaternionConv(12, (3, 3))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 6, 6, 8)))
        >>> y.shape, variables["params"]["kernel"].shape
        ((1, 6, 6, 12), (4, 3, 3, 2, 3))
    """

    algebra: Algebra = HAMILTON


class QuaternionConvTranspose(ConvTranspose):
    """A transposed convolution of Hamilton products `w x`.

    It maps `(*batch, *spatial, 4I)` to `(*batch, *output_spatial, 4O)` by
    `ops.quaternion_conv_transpose`. Its parameters are `kernel` of shape
    `(4, *kernel_size, I / groups, O)` and `bias`. It has all the attributes of `ConvTranspose`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        algebra: `algebras.HAMILTON` by default.
    """

    algebra: Algebra = HAMILTON


class RotationDense(Dense):
    """A dense layer of scaled rotations `scale w x w* / |w|²`.

    It maps `(..., 4I)` to `(..., 4O)` by `ops.rotation_dense`. Its parameters are `kernel` of shape
    `(4, I, O)`, `scale` of shape `kernel.shape[1:]`, and `bias`. It has all the attributes of
    `Dense`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        algebra: `algebras.ROTATION` by default.
    """

    algebra: Algebra = ROTATION


class RotationConv(Conv):
    """A convolution of scaled rotations `scale w x w* / |w|²`.

    It maps `(*batch, *spatial, 4I)` to `(*batch, *output_spatial, 4O)` by `ops.rotation_conv`. Its
    parameters are `kernel` of shape `(4, *kernel_size, I / groups, O)`, `scale` of shape
    `kernel.shape[1:]`, and `bias`. It has all the attributes of `Conv`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        algebra: `algebras.ROTATION` by default.
    """

    algebra: Algebra = ROTATION


class RotationConvTranspose(ConvTranspose):
    """A transposed convolution of scaled rotations `scale w x w* / |w|²`.

    It maps `(*batch, *spatial, 4I)` to `(*batch, *output_spatial, 4O)` by
    `ops.rotation_conv_transpose`. Its parameters are `kernel` of shape
    `(4, *kernel_size, I / groups, O)`, `scale` of shape `kernel.shape[1:]`, and `bias`. It has all
    the attributes of `ConvTranspose`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        algebra: `algebras.ROTATION` by default.
    """

    algebra: Algebra = ROTATION


class GreyAxisDense(Dense):
    """A dense layer of scaled RGB rotations about (1, 1, 1) (Zhu et al., 2018).

    It maps `(..., 3I)` to `(..., 3O)` by `ops.grey_axis_dense`. Its parameters are `kernel` of
    shape `(2, I, O)` and `bias`. It has all the attributes of `Dense`.

    Attributes:
        features: Number of real output channels, a multiple of 3.
        algebra: `algebras.GREY_AXIS` by default.
    """

    algebra: Algebra = GREY_AXIS


class GreyAxisConv(Conv):
    """A convolution of scaled RGB rotations about (1, 1, 1) (Zhu et al., 2018).

    It maps `(*batch, *spatial, 3I)` to `(*batch, *output_spatial, 3O)` by `ops.grey_axis_conv`. Its
    parameters are `kernel` of shape `(2, *kernel_size, I / groups, O)` and `bias`. It has all the
    attributes of `Conv`.

    Attributes:
        features: Number of real output channels, a multiple of 3.
        algebra: `algebras.GREY_AXIS` by default.
    """

    algebra: Algebra = GREY_AXIS


class GreyAxisConvTranspose(ConvTranspose):
    """A transposed convolution of scaled RGB rotations about (1, 1, 1) (Zhu et al., 2018).

    It maps `(*batch, *spatial, 3I)` to `(*batch, *output_spatial, 3O)` by
    `ops.grey_axis_conv_transpose`. Its parameters are `kernel` of shape
    `(2, *kernel_size, I / groups, O)` and `bias`. It has all the attributes of `ConvTranspose`.

    Attributes:
        features: Number of real output channels, a multiple of 3.
        algebra: `algebras.GREY_AXIS` by default.
    """

    algebra: Algebra = GREY_AXIS


class PHMDense(_PHMMixin, Dense):
    """A dense layer of products in a learned algebra (Zhang et al., 2021).

    It maps `(..., n I)` to `(..., n O)` by `ops.phm_dense`. Its parameters are `kernel` of shape
    `(n, I, O)`, `rule` of shape `(n, n, n)`, and `bias`. It has all the attributes of `Dense`.

    Attributes:
        features: Number of real output channels, a multiple of n.
        n: Number of channels per feature. It determines `algebra`.
    """

    n: int = 4


class PHMConv(_PHMMixin, Conv):
    """A convolution of products in a learned algebra (Zhang et al., 2021).

    It maps `(*batch, *spatial, n I)` to `(*batch, *output_spatial, n O)` by `ops.phm_conv`. Its
    parameters are `kernel` of shape `(n, *kernel_size, I / groups, O)`, `rule` of shape
    `(n, n, n)`, and `bias`. It has all the attributes of `Conv`.

    Attributes:
        features: Number of real output channels, a multiple of n.
        n: Number of channels per feature. It determines `algebra`.
    """

    n: int = 4


class PHMConvTranspose(_PHMMixin, ConvTranspose):
    """A transposed convolution of products in a learned algebra (Zhang et al., 2021).

    It maps `(*batch, *spatial, n I)` to `(*batch, *output_spatial, n O)` by
    `ops.phm_conv_transpose`. Its parameters are `kernel` of shape
    `(n, *kernel_size, I / groups, O)`, `rule` of shape `(n, n, n)`, and `bias`. It has all the
    attributes of `ConvTranspose`.

    Attributes:
        features: Number of real output channels, a multiple of n.
        n: Number of channels per feature. It determines `algebra`.
    """

    n: int = 4
