"""Times quaternion self-attention, forward and backward, beside PyTorch's forms of the same layer.

As a module, it prints the results as JSON. Each library runs in a subprocess of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measurement import QCNN_JAX, measure_milliseconds, run_module

# (batch, length, channels, heads)
SHAPES = [(64, 32, 64, 4), (32, 128, 128, 4), (8, 512, 256, 8), (1, 2048, 256, 4)]

_MODULE = "benchmarks.attention"
_PROJECTIONS = ("query", "key", "value", "out")
_MAX_RELATIVE_ERROR = 2e-3

# A variant's name -> a function that returns the output, and the gradients of x and of the kernels.
type _Variants = Mapping[str, Callable[[], Any]]


def _create_jax_variants(
    x: np.ndarray, kernels: np.ndarray, biases: np.ndarray, cotangent: np.ndarray, head_count: int
) -> _Variants:
    import jax

    from qcnn_jax import nn

    def apply(x: jax.Array, kernels: jax.Array, biases: jax.Array) -> jax.Array:
        params = {
            name: {"kernel": kernel, "bias": bias}
            for name, kernel, bias in zip(_PROJECTIONS, kernels, biases, strict=True)
        }
        return nn.QuaternionAttention(head_count).apply({"params": params}, x)

    @jax.jit
    def run_forward_backward(cotangent: jax.Array, *inputs: jax.Array) -> Any:
        y, backward = jax.vjp(apply, *inputs)
        return y, *backward(cotangent)

    arrays = jax.device_put((cotangent, x, kernels, biases))
    return {QCNN_JAX: lambda: jax.block_until_ready(run_forward_backward(*arrays))}


def _create_torch_variants(
    x: np.ndarray, kernels: np.ndarray, biases: np.ndarray, cotangent: np.ndarray, head_count: int
) -> _Variants:
    import torch
    from torch import Tensor
    from torch.nn import functional

    from benchmarks.torch_device import DEVICE, call_and_synchronize
    from benchmarks.torch_networks import expand_kernel

    inputs = [torch.tensor(a, device=DEVICE, requires_grad=True) for a in (x, kernels, biases)]
    output_gradient = torch.tensor(cotangent, device=DEVICE)

    def attend_by_matmul(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value

    def run_forward_backward(attend: Callable[..., Tensor]) -> Any:
        x, kernels, biases = inputs
        # The four kernels are expanded together, and the first three are applied together.
        matrix = expand_kernel(kernels.permute(1, 2, 0, 3).flatten(2)[:, None, None]).flatten(1)
        qkv_matrix, out_matrix = matrix.split(3 * x.shape[-1])
        qkv_bias, out_bias = biases.flatten().split(3 * x.shape[-1])
        qkv = functional.linear(x, qkv_matrix, qkv_bias).unflatten(-1, (3, head_count, -1))
        heads = attend(*qkv.permute(2, 0, 3, 1, 4))
        y = functional.linear(heads.transpose(1, 2).flatten(2), out_matrix, out_bias)
        return y.detach(), *torch.autograd.grad(y, inputs, output_gradient)

    forms = {"fused": functional.scaled_dot_product_attention, "matmul": attend_by_matmul}
    return {
        f"PyTorch, {name}": partial(call_and_synchronize, run_forward_backward, attend)
        for name, attend in forms.items()
    }


def _check_results(results: Any, reference_path: Path, name: str) -> None:
    """Saves the first variant's `results` to `reference_path`, and compares the others' to them."""
    arrays = [np.asarray(x.cpu() if hasattr(x, "cpu") else x) for x in results]
    if not reference_path.exists():
        np.savez(reference_path, *arrays)
    with np.load(reference_path) as reference:
        for actual, expected in zip(arrays, reference.values(), strict=True):
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            if not error < _MAX_RELATIVE_ERROR:
                raise SystemExit(
                    f"{name} has a relative error of {error:.1e} in {reference_path.stem}."
                )


def _format_shape(batch: int, length: int, channels: int, head_count: int) -> str:
    return f"{batch}x{length}x{channels}, {head_count} heads"


def _measure_library(library: str, directory: Path) -> dict[str, dict[str, float]]:
    """Returns the milliseconds of each shape in each of the library's variants, once checked."""
    create_variants = {"jax": _create_jax_variants, "torch": _create_torch_variants}[library]
    rng, times = np.random.default_rng(0), {}
    for batch, length, channels, head_count in SHAPES:
        name = _format_shape(batch, length, channels, head_count)
        x, cotangent = rng.standard_normal((2, batch, length, channels), np.float32)
        kernels = rng.standard_normal((4, 4, channels // 4, channels // 4), np.float32)
        biases = rng.standard_normal((4, channels), np.float32)
        variants = create_variants(x, kernels / channels**0.5, biases, cotangent, head_count)
        for variant, run in variants.items():
            _check_results(run(), directory / f"{name}.npz", variant)
        times[name] = {variant: measure_milliseconds(run) for variant, run in variants.items()}
    return times


def compare_attention(round_count: int) -> list[dict[str, Any]]:
    """Returns each shape's median times, and the speedup over PyTorch's fastest variant."""
    with tempfile.TemporaryDirectory() as directory:
        runs = [
            run_module(_MODULE, f"--library={library}", f"--directory={directory}")
            for _ in range(round_count)
            for library in ("jax", "torch")
        ]
    rows = []
    for name in (_format_shape(*shape) for shape in SHAPES):
        times = {
            variant: statistics.median(run[name][variant] for run in runs if variant in run[name])
            for variant in runs[0][name] | runs[1][name]
        }
        milliseconds = times.pop(QCNN_JAX)
        ratio = min(times.values()) / milliseconds
        rows.append({"layer": name, "ms": milliseconds, "torch_ms": times, "ratio": ratio})
        print(f"attention {name}: {ratio:.2f}x", file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {_MODULE}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="repetitions of each timing")
    parser.add_argument("--library", choices=["jax", "torch"], help=argparse.SUPPRESS)
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.library:
        print(json.dumps({"attention": compare_attention(options.rounds)}, indent=2))
        return
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    print(json.dumps(_measure_library(options.library, options.directory)))


if __name__ == "__main__":
    main()
