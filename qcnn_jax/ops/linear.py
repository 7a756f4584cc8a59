"""The dense maps, convolutions and real kernels of the built-in algebras.

I and O count input and output features. A feature is 4 adjacent channels for quaternions and
rotations, 3 for the grey axis, and n for parameterized hypercomplex multiplication (PHM).
"""

from jax import Array, lax

from qcnn_jax.ops.algebras import GREY_AXIS, HAMILTON, PHM, ROTATION
from qcnn_jax.ops.convolution.geometry import Padding, PerAxis


def block_matrix(kernel: Array) -> Array:
    """Expands quaternion weights to the equivalent real kernel.

    Each weight becomes a square block, by which `quaternion_dense` multiplies a row of channels.

    Args:
        kernel: Quaternion weights of shape `(4, ..., I, O)`.

    Returns:
        An array of shape `(..., 4I, 4O)`.

    Examples:
        >>> i = jnp.array([0, 1, 0, 0]).reshape(4, 1, 1)
        >>> ops.block_matrix(i).astype(int).tolist()
        [[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1], [0, 0, -1, 0]]
    """
    return HAMILTON.matrix(kernel)


def quaternion_dense(x: Array, kernel: Array, *, precision: lax.PrecisionLike = None) -> Array:
    """Applies a quaternion dense map.

    Each output feature sums one term per input feature: the Hamilton product `w x` (Gaudet and
    Maida, 2018).

    Args:
        x: Input of shape `(..., 4I)`.
        kernel: Quaternion weights of shape `(4, I, O)`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., 4O)`.

    Examples:
        >>> ops.quaternion_dense(jnp.ones((7, 12)), jnp.ones((4, 3, 5))).shape
        (7, 20)
    """
    return HAMILTON.dense(x, kernel, precision=precision)


