"""Constructions of multiplication tables.

A table has the shape (n, n, n), and `table[a, b]` holds the components of basis element a times
basis element b. Basis element 0 is the identity.
"""

import itertools
import math

import numpy as np

# A table of 6 generators has 64³ entries, and a feature has 64 channels.
MAX_CLIFFORD_GENERATORS = 6


def create_cayley_dickson_table(*squares: int) -> np.ndarray:
    """Doubles the real numbers once for each of `squares`, the square of the new basis element.

    Each step multiplies pairs as `(a, b) (c, d) = (a c + square d* b, d a + b c*)`.
    """
    table = np.ones((1, 1, 1), int)
    for square in squares:
        size = len(table)
        conjugation = np.where(np.arange(size) == 0, 1, -1)[None, :, None]
        reversed_table = table.swapaxes(0, 1)
        # The axes are the left factor, the right factor and the product, each as (half, index).
        doubled = np.zeros((2, size) * 3, int)
        doubled[0, :, 0, :, 0] = table
        doubled[1, :, 1, :, 0] = square * conjugation * reversed_table
        doubled[0, :, 1, :, 1] = reversed_table
        doubled[1, :, 0, :, 1] = conjugation * table
        table = doubled.reshape((2 * size,) * 3)
    return table


def adjoin_commuting_unit(table: np.ndarray, square: int) -> np.ndarray:
    """Adds a commuting unit u to an algebra. The basis is the old one, then u times the old one."""
    return np.kron(create_cayley_dickson_table(square), table)


def create_clifford_table(p: int, q: int) -> np.ndarray:
    """Returns the table of p anticommuting generators that square to 1, then q that square to -1.

    The basis is their products, by grade and then lexicographically: 1, e1, e2, ..., e1 e2, ...
    """
    are_counts = all(isinstance(count, int | np.integer) and count >= 0 for count in (p, q))
    if not are_counts or p + q > MAX_CLIFFORD_GENERATORS:
        raise ValueError(
            f"p and q must be non-negative integers whose sum is at most "
            f"{MAX_CLIFFORD_GENERATORS}, got p={p!r} and q={q!r}."
        )
    squares = [1] * p + [-1] * q
    blades = [
        frozenset(generators)
        for grade in range(p + q + 1)
        for generators in itertools.combinations(range(p + q), grade)
    ]
    indices = {blade: index for index, blade in enumerate(blades)}
    table = np.zeros((len(blades),) * 3, int)
    for left, right in itertools.product(blades, repeat=2):
        swap_count = sum(a > b for a in left for b in right)
        sign = (-1) ** swap_count * math.prod(squares[generator] for generator in left & right)
        table[indices[left], indices[right], indices[left ^ right]] = sign
    return table
