"""The expansion of a kernel's components to the block matrix that defines its product."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qcnn_jax.ops.decompositions import Decomposition

# Shape (C, n, n). Entry [c, a, b] multiplies a weight's component c from channel a to channel b.
type StructureConstants = np.ndarray | Array

# Beyond the octonions' table, one operation for each entry of a block takes too long to compile.
_MAX_UNROLLED_CONSTANTS = 8**3


def contract_components(
    components: Array, constants: StructureConstants, axes: tuple[int, int]
) -> Array:
    """Sums components[c] * constants[c, a, b] over c. `axes`, negative and sorted, hold a and b."""
    if isinstance(constants, np.ndarray) and constants.size > _MAX_UNROLLED_CONSTANTS:
        constants = jnp.asarray(constants, components.dtype)
    if not isinstance(constants, np.ndarray):
        # Weights must not be rounded to TF32 before they are used.
        contracted = jnp.tensordot(constants, components, (0, 0), precision="highest")
        return jnp.moveaxis(contracted, (0, 1), axes)

    # Fixed constants are mostly zeros, so indexing is several times faster than a product.
    def compute_entry(coefficients: list[float]) -> Array:
        terms = [value * components[c] for c, value in enumerate(coefficients) if value]
        return functools.reduce(jnp.add, terms or [jnp.zeros_like(components[0])])

    rows = np.moveaxis(constants, 0, -1).tolist()
    return jnp.stack([jnp.stack([*map(compute_entry, row)], axes[1]) for row in rows], axes[0])


def expand_components(components: Array, constants: StructureConstants) -> Array:
    """Returns the block matrix: (C, ..., I, O) -> (..., n I, n O)."""
    blocks = contract_components(components, constants, axes=(-3, -1))
    *kernel_size, in_features, size, out_features, _ = blocks.shape
    return blocks.reshape(*kernel_size, in_features * size, out_features * size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecomposedKernel:
    """A real kernel that stays as components (n, ..., I, O) until the planner has seen it."""

    components: Array
    decomposition: Decomposition = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the block matrix."""
        size, *kernel_size, in_features, out_features = self.components.shape
        return *kernel_size, size * in_features, size * out_features

    def expand(self) -> Array:
        """Returns the block matrix."""
        return expand_components(self.components, self.decomposition.rule)

    def pack(self) -> Array:
        """Returns the components as (..., I n, O), whose rows correspond to input channels."""
        packed = jnp.moveaxis(self.components, 0, -2)
        return packed.reshape(*self.shape[:-1], packed.shape[-1])
