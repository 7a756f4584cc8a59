"""Layers that commute with the rotation `q -> r q r*` of every quaternion feature."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax.nn.algebras import Algebra
from qcnn_jax.nn.linear import Conv, Dense
from qcnn_jax.nn.normalization import RunningNorm
from qcnn_jax.ops import equivariant
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import Shape
from qcnn_jax.ops.quaternions import reshape_to_quaternions

# The first axis of a kernel separates the scalar part's weights from the vector part's.
EQUIVARIANT = Algebra(equivariant.EQUIVARIANT, 4, (2,), nn.initializers.lecun_normal(batch_axis=0))
PRODUCT_KERNEL_INIT = nn.initializers.variance_scaling(0.25, "fan_in", "normal", batch_axis=0)


def initialize_gate_kernel(key: Array, shape: Shape, dtype: Dtype = jnp.float32) -> Array:
    """Returns the kernel with which each feature's own scalar part is its gate."""
    return jnp.eye(shape[0], shape[1], dtype=dtype)


def _count_features(x: Array) -> int:
    return reshape_to_quaternions(x).shape[-2]


def _apply_with_params(
    module: nn.Module,
    function: Callable[..., Array],
    x: Array,
    kernel_shape: Shape,
    *,
    use_bias: bool = True,
) -> Array:
    """Returns `function(x, kernel, bias)`, with the parameters and the dtype of `module`."""
    kernel_init = module.kernel_init or module.algebra.kernel_init
    params = [module.param("kernel", kernel_init, kernel_shape, module.param_dtype)]
    if use_bias:
        params.append(module.param("bias", module.bias_init, kernel_shape[-1:], module.param_dtype))
    arrays = promote_dtype(promote_to_float(x), *params, dtype=module.dtype)
    return function(*arrays, precision=module.precision)


class _ScalarBias(nn.Module):
    """Restricts the bias of a linear layer to the scalar parts."""

    def _apply_affine(self, linear_map: Callable[..., Array], x: Array, shape: Shape) -> Array:
        return _apply_with_params(self, linear_map, x, (2, *shape), use_bias=self.use_bias)


class EquivariantDense(_ScalarBias, Dense):
    """A dense layer that commutes with rotations of its features.

    It maps `(..., 4I)` to `(..., 4O)` by `ops.equivariant_dense`. Its parameters are `kernel` of
    shape `(2, I, O)` and `bias` of shape `(O,)`. It has all the attributes of `Dense`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        use_bias: Whether to add a bias to the scalar parts.

    Examples:
        >>> layer = nn.EquivariantDense(12)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((5, 8)))
        >>> y.shape, variables["params"]["kernel"].shape
        ((5, 12), (2, 2, 3))
    """

    algebra: Algebra = EQUIVARIANT


class EquivariantConv(_ScalarBias, Conv):
    """A convolution that commutes with rotations of its features.

    It maps `(*batch, *spatial, 4I)` to `(*batch, *output_spatial, 4O)` by `ops.equivariant_conv`.
    Its parameters are `kernel` of shape `(2, *kernel_size, I / groups, O)` and `bias` of shape
    `(O,)`. It has all the attributes of `Conv`.

    Attributes:
        features: Number of real output channels, a multiple of 4.
        use_bias: Whether to add a bias to the scalar parts.

    Examples:
        >>> layer = nn.EquivariantConv(12, 5, strides=2)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 10, 8)))
        >>> y.shape, variables["params"]["kernel"].shape
        ((1, 5, 12), (2, 5, 2, 3))
    """

    algebra: Algebra = EQUIVARIANT


