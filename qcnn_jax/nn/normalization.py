"""Normalization of whole features, and a faster real batch normalization."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Dtype, Initializer
from jax import Array

from qcnn_jax import ops
from qcnn_jax.nn.algebras import HAMILTON, REAL, Algebra
from qcnn_jax.ops.affine import add_bias, count_features
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.normalization import (
    Axes,
    build_symmetric_scale,
    compute_channel_moments,
    count_groups,
    create_quaternion_statistics,
    group_norm,
    normalize_channels,
    rms_norm,
    scale_features,
    update_running_average,
)
from qcnn_jax.ops.quaternions import reshape_to_quaternions


class _Norm(nn.Module):
    """The learned scale and bias. All parameters are vectors, so weight decay skips them."""

    def _get_scale(self, count: int) -> Array | None:
        if not self.use_scale:
            return None
        return self.param("scale", self.scale_init, (count,), self.param_dtype)

    def _get_bias(self, count: int) -> Array | None:
        if not self.use_bias:
            return None
        return self.param("bias", self.bias_init, (count,), self.param_dtype)

    def _apply_scale(self, y: Array, size: int = 4) -> Array:
        (count,) = count_features(type(self).__name__, {"input channels": y.shape[-1]}, size)
        return scale_features(y, self._get_scale(count))

    def _add_bias(self, y: Array) -> Array:
        return add_bias(y, self._get_bias(y.shape[-1]))

    def _cast_output(self, y: Array, x: Array) -> Array:
        params = self.variables.get("params", {}).values()
        return y.astype(canonicalize_dtype(promote_to_float(x), *params, dtype=self.dtype))


class RunningNorm(_Norm):
    """The base class of the batch normalization layers, which keeps their running statistics.

    Attributes:
        use_running_average: Whether to use the running statistics instead of the batch's. It can
            be passed to the call instead.
        momentum: Decay rate of the running statistics.
        epsilon: Added to the variance.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_bias: Whether to add a learned bias to each channel.
        use_scale: Whether to multiply by a learned scale.
        bias_init: Initializer of the bias.
        scale_init: Initializer of the scale.
        axis_name: A mapped axis that the batch statistics also span.
    """

    use_running_average: bool | None = None
    momentum: float = 0.99
    epsilon: float = 1e-5
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = nn.initializers.zeros_init()
    scale_init: Initializer = nn.initializers.ones_init()
    axis_name: Any = None

    def _compute_statistics(
        self,
        x: Array,
        compute_moments: Callable[[Array, Any], tuple[Array, Array]],
        initial_values: Mapping[str, np.ndarray],
        use_running_average: bool | None,
    ) -> Sequence[Array]:
        """Returns the running averages, or else the batch's moments, which update them."""
        averages = [
            self.variable("batch_stats", name, jnp.asarray, value, jnp.float32)
            for name, value in initial_values.items()
        ]
        if nn.merge_param("use_running_average", self.use_running_average, use_running_average):
            return [average.value for average in averages]
        if self.is_initializing():
            # The mapped axis need not exist during initialization.
            return compute_moments(x, None)
        moments = compute_moments(x, self.axis_name)
        for average, moment in zip(averages, moments, strict=True):
            average.value = update_running_average(average.value, moment, self.momentum)
        return moments


# Flax derives layer names from the class names below, so they are part of the checkpoint format.
class BatchNorm(RunningNorm):
    """Real batch normalization over every axis but the last (Ioffe and Szegedy, 2015).

    It computes `scale (x - mean) / sqrt(var + epsilon) + bias` with the variables of
    `flax.linen.BatchNorm`, but as one multiply-add, which halves the passes over the input. It has
    the attributes of `normalization.RunningNorm`, and no `axis`.

    Attributes:
        use_running_average: Whether to use the running statistics instead of the batch's.
        momentum: Decay rate of the running statistics.
    """

    @nn.compact
    def __call__(self, x: Array, use_running_average: bool | None = None) -> Array:
        """Normalizes `x`. With batch statistics, it updates the collection `"batch_stats"`.

        Args:
            x: Input of shape `(..., channels)`.
            use_running_average: Replaces the attribute, if that is None.

        Returns:
            An array with the shape of `x`.
        """
        count = x.shape[-1]
        initial_values = {"mean": np.zeros(count), "var": np.ones(count)}
        mean, variance = self._compute_statistics(
            x, compute_channel_moments, initial_values, use_running_average
        )
        scale, bias = self._get_scale(count), self._get_bias(count)
        return self._cast_output(
            normalize_channels(x, mean, variance, scale, bias, self.epsilon), x
        )


