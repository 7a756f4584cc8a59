"""Applying a model with an output at each position to images of any size."""

import itertools
from collections.abc import Callable

import numpy as np

from qcnn_jax.data.image_resizing import pad_symmetric

# Pixels this close to a tile's inner edge lack context, so they are taken from the next tile.
_MARGIN = 32


def apply_tiled(
    function: Callable[[np.ndarray], np.ndarray], image: np.ndarray, tile_shape: tuple[int, ...]
) -> np.ndarray:
    """Applies `function` to overlapping tiles of one shape: one compilation, bounded memory."""
    padded = pad_symmetric(image, tile_shape)
    output = None
    rows, columns = (_get_tile_offsets(padded.shape[axis], tile_shape[axis]) for axis in (0, 1))
    for (top, top_margin), (left, left_margin) in itertools.product(rows, columns):
        tile = np.s_[top : top + tile_shape[0], left : left + tile_shape[1]]
        result = function(padded[tile])
        if output is None:
            output = np.empty((*padded.shape[:2], *result.shape[2:]), result.dtype)
        output[tile][top_margin:, left_margin:] = result[top_margin:, left_margin:]
    assert output is not None
    return output[: image.shape[0], : image.shape[1]]


def _get_tile_offsets(size: int, tile_size: int) -> list[tuple[int, int]]:
    """Returns the start of each tile on one axis, and the margin to discard after that start."""
    margin = min(_MARGIN, tile_size // 4)
    starts = [*range(0, size - tile_size, tile_size - 2 * margin), size - tile_size]
    return [(start, margin if start else 0) for start in starts]
