"""The built-in products of a weight and a feature. Each gives dense and convolutional maps."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from qcnn_jax.ops.decompositions import CYCLIC_FACTORS, QUATERNION_FACTORS, Decomposition
from qcnn_jax.ops.kernels import StructureConstants
from qcnn_jax.ops.products import Product, validate_kernel
from qcnn_jax.ops.quaternions import MULTIPLICATION_TABLE, rotate

REAL = Product(lambda kernel: (kernel[None], np.ones((1, 1, 1), int)))
"""The real product, for a kernel of shape `(..., I, O)`."""

HAMILTON = Product.from_rule(MULTIPLICATION_TABLE, "A quaternion", QUATERNION_FACTORS)
"""The Hamilton product `w x`, for features of 4 channels and a kernel of shape `(4, ..., I, O)`."""

# Component c shifts (red, green, blue) cyclically by c channels.
_CYCLIC_SHIFTS = np.stack([np.roll(np.eye(3, dtype=int), c, axis=1) for c in range(3)])


def _factor_grey_axis(kernel: Array) -> tuple[Array, StructureConstants]:
    scale, angle = validate_kernel(kernel, 2, "A grey-axis")
    cos = jnp.cos(angle)
    sin = math.sqrt(3) * jnp.sin(angle)
    components = [scale / 3 * (1 + term) for term in (2 * cos, sin - cos, -sin - cos)]
    return jnp.stack(components), _CYCLIC_SHIFTS


GREY_AXIS = Product(_factor_grey_axis, Decomposition.solve(_CYCLIC_SHIFTS, CYCLIC_FACTORS))
"""A scaled rotation about (1, 1, 1), for features of 3 channels (Zhu et al., 2018).

The kernel has shape `(2, ..., I, O)`: the scales, then the angles in radians.
"""

# One component for the real channel, then one for each entry of the 3x3 rotation matrix.
_MATRIX_ENTRIES = np.eye(16, dtype=int).reshape(16, 4, 4)[[0, 5, 6, 7, 9, 10, 11, 13, 14, 15]]


def _factor_rotation(kernel: Array, scale: Array | None = None) -> tuple[Array, StructureConstants]:
    quaternions = jnp.moveaxis(validate_kernel(kernel, 4, "A rotation"), 0, -1)
    shape = kernel.shape[1:]
    if scale is None:
        scale = jnp.full(shape, math.prod(shape[:-1]) ** -0.5, kernel.dtype)
    if scale.shape != shape:
        raise ValueError(f"scale must have the shape {shape}, got {scale.shape}.")
    rotated_basis = rotate(quaternions[..., None, :], jnp.eye(3, dtype=scale.dtype))
    entries = jnp.moveaxis(rotated_basis.reshape(*shape, 9), -1, 0)
    return jnp.concatenate([scale[None], scale[None] * entries]), _MATRIX_ENTRIES


ROTATION = Product(_factor_rotation)
"""The scaled rotation `scale u x u*` with `u = w / |w|`, for features of 4 channels.

The weights are a kernel of shape `(4, ..., I, O)` and an optional scale of shape `(..., I, O)`.
The default scale, `1 / sqrt(fan_in)`, gives a sum of rotations unit gain.
"""


def _factor_phm(kernel: Array, rule: Array) -> tuple[Array, StructureConstants]:
    if rule.ndim != 3 or len(set(rule.shape)) != 1:
        raise ValueError(f"rule must have the shape (n, n, n), got {rule.shape}.")
    return validate_kernel(kernel, len(rule), "This PHM"), rule


PHM = Product(_factor_phm)
"""Parameterized hypercomplex multiplication, for features of n channels (Zhang et al., 2021).

The weights are a kernel of shape `(n, ..., I, O)` and a learned rule of shape `(n, n, n)`.
"""