class QuaternionBatchNorm(RunningNorm):
    """Quaternion batch normalization over every axis but the last (Gaudet and Maida, 2018).

    It has the attributes of `normalization.RunningNorm`. Unlike `flax.linen.BatchNorm` it has no
    `axis`, so its second positional argument is `momentum`.

    Attributes:
        use_running_average: Whether to use the running statistics instead of the batch's.
        momentum: Decay rate of the running statistics.
        whiten: If true, the layer applies `ops.whiten` with a learned symmetric 4x4 scale for each
            quaternion. If false, it applies `ops.standardize` and one scale for each quaternion.

    Examples:
        >>> layer, x = nn.QuaternionBatchNorm(use_running_average=False), jnp.ones((16, 8))
        >>> y, updates = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
        >>> updates["batch_stats"]["covariance"].shape
        (2, 4, 4)
    """

    whiten: bool = True

    @nn.compact
    def __call__(self, x: Array, use_running_average: bool | None = None) -> Array:
        """Normalizes `x`. With batch statistics, it updates the collection `"batch_stats"`.

        Args:
            x: Input of shape `(..., 4n)`.
            use_running_average: Replaces the attribute, if that is None.

        Returns:
            An array with the shape of `x`.
        """
        count = reshape_to_quaternions(x).shape[-2]
        initial_values = create_quaternion_statistics(count, whiten=self.whiten)
        if self.whiten:
            mean, covariance = self._compute_statistics(
                x, ops.quaternion_moments, initial_values, use_running_average
            )
            y = ops.whiten(x, mean, covariance, self._get_scale_matrix(count), epsilon=self.epsilon)
        else:
            mean, variance = self._compute_statistics(
                x, ops.shared_moments, initial_values, use_running_average
            )
            y = self._apply_scale(ops.standardize(x, mean, variance, epsilon=self.epsilon))
        return self._cast_output(self._add_bias(y), x)

    def _get_scale_matrix(self, count: int) -> Array | None:
        if (diagonal := self._get_scale(4 * count)) is None:
            return None
        shear = self.param("shear", nn.initializers.zeros_init(), (6 * count,), self.param_dtype)
        return build_symmetric_scale(diagonal, shear)


class QuaternionLayerNorm(_Norm):
    """Applies `ops.quaternion_layer_norm`, then a scale per quaternion and a bias per channel.

    Attributes:
        epsilon: Added to the variance.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_bias: Whether to add the bias.
        use_scale: Whether to multiply by the scale.
        bias_init: Initializer of the bias, of shape `(4n,)`.
        scale_init: Initializer of the scale, of shape `(n,)`.
    """

    epsilon: float = 1e-6
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = nn.initializers.zeros_init()
    scale_init: Initializer = nn.initializers.ones_init()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Normalizes `x` along its last axis.

        Args:
            x: Input of shape `(..., 4n)`.

        Returns:
            An array with the shape of `x`.
        """
        y = self._apply_scale(ops.quaternion_layer_norm(x, epsilon=self.epsilon))
        return self._cast_output(self._add_bias(y), x)


class RMSNorm(_Norm):
    """Applies `ops.rms_norm`, then a scale per feature. By default it is `flax.linen.RMSNorm`.

    Attributes:
        epsilon: Added to the mean square.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_scale: Whether to multiply by the scale.
        scale_init: Initializer of the scale, which has one value for each feature.
        reduction_axes: The axes that the mean square spans.
        algebra: Determines the number of channels per feature.
    """

    epsilon: float = 1e-6
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    use_scale: bool = True
    scale_init: Initializer = nn.initializers.ones_init()
    reduction_axes: Axes = -1
    algebra: Algebra = REAL

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalizes `x`.

        Args:
            x: Input of shape `(..., channels)`.
            mask: Broadcasts to the shape of `x`, and is true for the values that the mean includes.

        Returns:
            An array with the shape of `x`.
        """
        y = rms_norm(x, axes=self.reduction_axes, mask=mask, epsilon=self.epsilon)
        return self._cast_output(self._apply_scale(y, self.algebra.size), x)


class QuaternionRMSNorm(RMSNorm):
    """RMS normalization with one scale for each quaternion. It has the attributes of `RMSNorm`.

    Attributes:
        algebra: `algebras.HAMILTON` by default.

    Examples:
        >>> variables = nn.QuaternionRMSNorm().init(jax.random.key(0), jnp.ones((2, 12)))
        >>> variables["params"]["scale"].shape
        (3,)
    """

    algebra: Algebra = HAMILTON


class GroupNorm(_Norm):
    """Applies `ops.group_norm`, then a scale per feature and a bias per channel.

    In the default algebra it matches `flax.linen.GroupNorm`.

    Attributes:
        num_groups: Number of groups of whole features, or None if `group_size` is given.
        group_size: Number of real channels in a group.
        epsilon: Added to the variance.
        dtype: The dtype of the result. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        use_bias: Whether to add the bias.
        use_scale: Whether to multiply by the scale.
        bias_init: Initializer of the bias.
        scale_init: Initializer of the scale.
        reduction_axes: The axes that the statistics span. The default is all but the first.
        algebra: Determines the number of channels per feature.
    """

    num_groups: int | None = 32
    group_size: int | None = None
    epsilon: float = 1e-6
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = nn.initializers.zeros_init()
    scale_init: Initializer = nn.initializers.ones_init()
    reduction_axes: Axes | None = None
    algebra: Algebra = REAL

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalizes each example of `x`.

        Args:
            x: Input of shape `(batch, *spatial, channels)`.
            mask: Broadcasts to the shape of `x`, and is true for the values in the statistics.

        Returns:
            An array with the shape of `x`.
        """
        size = self.algebra.size
        count = count_groups(x.shape[-1], size, self.num_groups, self.group_size)
        y = group_norm(
            x, count, size=size, axes=self.reduction_axes, mask=mask, epsilon=self.epsilon
        )
        return self._cast_output(self._add_bias(self._apply_scale(y, size)), x)


class QuaternionGroupNorm(GroupNorm):
    """Group normalization by each group's mean quaternion. It has the attributes of `GroupNorm`.

    Attributes:
        num_groups: Number of groups of whole quaternions, or None if `group_size` is given.
        algebra: `algebras.HAMILTON` by default.

    Examples:
        >>> layer, x = nn.QuaternionGroupNorm(num_groups=2), jnp.ones((3, 5, 5, 16))
        >>> layer.init(jax.random.key(0), x)["params"]["scale"].shape
        (4,)
    """

    algebra: Algebra = HAMILTON
