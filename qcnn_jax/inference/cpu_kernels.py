"""The choice between matrix products, Eigen and oneDNN for the convolutions of a loaded model."""

import functools
import math
import operator
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from qcnn_jax.inference.graph import Graph

# Eigen replaces XLA's default, YNNPACK, whose convolutions and their fused reductions are slower.
_EIGEN_OPTIONS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
_ONEDNN_OPTIONS = _EIGEN_OPTIONS | {"xla_cpu_experimental_onednn_custom_call": True}
# YNNPACK multiplies a few rows by a matrix this large at as little as a third of Eigen's speed.
_MIN_EIGEN_MATRIX_SIZE = 2**18
# oneDNN also takes over the matrix products, and is slower at them.
_MIN_CONV_FRACTION = 0.15
# oneDNN takes about 40 microseconds to set up each call, which a smaller convolution cannot repay.
_MIN_ONEDNN_MULTIPLY_ADDS = 3_000_000
# Above this harmonic mean of input and output channels, Winograd's transforms repay their cost.
_MAX_NARROW_CHANNELS = 32
# With fewer input channels, Eigen is slower than matrix products.
_MIN_EIGEN_CHANNELS = 16


@functools.cache
def has_onednn() -> bool:
    """Returns whether jaxlib has these experimental options, and oneDNN for this processor."""
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    arrays = np.zeros((8, 16, 16, 16), np.float32), np.zeros((3, 3, 16, 16), np.float32)
    arguments = jax.device_put(arrays, jax.local_devices(backend="cpu")[0])
    try:
        program = jax.jit(convolve).lower(*arguments).compile(_ONEDNN_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return False
    return "__onednn$convolution" in (program.as_text() or "")


def select_branch(cpu_branch: Any, default_branch: Any) -> Any:
    """Returns the branch of a `lax.platform_dependent` that is faster in a forward pass."""
    equations = default_branch.jaxpr.eqns
    is_direct = len(equations) == 1 and _prefers_direct_conv(*equations)
    return default_branch if is_direct else cpu_branch


def select_compiler_options(graph: Graph, equations: Sequence[JaxprEqn]) -> dict[str, Any]:
    """Returns the options for `equations` of `graph`. XLA takes them for a whole program only."""
    conv_costs = [_count_multiply_adds(equation) for equation in equations if _is_conv(equation)]
    dots: list[Any] = [each for each in equations if each.primitive is primitives.dot_general_p]
    conv_cost, dot_cost = sum(conv_costs), sum(map(_count_multiply_adds, dots))
    if conv_cost > _MIN_CONV_FRACTION * (conv_cost + dot_cost):
        is_large = statistics.mean(conv_costs) >= _MIN_ONEDNN_MULTIPLY_ADDS
        return _ONEDNN_OPTIONS if is_large else _EIGEN_OPTIONS
    matrix_sizes = (x.aval.size for dot in dots for x in dot.invars if not graph.is_dynamic(x))
    return _EIGEN_OPTIONS if max(matrix_sizes, default=0) >= _MIN_EIGEN_MATRIX_SIZE else {}


def _is_conv(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.conv_general_dilated_p


def _count_multiply_adds(equation: Any) -> int:
    """Counts those of a convolution or a matrix product."""
    numbers, shape = equation.params["dimension_numbers"], equation.invars[1].aval.shape
    summed_axes = numbers.rhs_spec[1:] if _is_conv(equation) else numbers[0][1]
    return equation.outvars[0].aval.size * math.prod(shape[axis] for axis in summed_axes)


def _prefers_direct_conv(equation: Any) -> bool:
    if not _is_conv(equation):
        return False
    kernel, params = equation.invars[1].aval, equation.params
    *kernel_size, input_channels, output_channels = kernel.shape
    is_plain = (
        kernel.dtype == jnp.float32
        and len(kernel_size) <= 2
        and max(params["feature_group_count"], *params["lhs_dilation"], *params["rhs_dilation"])
        == 1
        and min(map(min, params["padding"])) >= 0
        # XLA does not give oneDNN an input that is smaller than the kernel.
        and all(map(operator.ge, equation.invars[0].aval.shape[1:-1], kernel_size))
    )
    if _count_multiply_adds(equation) < _MIN_ONEDNN_MULTIPLY_ADDS:
        return is_plain and input_channels >= _MIN_EIGEN_CHANNELS
    width = statistics.harmonic_mean((input_channels, output_channels))
    return is_plain and (round(width) <= _MAX_NARROW_CHANNELS or math.prod(kernel_size) == 1)
