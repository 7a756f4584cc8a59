"""The algebras of the linear layers: each is a product, with the shapes of its weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
from flax.linen import initializers as flax_initializers
from flax.typing import Initializer
from numpy.typing import ArrayLike

from qcnn_jax.nn import initializers
from qcnn_jax.ops import Product, algebras, decompositions
from qcnn_jax.ops.convolution.geometry import Shape
from qcnn_jax.ops.multiplication_tables import (
    adjoin_commuting_unit,
    create_cayley_dickson_table,
    create_clifford_table,
)

__all__ = [
    "COMPLEX",
    "COQUATERNION",
    "DUAL_QUATERNION",
    "GREY_AXIS",
    "HAMILTON",
    "OCTONION",
    "REAL",
    "ROTATION",
    "TESSARINE",
    "UNSCALED_ROTATION",
    "Algebra",
    "phm",
]

# A parameter's name -> its initializer and its shape.
type WeightSpecs = Mapping[str, tuple[Initializer, Shape]]


@dataclasses.dataclass(frozen=True, eq=False)
class Algebra:
    """The `algebra` of a `Dense`, a `Conv`, a `ConvTranspose` or a layer that is built on them.

    Attributes:
        product: Applies the weights.
        size: Number of real channels per feature.
        component_shape: The leading axes of the kernel, before `(*kernel_size, I, O)`.
        kernel_init: The default kernel initializer of the layers.
        extra_weights: Maps the shape `(*kernel_size, I, O)` to the initializer and shape, by
            parameter name, of each weight that `product` takes after the kernel.
        convert_init: Maps an initializer of real kernels to the initializers, by parameter name,
            that give a layer in this algebra the same gain. By default there are none.
    """

    product: Product
    size: int
    component_shape: Shape
    kernel_init: Initializer
    extra_weights: Callable[[Shape], WeightSpecs] = lambda _: {}
    convert_init: Callable[[Initializer], Mapping[str, Initializer]] = lambda _: {}

    @classmethod
    def from_table(
        cls, table: ArrayLike, decomposition: tuple[ArrayLike, ArrayLike] | None = None
    ) -> Self:
        """Creates an algebra from its multiplication table.

        Args:
            table: An array of shape `(n, n, n)`. `table[a][b]` holds the components of basis
                element a times basis element b. The weight is the left factor.
            decomposition: Matrices U and V of shape `(rank, n)`, such that each component of `w x`
                is a linear combination of the real products `(U @ w) * (V @ x)`. It is checked
                against `table`, and a CPU uses it in the layers where it is faster.

        Returns:
            An algebra with features of n channels, whose normal initializer has a gain of 2.

        Examples:
            >>> one, i = [1, 0], [0, 1]
            >>> nn.Algebra.from_table([[one, i], [i, [-1, 0]]]).size
            2
        """
        constants = np.array(table, float)
        if constants.ndim != 3 or len(set(constants.shape)) != 1 or not constants.any():
            raise ValueError(
                f"table must have the shape (n, n, n) and a nonzero entry, got {constants.shape}."
            )
        if not np.isfinite(constants).all():
            raise ValueError("table must have only finite entries.")
        size = len(constants)
        # A real initializer assumes that each of the n² entries of a block is one component.
        variance_factor = float(size**2 / np.square(constants).sum())
        return cls(
            Product.from_rule(constants, decomposition=decomposition),
            size,
            (size,),
            flax_initializers.variance_scaling(2 * variance_factor, "fan_in", "normal"),
            convert_init=lambda init: {
                "kernel": initializers.scale_initializer(init, math.sqrt(variance_factor))
            },
        )

    @classmethod
    @functools.lru_cache(maxsize=None, typed=True)
    def clifford(cls, p: int, q: int) -> Self:
        """Returns the Clifford algebra of signature (p, q).

        Its basis is the products of p + q anticommuting generators, by grade and then
        lexicographically: 1, e1, e2, e3, e1 e2, e1 e3, e2 e3, e1 e2 e3.

        Args:
            p: Number of generators that square to 1. They come first.
            q: Number of generators that square to -1. `p + q` is at most 6.

        Returns:
            An algebra with features of `2 ** (p + q)` channels, as from `from_table`.

        Examples:
            >>> nn.Algebra.clifford(3, 0).size
            8
        """
        return cls.from_table(create_clifford_table(p, q))

    def get_weight_specs(self, shape: Shape, kernel_init: Initializer | None = None) -> WeightSpecs:
        """Lists the weights of a layer, in the order in which `product` takes them.

        Args:
            shape: The layer's `(*kernel_size, I, O)`, with I and O counted in features.
            kernel_init: Replaces the algebra's kernel initializer.

        Returns:
            The initializer and the shape of each weight, by parameter name.
        """
        kernel_spec = (kernel_init or self.kernel_init, (*self.component_shape, *shape))
        return {"kernel": kernel_spec, **self.extra_weights(shape)}

    def match_gain(self, real_init: Initializer) -> Self:
        """Replaces the default initializers by the counterparts of a real one.

        Args:
            real_init: An initializer of real kernels.

        Returns:
            The same algebra, whose layers start with the gain of a real layer with `real_init`.
            Without a `convert_init`, its initializers are unchanged.
        """
        inits = self.convert_init(real_init)

        def get_extra_weights(shape: Shape) -> WeightSpecs:
            specs = self.extra_weights(shape).items()
            return {name: (inits.get(name, init), size) for name, (init, size) in specs}

        kernel_init = inits.get("kernel", self.kernel_init)
        return dataclasses.replace(self, kernel_init=kernel_init, extra_weights=get_extra_weights)


def _use_as_kernel_init(init: Initializer) -> Mapping[str, Initializer]:
    return {"kernel": init}


REAL = Algebra(
    algebras.REAL, 1, (), flax_initializers.lecun_normal(), convert_init=_use_as_kernel_init
)
"""The real numbers, with the kernel shape and the initializer of Flax's layers."""

