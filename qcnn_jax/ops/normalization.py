"""Normalization that treats each feature of a channel axis, such as a quaternion, as one value."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from qcnn_jax.ops.arrays import promote_to_float, promote_to_float32
from qcnn_jax.ops.quaternions import reshape_to_quaternions
from qcnn_jax.ops.sharding import broadcast_like, flatten_leading_axes, reshape_batch

# Each variance is increased by this many machine epsilons of itself. Rounding error hides any
# smaller independent variance.
_RELATIVE_RIDGE = 8

# The index of each entry of a symmetric 4x4 matrix among its 4 diagonal and 6 off-diagonal values.
_SYMMETRIC_INDICES = np.array([[0, 4, 5, 6], [4, 1, 7, 8], [5, 7, 2, 9], [6, 8, 9, 3]])

type Axes = int | Sequence[int]

# A 4x4 matrix for each quaternion, by (row, column). Unrolled arithmetic fuses into a few loops.
type _MatrixEntries = dict[tuple[int, int], Array]


def _split_components(x: Array) -> Array:
    """(..., 4n) -> (4, rows, n), in at least float32. Contiguous components vectorize well."""
    quaternions = promote_to_float32(reshape_to_quaternions(x))
    return jnp.moveaxis(flatten_leading_axes(quaternions, trailing_ndim=2), -1, 0)


def _all_reduce_mean(x: Array, axis_name: Any) -> Array:
    return x if axis_name is None else lax.pmean(x, axis_name)


def quaternion_moments(x: Array, axis_name: Any = None) -> tuple[Array, Array]:
    """Computes the mean and covariance of each quaternion channel, for `whiten`.

    Args:
        x: Input of shape `(..., 4n)`. The statistics span all the leading axes.
        axis_name: A mapped axis that the statistics also span.

    Returns:
        The means, of shape `(n, 4)`, and the biased covariances, of shape `(n, 4, 4)`.
    """
    components = _split_components(x)
    mean = _all_reduce_mean(components.mean(1), axis_name)
    centered = list(components - mean[:, None])
    pairs = itertools.combinations_with_replacement(range(4), 2)
    upper = {(a, b): (centered[a] * centered[b]).mean(0) for a, b in pairs}
    entries = [upper[min(a, b), max(a, b)] for a, b in itertools.product(range(4), repeat=2)]
    return mean.T, _all_reduce_mean(jnp.stack(entries, axis=-1), axis_name).reshape(-1, 4, 4)


def _invert_cholesky_factor(covariance: Array, epsilon: float) -> _MatrixEntries:
    """Returns the lower triangle of the inverse of L, where L L' is the covariance."""
    ridge = _RELATIVE_RIDGE * float(jnp.finfo(covariance.dtype).eps)
    lower: _MatrixEntries = {}
    inverse: _MatrixEntries = {}
    for a in range(4):
        for b in range(a):
            partial_sum = sum(lower[a, c] * lower[b, c] for c in range(b))
            lower[a, b] = (covariance[:, a, b] - partial_sum) * inverse[b, b]
        # The pivot of a linearly dependent component is rounding error, which may be negative.
        pivot = covariance[:, a, a] - sum(lower[a, c] ** 2 for c in range(a))
        inverse[a, a] = lax.rsqrt(jnp.maximum(pivot, 0) + ridge * covariance[:, a, a] + epsilon)
        for b in range(a):
            inverse[a, b] = -inverse[a, a] * sum(lower[a, c] * inverse[c, b] for c in range(b, a))
    return inverse


def whiten(
    x: Array, mean: Array, covariance: Array, scale: Array | None = None, *, epsilon: float = 1e-5
) -> Array:
    """Decorrelates the four components of each quaternion (Gaudet and Maida, 2018).

    Args:
        x: Input of shape `(..., 4n)`.
        mean: Means of shape `(n, 4)`.
        covariance: Covariances of shape `(n, 4, 4)`.
        scale: Matrices of shape `(n, 4, 4)`. Without them, the result has identity covariance.
        epsilon: Keeps the result finite for a constant or linearly dependent component.

    Returns:
        `scale L⁻¹ (q - mean)`, where `L Lᵀ = covariance + epsilon I`, with the shape of `x`.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (100, 4)).cumsum(-1)
        >>> _, covariance = ops.quaternion_moments(ops.whiten(x, *ops.quaternion_moments(x)))
        >>> bool(jnp.allclose(covariance[0], jnp.eye(4), atol=1e-3))
        True
    """
    centered = _split_components(x) - mean.T[:, None]
    matrix = _invert_cholesky_factor(promote_to_float(covariance), epsilon)
    if scale is not None:
        matrix = {
            (a, b): sum(scale[:, a, c] * matrix[c, b] for c in range(b, 4))  # type: ignore[misc]
            for a, b in itertools.product(range(4), repeat=2)
        }
    rows = (
        [matrix[a, b][None] * centered[b] for b in range(4) if (a, b) in matrix] for a in range(4)
    )
    return reshape_batch(jnp.stack([sum(row) for row in rows], axis=-1), x.shape)


