"""Dense and convolutional maps in any algebra, from the expansion of weights to a real kernel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution import conv, conv_transpose
from qcnn_jax.ops.convolution.geometry import Padding, PerAxis
from qcnn_jax.ops.decompositions import Decomposition
from qcnn_jax.ops.dense import dispatch_dense
from qcnn_jax.ops.kernels import DecomposedKernel, StructureConstants, expand_components


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """The action of a weight on a feature of n adjacent channels.

    A product gives a dense map, a convolution and a transposed convolution from I input features
    to O output features.

    Attributes:
        factors: Maps a kernel and any extra weights to components of shape `(C, ..., I, O)` and
            structure constants of shape `(C, n, n)`. The real kernel is the sum over C of their
            Kronecker products.
        decomposition: A form of constant `factors` with fewer real products, which a CPU uses in
            the layers where it is faster. `from_rule` creates it.

    Examples:
        >>> complex_product = ops.Product.from_rule(np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]]]))
        >>> i = jnp.array([0.0, 1.0])
        >>> complex_product.dense(i, i.reshape(2, 1, 1)).tolist()
        [-1.0, 0.0]
    """

    factors: Callable[..., tuple[Array, StructureConstants]]
    decomposition: Decomposition | None = None

    @classmethod
    def from_rule(
        cls,
        rule: np.ndarray,
        name: str = "The",
        decomposition: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> Self:
        """Creates the product whose kernel holds the components themselves.

        Args:
            rule: Structure constants of shape `(C, n, n)`. Entry `[c, a, b]` multiplies a weight's
                component c from input channel a to output channel b.
            name: The words before "kernel" in the error message for a wrong kernel shape.
            decomposition: Matrices U and V of shape `(rank, n)`, such that each output channel is a
                linear combination of the real products `(U @ w) * (V @ x)`. It needs C = n.

        Returns:
            A product that takes a kernel of shape `(C, ..., I, O)`.
        """
        return cls(
            lambda kernel: (validate_kernel(kernel, len(rule), name), rule),
            None if decomposition is None else Decomposition.solve(rule, decomposition),
        )

    def matrix(self, kernel: Array, *extra_weights: Array | None) -> Array:
        """Expands the weights to a real kernel.

        Args:
            kernel: Weights whose shape ends in `(I, O)`.
            *extra_weights: Further arguments of `factors`.

        Returns:
            The real kernel, of shape `(..., n I, n O)`.
        """
        return _expand_kernel(self, (kernel, *extra_weights))

    def dense(
        self,
        x: Array,
        kernel: Array,
        *extra_weights: Array | None,
        precision: lax.PrecisionLike = None,
    ) -> Array:
        """Sums, for each output feature, the products of its weights with the input features.

        Args:
            x: Input of shape `(..., n I)`.
            kernel: Weights whose shape ends in `(I, O)`.
            *extra_weights: Further arguments of `factors`.
            precision: As in `jax.lax`.

        Returns:
            An array of shape `(..., n O)`.
        """
        return _apply_dense(self, x, (kernel, *extra_weights), precision)

    def conv(
        self,
        x: Array,
        kernel: Array,
        *extra_weights: Array | None,
        strides: PerAxis = 1,
        padding: Padding = "SAME",
        dilation: PerAxis = 1,
        input_dilation: PerAxis = 1,
        groups: int = 1,
        precision: lax.PrecisionLike = None,
    ) -> Array:
        """Applies `ops.conv` with the real kernel.

        Args:
            x: Input of shape `(batch, *spatial, n I)`.
            kernel: Weights whose shape ends in `(*kernel_size, I / groups, O)`.
            *extra_weights: Further arguments of `factors`.
            strides: Step between windows.
            padding: As in `ops.conv`.
            dilation: Step between the taps of the kernel.
            input_dilation: Step between the elements of `x`.
            groups: Number of groups of whole features.
            precision: As in `jax.lax`.

        Returns:
            An array of shape `(batch, *output_spatial, n O)`.
        """
        return conv(
            x,
            self._prepare_kernel(kernel, extra_weights, groups),
            strides=strides,
            padding=padding,
            dilation=dilation,
            input_dilation=input_dilation,
            groups=groups,
            precision=precision,
        )

    def conv_transpose(
        self,
        x: Array,
        kernel: Array,
        *extra_weights: Array | None,
        strides: PerAxis = 1,
        padding: Padding = "SAME",
        dilation: PerAxis = 1,
        groups: int = 1,
        transpose_kernel: bool = False,
        precision: lax.PrecisionLike = None,
    ) -> Array:
        """Applies `ops.conv_transpose` with the real kernel.

        Args:
            x: Input of shape `(batch, *spatial, n I)`.
            kernel: Weights whose shape ends in `(*kernel_size, I / groups, O)`, or in
                `(*kernel_size, O / groups, I)` with `transpose_kernel`.
            *extra_weights: Further arguments of `factors`.
            strides: Upsampling factor.
            padding: As in `ops.conv_transpose`.
            dilation: Step between the taps of the kernel.
            groups: Number of groups of whole features.
            transpose_kernel: Whether to compute the adjoint of `conv` with the same weights.
            precision: As in `jax.lax`.

        Returns:
            An array of shape `(batch, *output_spatial, n O)`.
        """
        return conv_transpose(
            x,
            self._prepare_kernel(kernel, extra_weights, groups),
            strides=strides,
            padding=padding,
            dilation=dilation,
            groups=groups,
            transpose_kernel=transpose_kernel,
            precision=precision,
        )

    def _prepare_kernel(
        self, kernel: Array, extra_weights: tuple[Array | None, ...], groups: int
    ) -> Array | DecomposedKernel:
        if self.decomposition and groups == 1:
            components, _ = self.factors(*jax.tree.map(promote_to_float, (kernel, *extra_weights)))
            return DecomposedKernel(components, self.decomposition)
        matrix = self.matrix(kernel, *extra_weights)
        # `groups` could divide the real channels and still split a feature between two groups.
        if groups > 0 and kernel.shape[-1] % groups:
            raise ValueError(
                f"{kernel.shape[-1]} output features do not split into {groups} groups."
            )
        return matrix


def validate_kernel(kernel: Array, component_count: int, name: str) -> Array:
    """Returns `kernel`. Raises `ValueError` unless its shape is (component_count, ..., in, out)."""
    if kernel.ndim < 3 or len(kernel) != component_count:
        raise ValueError(
            f"{name} kernel has shape ({component_count}, ..., in, out), got {kernel.shape}."
        )
    return kernel


@functools.partial(jax.jit, static_argnames="product")
def _expand_kernel(product: Product, weights: tuple[Array, ...]) -> Array:
    return expand_components(*product.factors(*jax.tree.map(promote_to_float, weights)))


@functools.partial(jax.jit, static_argnames=("product", "precision"))
def _apply_dense(
    product: Product, x: Array, weights: tuple[Array, ...], precision: lax.PrecisionLike
) -> Array:
    components, constants = product.factors(*jax.tree.map(promote_to_float, weights))
    size = constants.shape[-1]
    if components.ndim != 3 or x.shape[-1:] != (size * components.shape[1],):
        raise ValueError(
            f"A dense map takes x (..., {size} * in) and a kernel that ends in (in, out), counted "
            f"in features of {size} channels, got shapes {x.shape} and {weights[0].shape}."
        )
    return dispatch_dense(
        promote_to_float(x), components, constants, product.decomposition, precision
    )
