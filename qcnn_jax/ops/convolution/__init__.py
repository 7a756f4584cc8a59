"""The real convolution that every layer uses, and its dispatch by platform."""

from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.arrays import promote_to_float, promote_to_float32
from qcnn_jax.ops.convolution.direct import depthwise_conv, im2col_conv, kn2row_conv
from qcnn_jax.ops.convolution.geometry import (
    Geometry,
    Padding,
    PerAxis,
    broadcast_to_axes,
    dilate_shape,
    get_spatial_rank,
    resolve_geometry,
    resolve_transposed_padding,
)
from qcnn_jax.ops.convolution.planner import choose_plan, prefers_decomposition
from qcnn_jax.ops.convolution.polyphase import (
    block_conv,
    can_fold_input_dilation,
    dilated_conv,
    input_dilated_conv,
    strided_conv,
)
from qcnn_jax.ops.convolution.winograd import winograd_conv
from qcnn_jax.ops.decompositions import Decomposition
from qcnn_jax.ops.kernels import DecomposedKernel
from qcnn_jax.ops.matmul import has_full_precision
from qcnn_jax.ops.sharding import map_batch_shards


def conv(
    x: Array,
    kernel: Array | DecomposedKernel,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a real convolution over any number of spatial axes, without flipping the kernel.

    On a CPU it runs as matrix products, by Winograd's algorithm (Lavin and Gray, 2016) where that
    is cheaper. Other platforms run XLA's convolution. On a CPU, a 1-D convolution is exactly
    causal, and so is any axis that is padded on the left only.

    Args:
        x: Input of shape `(batch, *spatial, I)`.
        kernel: Weights of shape `(*kernel_size, I / groups, O)`. `Product.conv` may pass them
            as components that are not yet expanded.
        strides: Step between windows, once or per axis.
        padding: `"SAME"`, `"VALID"`, an integer, or per axis an integer or a `(before, after)`
            pair.
        dilation: Step between the taps of the kernel, once or per axis.
        input_dilation: Step between the elements of `x`, with zeros inserted between them.
        groups: Number of groups of adjacent channels that are convolved separately.
        precision: As in `jax.lax`. A CPU always computes in at least float32.

    Returns:
        An array of shape `(batch, *output_spatial, O)`, in the float dtype common to `x` and
        `kernel`.

    Examples:
        >>> x = jnp.arange(1.0, 5.0).reshape(1, 4, 1)
        >>> ops.conv(x, jnp.ones((2, 1, 1)), padding=[(1, 0)]).ravel().tolist()
        [1.0, 3.0, 5.0, 7.0]
    """
    geometry = resolve_geometry(
        x.shape,
        kernel.shape,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
    )
    weights = (cast(Array, kernel),)  # Any pytree of arrays can be replicated.
    return map_batch_shards(_dispatch_conv, (x,), weights, geometry=geometry, precision=precision)


def conv_transpose(
    x: Array,
    kernel: Array | DecomposedKernel,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a real transposed convolution, as `jax.lax.conv_transpose` does.

    Args:
        x: Input of shape `(batch, *spatial, I)`.
        kernel: Weights of shape `(*kernel_size, I / groups, O)`, or
            `(*kernel_size, O / groups, I)` with `transpose_kernel`.
        strides: Upsampling factor, once or per axis.
        padding: `"SAME"` multiplies each spatial size by its stride. `"VALID"` keeps every output
            that an input contributes to. Integers, in the forms that `conv` takes, pad the input
            after it is dilated by `strides`.
        dilation: Step between the taps of the kernel, once or per axis.
        groups: Number of groups of adjacent channels that are convolved separately.
        transpose_kernel: Whether to compute the adjoint of `conv` with the same `kernel`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, O)`.

    Examples:
        >>> ops.conv_transpose(jnp.ones((1, 5, 5, 2)), jnp.ones((3, 3, 2, 6)), strides=2).shape
        (1, 10, 10, 6)
    """
    rank = get_spatial_rank(x.shape, kernel.shape)
    strides = broadcast_to_axes("strides", strides, rank)
    dilation = broadcast_to_axes("dilation", dilation, rank)
    effective_kernel_size = dilate_shape(kernel.shape[:-2], dilation)
    if transpose_kernel:
        if groups < 1 or x.shape[-1] != kernel.shape[-1] or x.shape[-1] % groups:
            raise ValueError(
                "With transpose_kernel, kernel has shape (*kernel_size, out / groups, in), got "
                f"{kernel.shape} for {x.shape[-1]} input channels and groups={groups}."
            )
        if isinstance(kernel, DecomposedKernel):
            components = jax.vmap(partial(_transpose_kernel, groups=groups))(kernel.components)
            kernel = DecomposedKernel(components, kernel.decomposition.adjoint)
        else:
            kernel = _transpose_kernel(kernel, groups)
    return conv(
        x,
        kernel,
        padding=resolve_transposed_padding(padding, effective_kernel_size, strides),
        dilation=dilation,
        input_dilation=strides,
        groups=groups,
        precision=precision,
    )


def _transpose_kernel(kernel: Array, groups: int) -> Array:
    """Flips the spatial axes of `kernel`, and swaps the inputs and outputs of each group."""
    *kernel_size, out_channels, in_channels = kernel.shape
    kernel = kernel.reshape(*kernel_size, out_channels, groups, in_channels // groups)
    kernel = jnp.flip(kernel, range(len(kernel_size))).swapaxes(-1, -3)
    return kernel.reshape(*kernel_size, in_channels // groups, groups * out_channels)


@partial(jax.jit, static_argnames=("geometry", "precision"))
def _dispatch_conv(
    x: Array, kernel: Array | DecomposedKernel, geometry: Geometry, precision: lax.PrecisionLike
) -> Array:
    operands = jax.tree.map(promote_to_float, (x, kernel))
    dtype = jnp.result_type(*jax.tree.leaves(operands))
    x, kernel = jax.tree.map(lambda array: array.astype(dtype), operands)
    if isinstance(kernel, DecomposedKernel):
        decomposition = kernel.decomposition
        if has_full_precision(dtype) and prefers_decomposition(
            len(x), kernel.shape, geometry, decomposition
        ):
            return lax.platform_dependent(
                x,
                kernel,
                cpu=lambda x, kernel: matmul_conv(x, kernel.pack(), geometry, decomposition),
                default=lambda x, kernel: xla_conv(x, kernel.expand(), geometry, precision),
            )
        kernel = kernel.expand()
    # The branch is selected when the program is lowered, so it follows the arrays' device.
    return lax.platform_dependent(
        x,
        kernel,
        cpu=partial(matmul_conv, geometry=geometry),
        default=partial(xla_conv, geometry=geometry, precision=precision),
    )


def xla_conv(
    x: Array, kernel: Array, geometry: Geometry, precision: lax.PrecisionLike = None
) -> Array:
    """Runs XLA's convolution: cuDNN on a GPU, but slow on a CPU and far slower inside a loop."""
    rank = len(geometry.kernel_size)
    if geometry.groups > 1 and max(geometry.input_dilation) > 1:
        # cuDNN rejects the kernel's gradient. The barrier stops XLA from folding the zeros back in.
        x = lax.optimization_barrier(_pad_and_dilate(x, geometry))
        geometry = replace(geometry, padding=((0, 0),) * rank, input_dilation=(1,) * rank)
    # Each spec lists the batch (or output channel) axis, the channel axis and the spatial axes.
    channels_last = (0, rank + 1, *range(1, rank + 1))
    kernel_spec = (rank + 1, rank, *range(rank))
    return lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        geometry.padding,
        lhs_dilation=geometry.input_dilation,
        rhs_dilation=geometry.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(channels_last, kernel_spec, channels_last),
        feature_group_count=geometry.groups,
        precision=precision,
    )


def matmul_conv(
    x: Array, kernel: Array, geometry: Geometry, decomposition: Decomposition | None = None
) -> Array:
    """Runs the convolution as matrix products, by the cheapest plan.

    With a `decomposition`, the kernel is from `DecomposedKernel.pack`.
    """
    dtype = x.dtype
    # Winograd's transforms amplify rounding error too much for half precision.
    x, kernel = promote_to_float32(x), promote_to_float32(kernel)
    run_plan = partial(_run_plan, decomposition=decomposition)
    if can_fold_input_dilation(geometry):
        return input_dilated_conv(run_plan, x, kernel, geometry).astype(dtype)
    return run_plan(_pad_and_dilate(x, geometry), kernel, geometry).astype(dtype)


def _pad_and_dilate(x: Array, geometry: Geometry) -> Array:
    """Inserts the zeros of `padding` and `input_dilation` into `x`."""
    axes = zip(geometry.padding, geometry.input_dilation, strict=True)
    widths = [(before, after, step - 1) for (before, after), step in axes]
    return lax.pad(x, x.dtype.type(0), [(0, 0, 0), *widths, (0, 0, 0)])


def _run_plan(
    x: Array, kernel: Array, geometry: Geometry, decomposition: Decomposition | None
) -> Array:
    """Convolves a padded input by the plan that `choose_plan` selects."""
    out_channels = kernel.shape[-1] * (decomposition.size if decomposition else 1)
    kernel_shape = *kernel.shape[:-1], out_channels
    algorithm, tile = choose_plan(len(x), kernel_shape, geometry, decomposition)
    if algorithm == "im2col":
        return im2col_conv(x, kernel, geometry, decomposition)
    if algorithm == "depthwise":
        return depthwise_conv(x, kernel, geometry)
    undilated_convs = {
        "kn2row": partial(strided_conv, kn2row_conv),
        "block_im2col": partial(block_conv, partial(strided_conv, im2col_conv), block=tile),
        "winograd": partial(
            strided_conv, partial(winograd_conv, tile=tile, decomposition=decomposition)
        ),
    }
    return dilated_conv(undilated_convs[algorithm], x, kernel, geometry)