def quaternion_conv(
    x: Array,
    kernel: Array,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a quaternion convolution over any number of spatial axes.

    Each output feature sums one term per tap and input feature: the Hamilton product `w x` (Gaudet
    and Maida, 2018).

    Args:
        x: Input of shape `(batch, *spatial, 4I)`.
        kernel: Quaternion weights of shape `(4, *kernel_size, I / groups, O)`.
        strides: Step between windows, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv`.
        dilation: Step between the taps of the kernel, once or per axis.
        input_dilation: Step between the elements of `x`, with zeros inserted between them.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 4O)`.

    Examples:
        >>> x, kernel = jnp.ones((1, 8, 8, 8)), jnp.ones((4, 3, 3, 2, 5))
        >>> ops.quaternion_conv(x, kernel, strides=2).shape
        (1, 4, 4, 20)
    """
    return HAMILTON.conv(
        x,
        kernel,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
        precision=precision,
    )


def quaternion_conv_transpose(
    x: Array,
    kernel: Array,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a transposed quaternion convolution.

    Without `transpose_kernel`, each term is that of `quaternion_conv`.

    Args:
        x: Input of shape `(batch, *spatial, 4I)`.
        kernel: Quaternion weights of shape `(4, *kernel_size, I / groups, O)`. With
            `transpose_kernel`, I and O are swapped.
        strides: Upsampling factor, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv_transpose`.
        dilation: Step between the taps of the kernel, once or per axis.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        transpose_kernel: Whether to compute the adjoint of `quaternion_conv` with the same weights.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 4O)`.

    Examples:
        >>> x, kernel = jnp.ones((1, 8, 8, 8)), jnp.ones((4, 3, 3, 2, 5))
        >>> ops.quaternion_conv_transpose(x, kernel, strides=2).shape
        (1, 16, 16, 20)
    """
    return HAMILTON.conv_transpose(
        x,
        kernel,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transpose_kernel=transpose_kernel,
        precision=precision,
    )


def grey_axis_matrix(kernel: Array) -> Array:
    """Expands grey-axis weights to the equivalent real kernel.

    Each weight becomes a square block, by which `grey_axis_dense` multiplies a row of channels.

    Args:
        kernel: The scales s, then the angles θ in radians, of shape `(2, ..., I, O)`.

    Returns:
        An array of shape `(..., 3I, 3O)`.
    """
    return GREY_AXIS.matrix(kernel)


def grey_axis_dense(x: Array, kernel: Array, *, precision: lax.PrecisionLike = None) -> Array:
    """Applies a grey-axis dense map.

    Each output feature sums one term per input feature: an RGB feature scaled by s and rotated by θ
    about (1, 1, 1) (Zhu et al., 2018).

    Args:
        x: Input of shape `(..., 3I)`.
        kernel: The scales s, then the angles θ in radians, of shape `(2, I, O)`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., 3O)`.

    Examples:
        >>> ops.grey_axis_dense(jnp.ones((7, 9)), jnp.ones((2, 3, 5))).shape
        (7, 15)
    """
    return GREY_AXIS.dense(x, kernel, precision=precision)


def grey_axis_conv(
    x: Array,
    kernel: Array,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a grey-axis convolution over any number of spatial axes.

    Each output feature sums one term per tap and input feature: an RGB feature scaled by s and
    rotated by θ about (1, 1, 1) (Zhu et al., 2018).

    Args:
        x: Input of shape `(batch, *spatial, 3I)`.
        kernel: The scales s, then the angles θ in radians, of shape
            `(2, *kernel_size, I / groups, O)`.
        strides: Step between windows, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv`.
        dilation: Step between the taps of the kernel, once or per axis.
        input_dilation: Step between the elements of `x`, with zeros inserted between them.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 3O)`.

    Examples:
        >>> x, kernel = jnp.ones((1, 8, 8, 6)), jnp.ones((2, 3, 3, 2, 5))
        >>> ops.grey_axis_conv(x, kernel, strides=2).shape
        (1, 4, 4, 15)
    """
    return GREY_AXIS.conv(
        x,
        kernel,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
        precision=precision,
    )


def grey_axis_conv_transpose(
    x: Array,
    kernel: Array,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a transposed grey-axis convolution.

    Without `transpose_kernel`, each term is that of `grey_axis_conv`.

    Args:
        x: Input of shape `(batch, *spatial, 3I)`.
        kernel: The scales s, then the angles θ in radians, of shape
            `(2, *kernel_size, I / groups, O)`. With `transpose_kernel`, I and O are swapped.
        strides: Upsampling factor, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv_transpose`.
        dilation: Step between the taps of the kernel, once or per axis.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        transpose_kernel: Whether to compute the adjoint of `grey_axis_conv` with the same weights.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 3O)`.
    """
    return GREY_AXIS.conv_transpose(
        x,
        kernel,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transpose_kernel=transpose_kernel,
        precision=precision,
    )


def rotation_matrix(kernel: Array, scale: Array | None = None) -> Array:
    """Expands rotation weights to the equivalent real kernel.

    Each weight becomes a square block, by which `rotation_dense` multiplies a row of channels.

    Args:
        kernel: Quaternion weights of shape `(4, ..., I, O)`.
        scale: Scales of shape `kernel.shape[1:]`. The default is `1 / sqrt(fan_in)`.

    Returns:
        An array of shape `(..., 4I, 4O)`.
    """
    return ROTATION.matrix(kernel, scale)


def rotation_dense(
    x: Array, kernel: Array, scale: Array | None = None, *, precision: lax.PrecisionLike = None
) -> Array:
    """Applies a rotation dense map.

    Each output feature sums one term per input feature: `scale w x w* / |w|²`, which keeps the real
    part of x and rotates its vector part.

    Args:
        x: Input of shape `(..., 4I)`.
        kernel: Quaternion weights of shape `(4, I, O)`.
        scale: Scales of shape `kernel.shape[1:]`. The default is `1 / sqrt(fan_in)`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., 4O)`.

    Examples:
        >>> ops.rotation_dense(jnp.ones((7, 12)), jnp.ones((4, 3, 5))).shape
        (7, 20)
    """
    return ROTATION.dense(x, kernel, scale, precision=precision)


def rotation_conv(
    x: Array,
    kernel: Array,
    scale: Array | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a rotation convolution over any number of spatial axes.

    Each output feature sums one term per tap and input feature: `scale w x w* / |w|²`, which keeps
    the real part of x and rotates its vector part.

    Args:
        x: Input of shape `(batch, *spatial, 4I)`.
        kernel: Quaternion weights of shape `(4, *kernel_size, I / groups, O)`.
        scale: Scales of shape `kernel.shape[1:]`. The default is `1 / sqrt(fan_in)`.
        strides: Step between windows, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv`.
        dilation: Step between the taps of the kernel, once or per axis.
        input_dilation: Step between the elements of `x`, with zeros inserted between them.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 4O)`.

    Examples:
        >>> x, kernel = jnp.ones((1, 8, 8, 8)), jnp.ones((4, 3, 3, 2, 5))
        >>> ops.rotation_conv(x, kernel, strides=2).shape
        (1, 4, 4, 20)
    """
    return ROTATION.conv(
        x,
        kernel,
        scale,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
        precision=precision,
    )


def rotation_conv_transpose(
    x: Array,
    kernel: Array,
    scale: Array | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a transposed rotation convolution.

    Without `transpose_kernel`, each term is that of `rotation_conv`.

    Args:
        x: Input of shape `(batch, *spatial, 4I)`.
        kernel: Quaternion weights of shape `(4, *kernel_size, I / groups, O)`. With
            `transpose_kernel`, I and O are swapped.
        scale: Scales of shape `kernel.shape[1:]`. The default is `1 / sqrt(fan_in)`.
        strides: Upsampling factor, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv_transpose`.
        dilation: Step between the taps of the kernel, once or per axis.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        transpose_kernel: Whether to compute the adjoint of `rotation_conv` with the same weights.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, 4O)`.
    """
    return ROTATION.conv_transpose(
        x,
        kernel,
        scale,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transpose_kernel=transpose_kernel,
        precision=precision,
    )


def phm_matrix(kernel: Array, rule: Array) -> Array:
    """Expands parameterized hypercomplex weights to the equivalent real kernel.

    Each weight becomes a square block, by which `phm_dense` multiplies a row of channels.

    Args:
        kernel: Weights of shape `(n, ..., I, O)`.
        rule: Structure constants of shape `(n, n, n)`.

    Returns:
        An array of shape `(..., n I, n O)`.
    """
    return PHM.matrix(kernel, rule)


def phm_dense(
    x: Array, kernel: Array, rule: Array, *, precision: lax.PrecisionLike = None
) -> Array:
    """Applies a parameterized hypercomplex dense map.

    Each output feature sums one term per input feature: `y[b] = Σ w[c] rule[c, a, b] x[a]`, summed
    over c and a (Zhang et al., 2021).

    Args:
        x: Input of shape `(..., n I)`.
        kernel: Weights of shape `(n, I, O)`.
        rule: Structure constants of shape `(n, n, n)`.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(..., n O)`.

    Examples:
        >>> ops.phm_dense(jnp.ones((7, 6)), jnp.ones((2, 3, 5)), jnp.ones((2, 2, 2))).shape
        (7, 10)
    """
    return PHM.dense(x, kernel, rule, precision=precision)


def phm_conv(
    x: Array,
    kernel: Array,
    rule: Array,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a parameterized hypercomplex convolution over any number of spatial axes.

    Each output feature sums one term per tap and input feature: `y[b] = Σ w[c] rule[c, a, b] x[a]`,
    summed over c and a (Zhang et al., 2021).

    Args:
        x: Input of shape `(batch, *spatial, n I)`.
        kernel: Weights of shape `(n, *kernel_size, I / groups, O)`.
        rule: Structure constants of shape `(n, n, n)`.
        strides: Step between windows, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv`.
        dilation: Step between the taps of the kernel, once or per axis.
        input_dilation: Step between the elements of `x`, with zeros inserted between them.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, n O)`.

    Examples:
        >>> x, kernel = jnp.ones((1, 8, 8, 4)), jnp.ones((2, 3, 3, 2, 5))
        >>> ops.phm_conv(x, kernel, jnp.ones((2, 2, 2)), strides=2).shape
        (1, 4, 4, 10)
    """
    return PHM.conv(
        x,
        kernel,
        rule,
        strides=strides,
        padding=padding,
        dilation=dilation,
        input_dilation=input_dilation,
        groups=groups,
        precision=precision,
    )


def phm_conv_transpose(
    x: Array,
    kernel: Array,
    rule: Array,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes a transposed parameterized hypercomplex convolution.

    Without `transpose_kernel`, each term is that of `phm_conv`.

    Args:
        x: Input of shape `(batch, *spatial, n I)`.
        kernel: Weights of shape `(n, *kernel_size, I / groups, O)`. With `transpose_kernel`, I and
            O are swapped.
        rule: Structure constants of shape `(n, n, n)`.
        strides: Upsampling factor, once or per axis.
        padding: `"SAME"`, `"VALID"` or integers, as in `conv_transpose`.
        dilation: Step between the taps of the kernel, once or per axis.
        groups: Number of groups of whole features. `groups=I` is depthwise.
        transpose_kernel: Whether to compute the adjoint of `phm_conv` with the same weights.
        precision: As in `jax.lax`.

    Returns:
        An array of shape `(batch, *output_spatial, n O)`.
    """
    return PHM.conv_transpose(
        x,
        kernel,
        rule,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transpose_kernel=transpose_kernel,
        precision=precision,
    )