class EquivariantBatchNorm(RunningNorm):
    """Batch normalization that commutes with rotations, by `ops.equivariant_standardize`.

    Its statistics do not change when each example has its own rotation. For n features, `scale`
    has shape `(2, n)` and `bias` has shape `(n,)`. It has the attributes of
    `normalization.RunningNorm`.

    Attributes:
        use_running_average: Whether to use the running statistics instead of the batch's.
        use_bias: Whether to add a learned bias to the scalar parts.
    """

    @nn.compact
    def __call__(self, x: Array, use_running_average: bool | None = None) -> Array:
        """Normalizes `x`. With batch statistics, it updates the collection `"batch_stats"`.

        Args:
            x: Input of shape `(..., 4n)`.
            use_running_average: Replaces the attribute, if that is None.

        Returns:
            An array with the shape of `x`.
        """
        count = _count_features(x)
        initial_values = {"mean": np.zeros(count), "var": np.ones((2, count))}
        mean, variance = self._compute_statistics(
            x, equivariant.equivariant_moments, initial_values, use_running_average
        )
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, (2, count), self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (count,), self.param_dtype)
        y = equivariant.equivariant_standardize(
            x, mean, variance, scale, bias, epsilon=self.epsilon
        )
        return self._cast_output(y, x)


class HamiltonProduct(nn.Module):
    """Multiplies each feature by another, which supplies dot products and cross products.

    With two arguments it is `ops.multiply_features`, and has no parameters. With one, the right
    factor is `ops.equivariant_dense(x, kernel, bias)`, with `kernel` of shape `(2, n, n)` and
    `bias` of shape `(n,)`. The bias starts at 1, so the layer starts as `x` plus a quadratic term.

    Attributes:
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
        bias_init: Initializer of the bias.

    Examples:
        >>> one, i, j, k = jnp.eye(4)
        >>> nn.HamiltonProduct().apply({}, i, j).tolist()
        [0.0, 0.0, 0.0, 1.0]
    """

    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = PRODUCT_KERNEL_INIT
    bias_init: Initializer = nn.initializers.ones_init()

    @nn.compact
    def __call__(self, x: Array, y: Array | None = None) -> Array:
        """Applies the layer.

        Args:
            x: Left factors, of shape `(..., 4n)`.
            y: Right factors of the same shape, or None for a learned linear map of `x`.

        Returns:
            An array with the shape of `x`.
        """
        if y is None:
            count = _count_features(x)
            y = _apply_with_params(self, equivariant.equivariant_dense, x, (2, count, count))
        return equivariant.multiply_features(*promote_dtype(x, y, dtype=self.dtype))


class EquivariantGate(nn.Module):
    """The activation `ops.equivariant_gate`, which scales vectors by functions of invariants.

    For n features, its parameters are `kernel` of shape `(2n, n)` and `bias` of shape `(n,)`. By
    default, each feature's gate starts as its own scalar part.

    Attributes:
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
        bias_init: Initializer of the bias.
    """

    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = initialize_gate_kernel
    bias_init: Initializer = nn.initializers.zeros_init()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            An array with the shape of `x`.
        """
        count = _count_features(x)
        return _apply_with_params(self, equivariant.equivariant_gate, x, (2 * count, count))


class InvariantReadout(nn.Module):
    """Applies `ops.invariant_readout`. Any layers after it are invariant to rotations."""

    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            The scalar parts and then the norms of the vector parts, of shape `(..., 2n)`.
        """
        return equivariant.invariant_readout(x)


class VectorReadout(nn.Module):
    """Maps features to 3-D vectors that rotate with them, by `ops.vector_readout`.

    It maps `(..., 4I)` to `(..., 3O)`. Its parameter is `kernel`, of shape `(I, O)`.

    Attributes:
        features: Number of real output channels, a multiple of 3.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
    """

    features: int
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            An array of shape `(..., features)`.
        """
        if self.features < 1 or self.features % 3:
            raise ValueError(
                "VectorReadout counts features in real channels and needs a multiple of 3, got "
                f"{self.features}."
            )
        shape = _count_features(x), self.features // 3
        return _apply_with_params(self, equivariant.vector_readout, x, shape, use_bias=False)


class RotationReadout(nn.Module):
    """Maps features to the rotation from their coordinates to a fixed frame.

    It applies `ops.rotation_readout`. For n features, its parameter is `kernel`, of shape `(n, 2)`.

    Attributes:
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
    """

    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            Unit quaternions of shape `(..., 4)`.
        """
        shape = _count_features(x), 2
        return _apply_with_params(self, equivariant.rotation_readout, x, shape, use_bias=False)
