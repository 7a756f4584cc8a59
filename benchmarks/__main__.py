"""Times qcnn-jax against PyTorch, and prints the results as JSON."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.attention import compare_attention
from benchmarks.commands import measure_commands
from benchmarks.equivariant import compare_equivariant_step
from benchmarks.gpu import run_gpu_suite
from benchmarks.inference import compare_inference
from benchmarks.layers import compare_layers
from benchmarks.sweep import compare_shapes
from benchmarks.training import compare_training, measure_ablation
from benchmarks.workloads import ABLATIONS, BFLOAT16_WORKLOAD, WORKLOADS, Workload

# A GPU needs more images for a round of a few seconds.
_GPU_IMAGE_COUNT = 65_536


def _create_suites(options: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """Returns the benchmark suites by name. Each reads `options` only when it is called."""

    def run_training(workload: Workload) -> Any:
        workload = workload._replace(
            image_count=_GPU_IMAGE_COUNT if options.gpu else workload.image_count,
            batch_sizes=options.batch_sizes or workload.batch_sizes,
        )
        return compare_training(workload, options.rounds)

    def run_ablation(name: str) -> Any:
        return measure_ablation(ABLATIONS[name], options.rounds)

    return {
        **{name: partial(run_training, workload) for name, workload in WORKLOADS.items()},
        "qcnn_bfloat16": partial(run_training, BFLOAT16_WORKLOAD),
        **{
            f"{name}_inference": partial(compare_inference, workload)
            for name, workload in WORKLOADS.items()
        },
        "layers": lambda: compare_layers(options.rounds),
        "attention": lambda: compare_attention(options.rounds),
        "equivariant": lambda: compare_equivariant_step(options.rounds),
        "sweep": lambda: compare_shapes(options.seed, options.shapes),
        "commands": measure_commands,
        **{name: partial(run_ablation, name) for name in ABLATIONS},
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    options = argparse.Namespace()
    suites = _create_suites(options)
    parser.add_argument(
        "--only", nargs="+", choices=suites, metavar="SUITE", help=", ".join(suites)
    )
    parser.add_argument("--gpu", action="store_true", help="run the GPU suite, or --only on a GPU")
    parser.add_argument("--batch_sizes", type=int, nargs="+", help="for the training suites")
    parser.add_argument("--rounds", type=int, default=1, help="repetitions of each timing")
    parser.add_argument("--seed", type=int, default=2, help="seed of the sweep's random shapes")
    parser.add_argument("--shapes", type=int, default=40, help="number of shapes in the sweep")
    parser.parse_args(namespace=options)
    if not importlib.util.find_spec("torch"):
        raise SystemExit('The baseline requires PyTorch: pip install ".[benchmark]"')
    # With the platform set explicitly, JAX raises an error instead of falling back to the CPU.
    os.environ["JAX_PLATFORMS"] = "cuda" if options.gpu else "cpu"
    report = {
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "torch")},
        "cores": os.cpu_count(),
        "platform": os.environ["JAX_PLATFORMS"],
    }
    if options.gpu and not options.only:
        report |= run_gpu_suite(options.rounds)
    else:
        report |= {name: suites[name]() for name in options.only or suites}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
