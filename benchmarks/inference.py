"""Times a loaded model's call on arrays against PyTorch's forward pass.

As a module, it takes an implementation, a preset and an image shape, and prints their timings.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measurement import (
    CUDA_GRAPH,
    EAGER,
    QCNN_JAX,
    get_torch_modes,
    measure_milliseconds,
    run_module,
)
from benchmarks.workloads import Workload, get_baseline_overrides

BATCH_SIZES = 1, 256


def _create_jax_predictor(preset: str, images: np.ndarray) -> Callable[[], Any]:
    import jax

    from qcnn_jax.config import flatten_config, load_config, validate_config
    from qcnn_jax.data import DataSpec
    from qcnn_jax.inference.predictors import Classifier
    from qcnn_jax.tasks.task_model import TaskModel

    config = validate_config(flatten_config(load_config(preset)) | get_baseline_overrides(preset))
    network = TaskModel(config, DataSpec(images.shape[1:], tuple("0123456789")))
    rng = np.random.default_rng(0)
    variables = jax.tree.map_with_path(
        lambda path, x: rng.normal(path[-1].key == "var", 0.05, x.shape).astype(x.dtype),
        network.abstract_variables,
    )
    return partial(Classifier(network, variables), images)


def _create_torch_predictor(preset: str, images: np.ndarray, mode: str) -> Callable[[], Any]:
    import torch

    from benchmarks.torch_device import DEVICE
    from benchmarks.torch_networks import NETWORKS

    model = NETWORKS[preset]().to(DEVICE).eval()
    # Freezing folds the block matrices and the normalization layers into the weights.
    options = {"freezing": True, "triton.cudagraphs": mode == CUDA_GRAPH}
    forward = model if mode == EAGER else torch.compile(model, dynamic=False, options=options)
    return torch.no_grad()(lambda: forward(torch.from_numpy(images).to(DEVICE) / 255).cpu())


def _measure_implementation(
    implementation: str, preset: str, shape: tuple[int, ...]
) -> dict[str, Any]:
    timings: dict[str, Any] = {}
    for batch_size in BATCH_SIZES:
        images = np.random.default_rng(0).integers(256, size=(batch_size, *shape), dtype=np.uint8)
        predict = (
            _create_jax_predictor(preset, images)
            if implementation == QCNN_JAX
            else _create_torch_predictor(preset, images, implementation)
        )
        start = time.perf_counter()
        predict()
        first_call_seconds = time.perf_counter() - start
        timings[str(batch_size)] = {
            "ms": measure_milliseconds(predict, min_seconds=0.5, warm_up=False),
            "first_call_seconds": first_call_seconds,
        }
    return timings


def compare_inference(workload: Workload) -> dict[str, Any]:
    """Returns each implementation's times and peak memory, and the speedup at each batch size."""
    arguments = workload.preset, *map(str, workload.image_shape)
    results = {
        name: run_module(__name__, name, *arguments) for name in (QCNN_JAX, *get_torch_modes())
    }
    ratios = {}
    for batch_size in map(str, BATCH_SIZES):
        jax_ms, *torch_ms = (timings[batch_size]["ms"] for timings in results.values())
        ratios[batch_size] = min(torch_ms) / jax_ms
        print(
            f"{workload.preset}, inference at batch {batch_size}: {ratios[batch_size]:.2f}x",
            file=sys.stderr,
        )
    return {"ratios": ratios, **results}


if __name__ == "__main__":
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    print(json.dumps(_measure_implementation(*sys.argv[1:3], tuple(map(int, sys.argv[3:])))))
