"""Selects the PyTorch device that matches JAX's platform."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.measurement import uses_gpu

DEVICE = "cuda" if uses_gpu() else "cpu"
if DEVICE == "cuda":
    # TF32, which is also JAX's default on a GPU.
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True


def call_and_synchronize(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)` after the device has finished all queued work."""
    result = function(*arguments)
    getattr(torch, DEVICE).synchronize()
    return result