HAMILTON = Algebra(
    algebras.HAMILTON, 4, (4,), initializers.polar_he(), convert_init=_use_as_kernel_init
)
"""Quaternions under the Hamilton product `ops.HAMILTON`, initialized by `polar_he`."""

COMPLEX = Algebra.from_table(create_cayley_dickson_table(-1), decompositions.COMPLEX_FACTORS)
"""Complex numbers (1, i), with i² = -1."""

TESSARINE = Algebra.from_table(
    adjoin_commuting_unit(create_cayley_dickson_table(-1), 1),
    decompositions.adjoin_unit_factors(
        decompositions.SPLIT_COMPLEX_FACTORS, decompositions.COMPLEX_FACTORS
    ),
)
"""Tessarines (1, i, j, k), which commute, with i² = -1, j² = 1 and k = i j."""

COQUATERNION = Algebra.from_table(
    create_cayley_dickson_table(-1, 1), decompositions.COQUATERNION_FACTORS
)
"""Coquaternions, or split quaternions, (1, i, j, k), with i² = -1, j² = 1 and k = i j = -j i."""

DUAL_QUATERNION = Algebra.from_table(
    adjoin_commuting_unit(create_cayley_dickson_table(-1, -1), 0),
    decompositions.adjoin_unit_factors(
        decompositions.DUAL_FACTORS, decompositions.QUATERNION_FACTORS
    ),
)
"""Dual quaternions p + ε q, as the four channels of p and then those of q, with ε² = 0."""

OCTONION = Algebra.from_table(
    create_cayley_dickson_table(-1, -1, -1),
    decompositions.double_factors(decompositions.QUATERNION_FACTORS),
)
"""Octonions p + q l, as the four channels of p and then those of q, with l² = -1."""

GREY_AXIS = Algebra(
    algebras.GREY_AXIS,
    3,
    (2,),
    initializers.grey_axis(),
    convert_init=lambda init: {"kernel": initializers.grey_axis(init)},
)
"""The scaled rotations of RGB features of `ops.GREY_AXIS`, initialized by `grey_axis`."""

# Four independent normal components give a uniformly random rotation.
UNSCALED_ROTATION = Algebra(algebras.ROTATION, 4, (4,), flax_initializers.normal(0.5))
"""The rotations of `ops.ROTATION`, with the fixed scale `1 / sqrt(fan_in)`."""

ROTATION = dataclasses.replace(
    UNSCALED_ROTATION,
    extra_weights=lambda shape: {"scale": (flax_initializers.he_normal(), shape)},
    convert_init=lambda init: {"scale": init},
)
"""The rotations of `ops.ROTATION`, with a learned parameter `scale` that starts He normal."""


@functools.cache
def phm(n: int) -> Algebra:
    """Returns the algebra of `ops.PHM`, whose structure constants are learned (Zhang et al., 2021).

    Args:
        n: Number of channels per feature.

    Returns:
        An algebra whose layers have a parameter `rule` of shape `(n, n, n)`.
    """
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"n must be a positive integer, got {n!r}.")
    extra_weights = {"rule": (initializers.phm_rule(), (n, n, n))}
    return Algebra(
        algebras.PHM,
        n,
        (n,),
        flax_initializers.he_normal(),
        lambda _: extra_weights,
        _use_as_kernel_init,
    )
