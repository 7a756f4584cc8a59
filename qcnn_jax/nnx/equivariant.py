"""NNX layers that commute with the rotation `q -> r q r*` of every quaternion feature."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax.nn.equivariant import EQUIVARIANT, PRODUCT_KERNEL_INIT, initialize_gate_kernel
from qcnn_jax.nnx.layer import Layer
from qcnn_jax.nnx.linear import Conv, Linear, LinearLayer
from qcnn_jax.nnx.normalization import RunningNorm
from qcnn_jax.ops import equivariant
from qcnn_jax.ops.convolution.geometry import Shape

_READOUT_KERNEL_INIT = nnx.initializers.lecun_normal()


class _ScalarBias(LinearLayer):
    """Restricts the bias of a linear layer to the scalar parts."""

    _default_algebra = EQUIVARIANT

    def __call__(self, inputs: Array) -> Array:
        return self._apply_map(*self._promote_with_params(inputs))

    def _count_biases(self) -> int:
        return self.out_features // 4


class EquivariantLinear(_ScalarBias, Linear):
    """The NNX form of `nn.EquivariantDense`. It has the arguments of `Linear`.

    Examples:
        >>> layer = nnx.EquivariantLinear(8, 12, rngs=flax.nnx.Rngs(0))
        >>> layer.kernel.shape, layer.bias.shape
        ((2, 2, 3), (3,))
    """


class EquivariantConv(_ScalarBias, Conv):
    """The NNX form of `nn.EquivariantConv`. It has the arguments of `Conv`."""


class EquivariantBatchNorm(RunningNorm):
    """The NNX form of `nn.EquivariantBatchNorm`. It has the arguments of `RunningNorm`."""

    def _create_statistics(self, count: int) -> Mapping[str, np.ndarray]:
        return {"mean": np.zeros(count), "var": np.ones((2, count))}

    def _get_param_shapes(self, count: int) -> Mapping[str, Shape]:
        return {"scale": (2, count), "bias": (count,)}

    def _compute_moments(self, x: Array) -> tuple[Array, ...]:
        return equivariant.equivariant_moments(x, self.axis_name)

    def _normalize(self, x: Array, mean: Array, variance: Array) -> Array:
        scale, bias = self._get_params()
        return equivariant.equivariant_standardize(
            x, mean, variance, scale, bias, epsilon=self.epsilon
        )


class HamiltonProduct(Layer):
    """The NNX form of `nn.HamiltonProduct`, which multiplies each feature by another.

    Args:
        num_features: Number of real channels, for a layer whose right factor is a learned linear
            map of its one input. Without it, the layer has no parameters and takes two inputs.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
        bias_init: Initializer of the bias.
        rngs: Supplies the keys of the initializers. `num_features` requires it.
    """

    def __init__(
        self,
        num_features: int | None = None,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = PRODUCT_KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.ones,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features = num_features
        self.dtype = dtype
        self.precision = precision
        if num_features is None:
            return
        if rngs is None:
            raise ValueError(f"HamiltonProduct with num_features={num_features} requires rngs.")
        (count,) = self._count_features(4, num_features=num_features)
        specs = {"kernel": (kernel_init, (2, count, count)), "bias": (bias_init, (count,))}
        self._create_params(num_features, specs, dtype, param_dtype, rngs)

    def __call__(self, x: Array, y: Array | None = None) -> Array:
        """Applies the layer.

        Args:
            x: Left factors, of shape `(..., 4n)`.
            y: Right factors of the same shape, for a layer without `num_features`.

        Returns:
            An array with the shape of `x`.
        """
        if (y is None) == (self.num_features is None):
            raise ValueError(
                "HamiltonProduct takes one input with num_features, and two without. Got "
                f"{1 if y is None else 2} with num_features={self.num_features}."
            )
        if y is None:
            y = equivariant.equivariant_dense(
                *self._promote_with_params(x), precision=self.precision
            )
        return equivariant.multiply_features(*promote_dtype(x, y, dtype=self.dtype))


class EquivariantGate(Layer):
    """The NNX form of `nn.EquivariantGate`, which scales vectors by functions of invariants.

    Args:
        num_features: Number of real channels, a multiple of 4.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
        bias_init: Initializer of the bias.
        rngs: Supplies the keys of the initializers.
    """

    def __init__(
        self,
        num_features: int,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = initialize_gate_kernel,
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = num_features
        self.precision = precision
        (count,) = self._count_features(4, num_features=num_features)
        specs = {"kernel": (kernel_init, (2 * count, count)), "bias": (bias_init, (count,))}
        self._create_params(num_features, specs, dtype, param_dtype, rngs)

    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., num_features)`.

        Returns:
            An array with the shape of `x`.
        """
        return equivariant.equivariant_gate(*self._promote_with_params(x), precision=self.precision)


class InvariantReadout(nnx.Module):
    """The NNX form of `nn.InvariantReadout`. It has no arguments or parameters."""

    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            The scalar parts and then the norms of the vector parts, of shape `(..., 2n)`.
        """
        return equivariant.invariant_readout(x)


class VectorReadout(Layer):
    """The NNX form of `nn.VectorReadout`, which maps features to 3-D vectors.

    Args:
        in_features: Number of real input channels, a multiple of 4.
        out_features: Number of real output channels, a multiple of 3.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.
        kernel_init: Initializer of the kernel.
        rngs: Supplies the key of the initializer.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = _READOUT_KERNEL_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = in_features
        self.precision = precision
        shape = (
            *self._count_features(4, in_features=in_features),
            *self._count_features(3, out_features=out_features),
        )
        self._create_params(in_features, {"kernel": (kernel_init, shape)}, dtype, param_dtype, rngs)

    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., in_features)`.

        Returns:
            An array of shape `(..., out_features)`.
        """
        return equivariant.vector_readout(*self._promote_with_params(x), precision=self.precision)


class RotationReadout(VectorReadout):
    """The NNX form of `nn.RotationReadout`, which maps features to a rotation.

    Args:
        in_features: Number of real input channels, a multiple of 4.
        rngs: Supplies the key of the initializer.
        **options: The other keyword arguments of `VectorReadout`.
    """

    def __init__(self, in_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(in_features, 6, rngs=rngs, **options)

    def __call__(self, x: Array) -> Array:
        """Applies the layer.

        Args:
            x: Input of shape `(..., in_features)`.

        Returns:
            Unit quaternions of shape `(..., 4)`.
        """
        return equivariant.rotation_readout(*self._promote_with_params(x), precision=self.precision)
