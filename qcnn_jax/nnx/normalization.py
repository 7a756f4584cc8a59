"""NNX layers that normalize whole features."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax.nn.algebras import HAMILTON, REAL, Algebra
from qcnn_jax.nnx.layer import Layer
from qcnn_jax.ops import normalization
from qcnn_jax.ops.affine import add_bias
from qcnn_jax.ops.convolution.geometry import Shape
from qcnn_jax.ops.normalization import Axes, scale_features


class RunningNorm(Layer):
    """The base class of the batch normalization layers, which keeps their running statistics.

    Args:
        num_features: Number of real channels, a multiple of 4.
        use_running_average: Whether to use the running statistics instead of the batch's. `train()`
            and `eval()` set it.
        momentum: Decay rate of the running statistics.
        epsilon: Added to the variance.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_bias: Whether to add a learned bias.
        use_scale: Whether to multiply by a learned scale.
        bias_init: Initializer of the bias.
        scale_init: Initializer of the scale.
        axis_name: A mapped axis that the batch statistics also span.
        rngs: Supplies the keys of the initializers.
    """

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = num_features
        self.use_running_average = use_running_average
        self.momentum = momentum
        self.epsilon = epsilon
        self.axis_name = axis_name
        (count,) = self._count_features(4, num_features=num_features)
        statistics = self._create_statistics(count)
        self._statistic_names = tuple(statistics)
        for name, value in statistics.items():
            setattr(self, name, nnx.BatchStat(jnp.asarray(value, jnp.float32)))
        inits = {"scale": scale_init, "shear": nnx.initializers.zeros, "bias": bias_init}
        specs = {
            name: (inits[name], shape) if (use_bias if name == "bias" else use_scale) else None
            for name, shape in self._get_param_shapes(count).items()
        }
        self._create_params(num_features, specs, dtype, param_dtype, rngs)

    def __call__(self, x: Array, use_running_average: bool | None = None) -> Array:
        """Normalizes `x`. With batch statistics, it updates the running ones.

        Args:
            x: Input of shape `(..., num_features)`.
            use_running_average: Replaces the attribute.

        Returns:
            An array with the shape of `x`.
        """
        dtype = self._get_dtype(x)
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                f"{type(self).__name__} needs use_running_average in its constructor or its call, "
                "or from train() or eval()."
            )
        averages = [getattr(self, name) for name in self._statistic_names]
        if use_running_average:
            moments = tuple(average[...] for average in averages)
        else:
            moments = self._compute_moments(x)
            for average, moment in zip(averages, lax.stop_gradient(moments), strict=True):
                average[...] = normalization.update_running_average(
                    average[...], moment, self.momentum
                )
        return self._normalize(x, *moments).astype(dtype)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Sets the mode, for `flax.nnx.view`.

        Args:
            use_running_average: Whether to use the running statistics. None changes nothing.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _create_statistics(self, count: int) -> Mapping[str, np.ndarray]:
        """Returns the initial statistics of `count` features, in the order of the moments."""
        raise NotImplementedError

    def _get_param_shapes(self, count: int) -> Mapping[str, Shape]:
        raise NotImplementedError

    def _compute_moments(self, x: Array) -> tuple[Array, ...]:
        raise NotImplementedError

    def _normalize(self, x: Array, mean: Array, variance: Array) -> Array:
        raise NotImplementedError


class QuaternionBatchNorm(RunningNorm):
    """The NNX form of `nn.QuaternionBatchNorm`, over every axis but the last.

    Args:
        num_features: Number of real channels, a multiple of 4.
        whiten: If true, the layer applies `ops.whiten` with a learned symmetric 4x4 scale for each
            quaternion. If false, it applies `ops.standardize` and one scale for each quaternion.
        rngs: Supplies the keys of the initializers.
        **options: The other keyword arguments of `normalization.RunningNorm`.

    Examples:
        >>> layer = nnx.QuaternionBatchNorm(8, rngs=flax.nnx.Rngs(0))
        >>> layer.eval()
        >>> layer.use_running_average, layer.covariance.shape
        (True, (2, 4, 4))
    """

    def __init__(
        self, num_features: int, *, whiten: bool = True, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.whiten = whiten
        super().__init__(num_features, rngs=rngs, **options)

    def _create_statistics(self, count: int) -> Mapping[str, np.ndarray]:
        return normalization.create_quaternion_statistics(count, whiten=self.whiten)

    def _get_param_shapes(self, count: int) -> Mapping[str, Shape]:
        if self.whiten:
            return {"scale": (4 * count,), "shear": (6 * count,), "bias": (4 * count,)}
        return {"scale": (count,), "bias": (4 * count,)}

    def _compute_moments(self, x: Array) -> tuple[Array, ...]:
        if self.whiten:
            return normalization.quaternion_moments(x, self.axis_name)
        return normalization.shared_moments(x, self.axis_name)

    def _normalize(self, x: Array, mean: Array, variance: Array) -> Array:
        scale, *shear, bias = self._get_params()
        if self.whiten:
            matrix = None if scale is None else normalization.build_symmetric_scale(scale, *shear)
            y = normalization.whiten(x, mean, variance, matrix, epsilon=self.epsilon)
        else:
            y = normalization.standardize(x, mean, variance, epsilon=self.epsilon)
            y = scale_features(y, scale)
        return add_bias(y, bias)


class RMSNorm(Layer):
    """The NNX form of `nn.RMSNorm`. In the default algebra it matches `flax.nnx.RMSNorm`.

    Args:
        num_features: Number of real channels, a multiple of the algebra's size.
        epsilon: Added to the mean square.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_scale: Whether to multiply by a learned scale for each feature.
        scale_init: Initializer of the scale.
        reduction_axes: The axes that the mean square spans.
        algebra: Determines the number of channels per feature. The default is the class's.
        rngs: Supplies the keys of the initializers.
    """

    _default_algebra: ClassVar[Algebra] = REAL

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer = nnx.initializers.ones,
        reduction_axes: Axes = -1,
        algebra: Algebra | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = num_features
        self.epsilon = epsilon
        self.reduction_axes = reduction_axes
        self.algebra = algebra or self._default_algebra
        shape = self._count_features(self.algebra.size, num_features=num_features)
        specs = {"scale": (scale_init, shape) if use_scale else None}
        self._create_params(num_features, specs, dtype, param_dtype, rngs)

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        """Normalizes `x`.

        Args:
            x: Input of shape `(..., num_features)`.
            mask: Broadcasts to the shape of `x`, and is true for the values that the mean includes.

        Returns:
            An array with the shape of `x`.
        """
        dtype = self._get_dtype(x)
        y = normalization.rms_norm(x, axes=self.reduction_axes, mask=mask, epsilon=self.epsilon)
        return scale_features(y, *self._get_params()).astype(dtype)


class QuaternionRMSNorm(RMSNorm):
    """An `RMSNorm` with one scale for each quaternion: the NNX form of `nn.QuaternionRMSNorm`."""

    _default_algebra = HAMILTON


class GroupNorm(Layer):
    """The NNX form of `nn.GroupNorm`. In the default algebra it matches `flax.nnx.GroupNorm`.

    Args:
        num_features: Number of real channels.
        num_groups: Number of groups of whole features, or None if `group_size` is given.
        group_size: Number of real channels in a group.
        epsilon: Added to the variance.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_bias: Whether to add a learned bias to each channel.
        use_scale: Whether to multiply by a learned scale for each feature.
        bias_init: Initializer of the bias.
        scale_init: Initializer of the scale.
        reduction_axes: The axes that the statistics span. The default is all but the first.
        algebra: Determines the number of channels per feature. The default is the class's.
        rngs: Supplies the keys of the initializers.
    """

    _default_algebra: ClassVar[Algebra] = REAL

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        reduction_axes: Axes | None = None,
        algebra: Algebra | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = num_features
        self.epsilon = epsilon
        self.reduction_axes = reduction_axes
        self.algebra = algebra or self._default_algebra
        size = self.algebra.size
        self.num_groups = normalization.count_groups(num_features, size, num_groups, group_size)
        specs = {
            "scale": (scale_init, (num_features // size,)) if use_scale else None,
            "bias": (bias_init, (num_features,)) if use_bias else None,
        }
        self._create_params(num_features, specs, dtype, param_dtype, rngs)

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalizes each example of `x`.

        Args:
            x: Input of shape `(batch, *spatial, num_features)`.
            mask: Broadcasts to the shape of `x`, and is true for the values in the statistics.

        Returns:
            An array with the shape of `x`.
        """
        dtype = self._get_dtype(x)
        y = normalization.group_norm(
            x,
            self.num_groups,
            size=self.algebra.size,
            axes=self.reduction_axes,
            mask=mask,
            epsilon=self.epsilon,
        )
        scale, bias = self._get_params()
        return add_bias(scale_features(y, scale), bias).astype(dtype)


class QuaternionGroupNorm(GroupNorm):
    """A `GroupNorm` of whole quaternions: the NNX form of `nn.QuaternionGroupNorm`."""

    _default_algebra = HAMILTON


class QuaternionLayerNorm(QuaternionGroupNorm):
    """The NNX form of `nn.QuaternionLayerNorm`, which normalizes each row as one group.

    Args:
        num_features: Number of real channels, a multiple of 4.
        rngs: Supplies the keys of the initializers.
        **options: The other keyword arguments of `GroupNorm`.
    """

    def __init__(self, num_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        options.setdefault("reduction_axes", -1)
        super().__init__(num_features, 1, rngs=rngs, **options)
