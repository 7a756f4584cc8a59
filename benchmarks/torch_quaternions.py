"""Quaternion maps in PyTorch, with Flax's parameter shapes."""

import torch
from torch import Tensor


def expand_kernel(weight: Tensor) -> Tensor:
    """(4, height, width, I, O) -> (4O, 4I, height, width), stored channels-last."""
    a, b, c, d = weight.permute(0, 4, 1, 2, 3)
    rows = [[a, -b, -c, -d], [b, a, -d, c], [c, d, a, -b], [d, -c, b, a]]
    blocks = torch.stack([torch.stack(row, -1) for row in rows], 1)
    return blocks.flatten(0, 1).flatten(-2).permute(0, 3, 1, 2)


def quaternion_dense(x: Tensor, weight: Tensor) -> Tensor:
    """Expands the input rather than the far larger weights, as the JAX implementation does."""
    r, i, j, k = x.unflatten(1, (-1, 4)).unbind(-1)
    rows = [[r, -i, -j, -k], [i, r, k, -j], [j, -k, r, i], [k, j, -i, r]]
    blocks = torch.stack([torch.cat(row, 1) for row in rows], 1)
    return (blocks @ weight.flatten(0, 1)).transpose(1, 2).flatten(1)