def build_symmetric_scale(diagonal: Array, shear: Array) -> Array:
    """Returns the `scale` of `whiten` from its 4n diagonal and 6n off-diagonal values."""
    return jnp.hstack([diagonal.reshape(-1, 4), shear.reshape(-1, 6)])[:, _SYMMETRIC_INDICES]


def create_quaternion_statistics(count: int, *, whiten: bool) -> dict[str, np.ndarray]:
    """Returns the initial running statistics of `count` quaternions, by variable name."""
    if whiten:
        return {"mean": np.zeros((count, 4)), "covariance": np.tile(np.eye(4), (count, 1, 1))}
    return {"mean": np.zeros((count, 4)), "var": np.ones(count)}


def update_running_average(average: Array, value: Array, momentum: float) -> Array:
    """Returns the next exponential moving average, in the dtype of `average`."""
    return (momentum * average + (1 - momentum) * value).astype(average.dtype)


def scale_features(x: Array, scale: Array | None) -> Array:
    """Multiplies the channels of each feature of `x` by its entry of `scale`, if there is one."""
    if scale is None:
        return x
    return x * broadcast_like(jnp.repeat(scale, x.shape[-1] // len(scale)), x)


def standardize(x: Array, mean: Array, variance: Array, *, epsilon: float = 1e-5) -> Array:
    """Centers each quaternion, and divides its four components by one standard deviation.

    Args:
        x: Input of shape `(..., 4n)`.
        mean: Means of shape `(n, 4)`.
        variance: Variances of shape `(n,)`.
        epsilon: Added to `variance`.

    Returns:
        `(q - mean) / sqrt(variance + epsilon)`, with the shape of `x`.
    """
    factor = jnp.repeat(lax.rsqrt(variance + epsilon), 4)
    centered = promote_to_float(x) - lax.broadcast_to_rank(mean.ravel(), x.ndim)
    return centered * lax.broadcast_to_rank(factor, x.ndim)


def compute_channel_moments(x: Array, axis_name: Any = None) -> tuple[Array, Array]:
    """Returns each real channel's mean and variance, from its mean square as in Flax."""
    rows = promote_to_float32(flatten_leading_axes(x, trailing_ndim=1))
    moments = jnp.stack([rows.mean(0), jnp.square(rows).mean(0)])
    mean, mean_square = _all_reduce_mean(moments, axis_name)
    return mean, jnp.maximum(mean_square - mean * mean, 0)


def normalize_channels(
    x: Array, mean: Array, variance: Array, scale: Array | None, bias: Array | None, epsilon: float
) -> Array:
    """Returns `scale (x - mean) / sqrt(variance + epsilon) + bias`, as one multiply-add."""
    factor = lax.rsqrt(variance + epsilon)
    if scale is not None:
        factor *= scale
    offset = -mean * factor
    if bias is not None:
        offset += bias
    rows = flatten_leading_axes(x, trailing_ndim=1) * factor[None] + offset[None]
    return reshape_batch(rows, x.shape)


def shared_moments(x: Array, axis_name: Any = None) -> tuple[Array, Array]:
    """Computes the mean and one shared variance of each quaternion channel, for `standardize`.

    Args:
        x: Input of shape `(..., 4n)`. The statistics span all the leading axes.
        axis_name: A mapped axis that the statistics also span.

    Returns:
        The means, of shape `(n, 4)`, and the mean of each four variances, of shape `(n,)`.
    """
    rows = promote_to_float32(flatten_leading_axes(x, trailing_ndim=1))
    mean = _all_reduce_mean(rows.mean(0), axis_name)
    variances = _all_reduce_mean(jnp.square(rows - mean[None]).mean(0), axis_name)
    return reshape_to_quaternions(mean), reshape_to_quaternions(variances).mean(-1)


def quaternion_layer_norm(x: Array, *, epsilon: float = 1e-6) -> Array:
    """Normalizes the n quaternions of each row by their own mean and variance.

    Args:
        x: Input of shape `(..., 4n)`.
        epsilon: Added to the variance.

    Returns:
        `(q - μ) / sqrt(v + epsilon)`, with the shape of `x`. μ is the row's mean quaternion, and v
        is the mean square of the centered components.
    """
    quaternions = promote_to_float32(reshape_to_quaternions(x))
    return _normalize_features(quaternions, (-2,), None, epsilon).reshape(x.shape)


def rms_norm(
    x: Array, *, axes: Axes = -1, mask: Array | None = None, epsilon: float = 1e-6
) -> Array:
    """Divides `x` by its root mean square (Zhang and Sennrich, 2019).

    All components share the factor, so each feature keeps its direction, in any algebra.

    Args:
        x: Input of shape `(..., channels)`.
        axes: The axes that the mean square spans.
        mask: Broadcasts to the shape of `x`, and is true for the values that the mean includes.
        epsilon: Added to the mean square.

    Returns:
        `x / sqrt(mean(x²) + epsilon)`, with the shape of `x`, in at least float32.

    Examples:
        >>> ops.rms_norm(jnp.array([0.0, 0.0, 0.0, 6.0])).round(3).tolist()
        [0.0, 0.0, 0.0, 2.0]
    """
    x = promote_to_float32(x)
    return _divide_by_rms(x, normalize_axis_tuple(axes, x.ndim), _expand_mask(mask, x), epsilon)


def group_norm(
    x: Array,
    num_groups: int,
    *,
    size: int = 4,
    axes: Axes | None = None,
    mask: Array | None = None,
    epsilon: float = 1e-6,
) -> Array:
    """Normalizes each example's groups of adjacent features (Wu and He, 2018).

    Args:
        x: Input of shape `(batch, *spatial, channels)`.
        num_groups: Number of groups. Each holds whole features.
        size: Number of channels per feature.
        axes: The axes that the statistics span, which include the last. The default is all but the
            first.
        mask: Broadcasts to the shape of `x`, and is true for the values in the statistics.
        epsilon: Added to the variance.

    Returns:
        `(q - μ) / sqrt(v + epsilon)`, with the shape of `x`, in at least float32. μ is the group's
        mean feature, and v is the mean square of its centered components.

    Examples:
        >>> ops.group_norm(jnp.ones((2, 5, 7, 24)), num_groups=3).shape
        (2, 5, 7, 24)
    """
    group_size = x.shape[-1] // count_groups(x.shape[-1], size, num_groups)
    last_axis = x.ndim - 1
    indices = normalize_axis_tuple([*range(1, last_axis), -1] if axes is None else axes, x.ndim)
    if last_axis not in indices:
        raise ValueError(f"The reduction axes must include the last axis, got {axes}.")
    shape = (*x.shape[:-1], num_groups, group_size // size, size)
    if (mask := _expand_mask(mask, x)) is not None:
        mask = mask.reshape(shape)
    feature_axes = (*(axis for axis in indices if axis != last_axis), -2)
    features = promote_to_float32(x).reshape(shape)
    return _normalize_features(features, feature_axes, mask, epsilon).reshape(x.shape)


def count_groups(
    channels: int, size: int, num_groups: int | None, group_size: int | None = None
) -> int:
    """Returns the number of groups of whole features, from `num_groups` or from `group_size`."""
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"Exactly one of num_groups and group_size must be None, got {num_groups} and "
            f"{group_size}."
        )
    if num_groups is not None and num_groups > 0 and channels % (num_groups * size) == 0:
        return num_groups
    if (
        group_size is not None
        and group_size > 0
        and not (channels % group_size or group_size % size)
    ):
        return channels // group_size
    argument = f"num_groups={num_groups}" if group_size is None else f"group_size={group_size}"
    raise ValueError(
        f"{argument} does not split {channels} channels into equal groups of whole features, "
        f"which have {size} channels."
    )


def _expand_mask(mask: Array | None, x: Array) -> Array | None:
    return None if mask is None else broadcast_like(jnp.asarray(mask, bool), x)


def _compute_masked_mean(x: Array, axes: tuple[int, ...], mask: Array | None) -> Array:
    """Returns the mean of the values in `mask`, or zero where there are none."""
    if mask is None:
        return x.mean(axes, keepdims=True)
    count = mask.sum(axes, keepdims=True)
    return jnp.where(mask, x, 0).sum(axes, keepdims=True) / jnp.maximum(count, 1)


def _divide_by_rms(x: Array, axes: tuple[int, ...], mask: Array | None, epsilon: float) -> Array:
    return x * lax.rsqrt(_compute_masked_mean(jnp.square(x), axes, mask) + epsilon)


def _normalize_features(
    features: Array, axes: tuple[int, ...], mask: Array | None, epsilon: float
) -> Array:
    """Centers each component, on the last axis, over `axes`. All components share one variance."""
    centered = features - _compute_masked_mean(features, axes, mask)
    return _divide_by_rms(centered, (*axes, -1), mask, epsilon)
