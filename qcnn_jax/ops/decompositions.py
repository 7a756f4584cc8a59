"""Bilinear decompositions, which multiply in an algebra with fewer real products than n².

A decomposition of rank R is three matrices of shape (R, n), such that
w x = output_factors.T @ ((weight_factors @ w) * (input_factors @ x)). It never commutes two
factors, so it also holds when the components of w and x are matrices.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

# Rounding restores the exact zeros and ones of a solution, within the resolution of float64.
_DECIMALS = 14
_TOLERANCE = 1e-12


class Factors(NamedTuple):
    """Row r of each matrix combines components into one operand of real product r."""

    weights: np.ndarray
    inputs: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Decomposition:
    """Structure constants of shape (n, n, n), and the matrices that reproduce them."""

    rule: np.ndarray
    weight_factors: np.ndarray
    input_factors: np.ndarray
    output_factors: np.ndarray

    @classmethod
    def solve(cls, rule: np.ndarray, factors: tuple[ArrayLike, ArrayLike]) -> Self:
        """Finds the output factors. Raises `ValueError` if none reproduce `rule`."""
        size = rule.shape[-1]
        if rule.shape != (size,) * 3:
            raise ValueError(f"decomposition needs a rule of shape (n, n, n), got {rule.shape}.")
        matrices = [np.array(matrix, float) for matrix in factors]
        shapes = [matrix.shape for matrix in matrices]
        if len(shapes) != 2 or shapes[0] != shapes[1] or shapes[0][1:] != (size,):
            raise ValueError(
                f"decomposition must be two matrices of shape (rank, {size}), got shapes {shapes}."
            )
        if not np.isfinite(np.stack(matrices)).all():
            raise ValueError("decomposition must have only finite entries.")
        weights, inputs = matrices
        if not 0 < len(weights) < size**2:
            raise ValueError(
                f"decomposition must have a rank from 1 to {size**2 - 1}, to take fewer products "
                f"than the block matrix, got {len(weights)}."
            )
        products = np.einsum("rc,ra->car", weights, inputs).reshape(size**2, -1)
        expected = rule.reshape(size**2, size)
        outputs = np.linalg.lstsq(products, expected, rcond=None)[0].round(_DECIMALS)
        if (error := abs(products @ outputs - expected).max()) > _TOLERANCE * abs(rule).max():
            raise ValueError(
                f"No combination of the {len(weights)} products of decomposition reproduces the "
                f"multiplication table: the best one has an error of {error:.2g}."
            )
        return cls(rule, weights, inputs, outputs)

    @functools.cached_property
    def adjoint(self) -> "Decomposition":
        """The decomposition of the transposed blocks."""
        rule = self.rule.swapaxes(1, 2)
        return Decomposition(rule, self.weight_factors, self.output_factors, self.input_factors)

    @property
    def rank(self) -> int:
        """The number of real products."""
        return len(self.weight_factors)

    @property
    def size(self) -> int:
        """The number of components, n."""
        return len(self.rule)


def adjoin_unit_factors(unit: Factors, factors: Factors) -> Factors:
    """Returns the factors for `adjoin_commuting_unit`, from those of the algebra (1, `unit`)."""
    return Factors(*map(np.kron, unit, factors))


def double_factors(factors: Factors) -> Factors:
    """Returns the factors after a Cayley-Dickson step, which takes four products of halves."""
    left, right = factors
    conjugation = np.where(np.arange(left.shape[1]) == 0, 1, -1)
    # For a weight (a, b) and an input (c, d), the products are a c, d* b, d a and b c*.
    first, second = np.eye(2)
    weights = [(first, left), (second, right), (first, right), (second, left)]
    inputs = [
        (first, right),
        (second, left * conjugation),
        (second, left),
        (first, right * conjugation),
    ]
    return Factors(*(np.vstack([np.kron(*term) for term in terms]) for terms in (weights, inputs)))


_SUM_AND_DIFFERENCE = np.array([[1, 1], [1, -1]])
_HADAMARD = np.kron(_SUM_AND_DIFFERENCE, _SUM_AND_DIFFERENCE)
_KARATSUBA = np.array([[1, 0], [0, 1], [1, 1]])
# Coquaternions are the real 2x2 matrices. These are their entries, in row-major order.
_MATRIX_ENTRIES = np.array([[1, 0, 1, 0], [0, 1, 0, -1], [0, -1, 0, -1], [1, 0, -1, 0]])
# The sum of three channels is invariant under a cyclic shift, and the rest is a complex number.
_SUM_AND_DIFFERENCES = np.array([[1, 1, 1], [1, -1, 0], [0, 1, -1], [-1, 0, 1]])

COMPLEX_FACTORS = Factors(_KARATSUBA, _KARATSUBA)
SPLIT_COMPLEX_FACTORS = Factors(_SUM_AND_DIFFERENCE, _SUM_AND_DIFFERENCE)
DUAL_FACTORS = Factors(np.eye(2)[[0, 0, 1]], np.eye(2)[[0, 1, 0]])
CYCLIC_FACTORS = Factors(_SUM_AND_DIFFERENCES, _SUM_AND_DIFFERENCES)
# Four products give the table without its signs, and four more correct those.
QUATERNION_FACTORS = Factors(
    np.vstack([_HADAMARD, np.eye(4)]), np.vstack([_HADAMARD, np.eye(4)[[0, 3, 1, 2]]])
)
COQUATERNION_FACTORS = Factors(
    np.repeat(_MATRIX_ENTRIES, 2, axis=0), np.tile(_MATRIX_ENTRIES, (2, 1))
)
