"""Prints the images per second of a preset's training step in each given PyTorch mode."""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.measurement import COMPILED, CUDA_GRAPH, EAGER
from benchmarks.torch_device import DEVICE, call_and_synchronize
from benchmarks.torch_networks import NETWORKS

# Synchronizing after every step would leave a GPU idle, unlike a real training loop.
_STEPS_PER_SAMPLE = 32 if DEVICE == "cuda" else 1
_WARM_UP_SAMPLES = 3


def create_train_step(
    preset: str, batch_size: int, precision: str, mode: str
) -> Callable[[], None]:
    """Returns a function that runs one training step on random images."""
    model = NETWORKS[preset]().to(DEVICE)
    optimizer = model.create_optimizer()
    forward = model.compute_loss if mode == EAGER else torch.compile(model.compute_loss)
    images = torch.rand(batch_size, *model.image_shape, device=DEVICE)

    def step() -> None:
        labels = torch.randint(10, (batch_size,), device=DEVICE)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward(images, labels)
        loss.backward()
        optimizer.step()

    if mode != CUDA_GRAPH:
        return step
    optimizer.param_groups[0]["capturable"] = True
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    # The graph does not own its tensors, so keep the closure that references them alive.
    graph.step = step
    return graph.replay


def measure_throughput(step: Callable[[], None], batch_size: int, step_count: int) -> float:
    """Returns the median images per second over `step_count` steps, after a warm-up."""
    seconds = []
    for _ in range(_WARM_UP_SAMPLES + math.ceil(step_count / _STEPS_PER_SAMPLE)):
        start = time.perf_counter()
        call_and_synchronize(lambda: [step() for _ in range(_STEPS_PER_SAMPLE)])
        seconds.append(time.perf_counter() - start)
    return batch_size * _STEPS_PER_SAMPLE / statistics.median(seconds[_WARM_UP_SAMPLES:])


if __name__ == "__main__":
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()  # The `qcnn` command uses the same allocator setting.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=NETWORKS)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("precision", choices=["float32", "bfloat16"])
    parser.add_argument("modes", nargs="+", choices=[EAGER, COMPILED, CUDA_GRAPH])
    options, speeds = parser.parse_args(), {}
    for mode in options.modes:
        step = create_train_step(options.preset, options.batch_size, options.precision, mode)
        speeds[mode] = measure_throughput(step, options.batch_size, options.steps)
    print(json.dumps(speeds))
