"""Times single layers, forward and backward: under jit, in a scan, and eagerly via ops and nn.

The real layer of the same width is timed under jit, as the variant "real".

As a module, it takes "jax" or "torch", and prints that library's milliseconds for each layer.
"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measurement import measure_milliseconds, run_module

# Hamilton layers: (input shape, output channels, kernel size or 0 for a dense layer).
LAYERS = [
    ((32, 32, 32, 64), 64, 3),
    ((8, 56, 56, 64), 128, 3),
    ((32, 16, 16, 128), 128, 3),
    ((16, 13, 19, 192), 160, 3),
    ((64, 8, 8, 256), 256, 3),
    ((32, 7, 7, 512), 512, 3),
    ((16, 16, 16, 512), 512, 3),
    ((16, 8, 8, 1024), 1024, 3),
    ((32, 28, 28, 64), 128, 1),
    ((32, 14, 14, 256), 512, 1),
    ((32, 14, 14, 512), 512, 1),
    ((32, 7, 7, 1024), 1024, 1),
    ((16, 4096), 1024, 0),
    ((256, 1024), 1024, 0),
    ((4096, 256), 512, 0),
    ((4096, 512), 512, 0),
    ((1024, 2048), 2048, 0),
]


def _format_layer_name(shape: tuple[int, ...], out_channels: int, kernel_size: int) -> str:
    kind = f"{kernel_size}x{kernel_size}" if kernel_size else "dense"
    return f"{kind}, {'x'.join(map(str, shape))} to {out_channels}"


def _measure_jax_variants(x: np.ndarray, kernel: np.ndarray) -> dict[str, float]:
    import jax

    from qcnn_jax import nn, ops

    features, spatial_shape = 4 * kernel.shape[-1], kernel.shape[1:-2]
    layer = (
        nn.QuaternionConv(features, spatial_shape)
        if spatial_shape
        else nn.QuaternionDense(features)
    )
    product = ops.quaternion_conv if spatial_shape else ops.quaternion_dense
    arguments = {"params": {"kernel": kernel, "bias": np.ones(features, np.float32)}}, x
    arguments = jax.device_put(arguments)
    inputs = arguments, jax.jit(layer.apply)(*arguments)

    def apply_ops(variables: Any, x: jax.Array) -> jax.Array:
        return product(x, variables["params"]["kernel"]) + variables["params"]["bias"]

    def run_forward_backward(apply: Callable[..., jax.Array], inputs: Any) -> Any:
        y, backward = jax.vjp(apply, *inputs[0])
        return y, backward(inputs[1])

    def run_scan(inputs: Any) -> Any:
        return jax.lax.scan(
            lambda _, item: (None, run_forward_backward(layer.apply, item)), None, inputs
        )

    def time_call(call: Callable[[Any], Any], inputs: Any) -> float:
        return measure_milliseconds(lambda: jax.block_until_ready(call(inputs)))

    real_layer = nn.Conv(features, spatial_shape) if spatial_shape else nn.Dense(features)
    real_variables = {"params": arguments[0]["params"] | {"kernel": ops.block_matrix(kernel)}}
    real_inputs = (real_variables, arguments[1]), inputs[1]
    stacked_inputs = jax.tree.map(lambda array: jax.numpy.stack([array, array]), inputs)
    return {
        "jit": time_call(jax.jit(partial(run_forward_backward, layer.apply)), inputs),
        "real": time_call(jax.jit(partial(run_forward_backward, real_layer.apply)), real_inputs),
        "scan": time_call(jax.jit(run_scan), stacked_inputs) / 2,
        "ops": time_call(partial(run_forward_backward, apply_ops), inputs),
        "nn": time_call(partial(run_forward_backward, layer.apply), inputs),
    }


def _measure_torch_variants(x: np.ndarray, kernel: np.ndarray) -> dict[str, float]:
    import torch
    from torch.nn import functional

    from benchmarks.torch_device import DEVICE, call_and_synchronize
    from benchmarks.torch_quaternions import expand_kernel, quaternion_dense

    arguments = x, kernel, np.ones(4 * kernel.shape[-1], np.float32)
    x, kernel, bias = inputs = tuple(
        torch.tensor(array, device=DEVICE, requires_grad=True) for array in arguments
    )

    def time_layer(layer: Callable[[], torch.Tensor]) -> float:
        cotangent = layer().detach()
        return measure_milliseconds(
            lambda: call_and_synchronize(torch.autograd.grad, layer(), inputs, cotangent)
        )

    def apply_conv() -> torch.Tensor:
        padding = kernel.shape[1] // 2
        return functional.conv2d(
            x.permute(0, 3, 1, 2), expand_kernel(kernel), bias, padding=padding
        )

    def apply_matmul() -> torch.Tensor:
        matrix = expand_kernel(kernel.reshape(4, 1, 1, *kernel.shape[-2:]))
        return functional.linear(x, matrix.flatten(1), bias)

    if x.ndim == 2:
        variants = {
            "matmul": apply_matmul,
            "expanded input": lambda: quaternion_dense(x, kernel) + bias,
        }
    else:
        variants = {"conv": apply_conv} | ({"matmul": apply_matmul} if kernel.shape[1] == 1 else {})
    return {name: time_layer(variant) for name, variant in variants.items()}


def _measure_library(library: str) -> dict[str, dict[str, float]]:
    """Returns the milliseconds of each layer in each of the library's variants."""
    measure_variants = {"jax": _measure_jax_variants, "torch": _measure_torch_variants}[library]
    rng, times = np.random.default_rng(0), {}
    for shape, out_channels, kernel_size in LAYERS:
        kernel = (4, *[kernel_size] * (len(shape) - 2), shape[-1] // 4, out_channels // 4)
        arrays = (rng.standard_normal(s, np.float32) for s in (shape, kernel))
        times[_format_layer_name(shape, out_channels, kernel_size)] = measure_variants(*arrays)
    return times


def compare_layers(round_count: int) -> list[dict[str, Any]]:
    """Returns each layer's median times, and the speedups over PyTorch's fastest variant."""
    runs = [
        [run_module(__name__, library) for library in ("jax", "torch")] for _ in range(round_count)
    ]
    rows = []
    for name in (_format_layer_name(*layer) for layer in LAYERS):
        jax_ms, torch_ms = (
            {
                variant: statistics.median(run[index][name][variant] for run in runs)
                for variant in times[name]
            }
            for index, times in enumerate(runs[0])
        )
        ratios = {variant: min(torch_ms.values()) / time for variant, time in jax_ms.items()}
        rows.append({"layer": name, "ms": jax_ms, "torch_ms": torch_ms, "ratios": ratios})
        print(
            f"{name}:", *(f"{variant} {x:.2f}x" for variant, x in ratios.items()), file=sys.stderr
        )
    return rows


if __name__ == "__main__":
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    print(json.dumps(_measure_library(sys.argv[1])))
