"""Times real convolutions of random shapes, forward and backward.

As a module, it takes "jax" or "torch", a seed and a shape count, and prints that library's timings.
"""

import itertools
import json
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measurement import measure_milliseconds, run_module

_GFLOP_RANGE = 0.1, 50
_MAX_ELEMENTS = 2**25
_MAX_LENGTH_BY_RANK = {1: 16_384, 2: 224, 3: 48}


class ConvShape(NamedTuple):
    """A convolution with the same kernel size, stride, dilation and padding on every axis."""

    batch_size: int
    spatial_shape: tuple[int, ...]
    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int
    dilation: int
    groups: int

    @property
    def padding(self) -> int:
        return (self.kernel_size - 1) * self.dilation // 2

    @property
    def output_shape(self) -> tuple[int, ...]:
        size_change = 2 * self.padding - (self.kernel_size - 1) * self.dilation - 1
        return (
            self.batch_size,
            *((n + size_change) // self.stride + 1 for n in self.spatial_shape),
            self.out_channels,
        )

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (
            *[self.kernel_size] * len(self.spatial_shape),
            self.in_channels // self.groups,
            self.out_channels,
        )

    @property
    def gflop(self) -> float:
        """The GFLOP of a direct forward pass, input gradient and kernel gradient."""
        return 6e-9 * math.prod(self.output_shape) * math.prod(self.kernel_shape[:-1])

    def create_arrays(self) -> list[np.ndarray]:
        """Returns an input, a kernel and the output's gradient, channels-last."""
        shapes = (
            (self.batch_size, *self.spatial_shape, self.in_channels),
            self.kernel_shape,
            self.output_shape,
        )
        return [np.random.default_rng(0).random(s, np.float32) - 0.5 for s in shapes]


def sample_shapes(seed: int, count: int) -> list[ConvShape]:
    """Returns `count` random convolutions within the limits on GFLOP and array size."""
    rng = random.Random(seed)

    def sample_log_uniform(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    def generate_candidates() -> Iterator[ConvShape]:
        while True:
            rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 1, 2, 4, 16, 0])
            channel_multiple = max(groups, 4)
            in_channels, out_channels = (
                channel_multiple * sample_log_uniform(1, 1024 // channel_multiple) for _ in range(2)
            )
            shape = ConvShape(
                sample_log_uniform(1, 128),
                tuple(sample_log_uniform(7, _MAX_LENGTH_BY_RANK[rank]) for _ in range(rank)),
                in_channels,
                out_channels if groups else in_channels,
                rng.choice([1, 2, 3, 3, 3, 4, 5, 6, 7, 8, 9]),
                rng.choice([1, 1, 1, 2, 2, 3]),
                rng.choice([1, 1, 1, 2, 3]),
                groups or in_channels,  # 0 selects a depthwise convolution.
            )
            sizes = (
                shape.batch_size * math.prod(shape.spatial_shape) * in_channels,
                math.prod(shape.output_shape),
            )
            if _GFLOP_RANGE[0] <= shape.gflop <= _GFLOP_RANGE[1] and max(sizes) <= _MAX_ELEMENTS:
                yield shape

    return list(itertools.islice(generate_candidates(), count))


def _create_jax_variants(shape: ConvShape) -> list[Callable[[], Any]]:
    import jax

    from qcnn_jax import ops

    options = {name: getattr(shape, name) for name in ("padding", "dilation", "groups")}

    @jax.jit
    def run_forward_backward(x: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> Any:
        y, backward = jax.vjp(lambda *a: ops.conv(*a, strides=shape.stride, **options), x, kernel)
        return y, *backward(cotangent)

    arrays = jax.device_put(shape.create_arrays())
    return [lambda: jax.block_until_ready(run_forward_backward(*arrays))]


def _create_torch_variants(shape: ConvShape) -> list[Callable[[], Any]]:
    import torch

    from benchmarks.torch_device import DEVICE, call_and_synchronize

    conv = getattr(torch.nn.functional, f"conv{len(shape.spatial_shape)}d")
    x, kernel, cotangent = (torch.tensor(array, device=DEVICE) for array in shape.create_arrays())
    channels_last = [
        array.movedim(-1, 1) for array in (x, kernel.movedim(-1, 0).contiguous(), cotangent)
    ]

    def create_variant(
        x: torch.Tensor, kernel: torch.Tensor, cotangent: torch.Tensor
    ) -> Callable[[], Any]:
        inputs = x.detach().requires_grad_(), kernel.detach().requires_grad_()

        def run_forward_backward() -> Any:
            y = conv(*inputs, None, shape.stride, shape.padding, shape.dilation, shape.groups)
            return y.detach(), *torch.autograd.grad(y, inputs, cotangent)

        return partial(call_and_synchronize, run_forward_backward)

    return [
        create_variant(*channels_last),
        create_variant(*(array.contiguous() for array in channels_last)),
    ]


def _measure_library(library: str, shape: ConvShape) -> dict[str, Any]:
    """Returns the time of the library's fastest variant, and the RMS of its three results."""
    variants = {"jax": _create_jax_variants, "torch": _create_torch_variants}[library](shape)
    norms = [float((array**2).mean()) ** 0.5 for array in variants[0]()]
    times = [
        measure_milliseconds(variant, warm_up=variant is not variants[0]) for variant in variants
    ]
    return {"ms": min(times), "norms": norms}


def compare_shapes(seed: int, count: int) -> dict[str, Any]:
    """Returns the speedup on each shape, after checking that both libraries' results agree."""
    results = (
        run_module(__name__, library, str(seed), str(count))["rows"] for library in ("jax", "torch")
    )
    rows = []
    for shape, jax_result, torch_result in zip(sample_shapes(seed, count), *results, strict=True):
        np.testing.assert_allclose(
            jax_result["norms"], torch_result["norms"], rtol=2e-3, err_msg=str(shape)
        )
        times = {
            "ms": jax_result["ms"],
            "torch_ms": torch_result["ms"],
            "ratio": torch_result["ms"] / jax_result["ms"],
        }
        rows.append(shape._asdict() | {"gflop": shape.gflop} | times)
    ratios = [row["ratio"] for row in rows]
    summary = {"median": statistics.median(ratios), "worst": min(ratios), "best": max(ratios)}
    print("sweep:", *(f"{name} {x:.2f}x" for name, x in summary.items()), file=sys.stderr)
    return {"seed": seed, **summary, "under_half": sum(r < 0.5 for r in ratios), "shapes": rows}


if __name__ == "__main__":
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    shapes = sample_shapes(*map(int, sys.argv[2:]))
    print(json.dumps({"rows": [_measure_library(sys.argv[1], shape) for shape in shapes]}))
