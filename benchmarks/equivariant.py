"""Times the equivariant classifier's step, beside a real network and PyTorch.

As a module, it prints the results as JSON. Each library runs in a subprocess of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measurement import (
    COMPILED,
    EAGER,
    QCNN_JAX,
    measure_milliseconds,
    measure_training,
    run_module,
)
from benchmarks.workloads import Workload

PRESET = "signals:equivariant"
INPUT_SHAPE = (64, 128, 6)
CLASS_COUNT = 6
REAL = "qcnn-jax, real"

_MODULE = "benchmarks.equivariant"
_MAX_PARAMETER_MISMATCH = 0.02
_MAX_RELATIVE_ERROR = 1e-2
_MIN_SECONDS = 2.0


def _create_batch() -> tuple[np.ndarray, np.ndarray]:
    signals = np.random.default_rng(0).standard_normal(INPUT_SHAPE, np.float32)
    return signals, np.arange(len(signals)) % CLASS_COUNT


def _measure_jax(reference_path: Path) -> dict[str, float]:
    """Times both networks, and saves the equivariant one's parameters and gradients."""
    import jax
    import optax
    from flax import linen
    from flax.traverse_util import flatten_dict

    from benchmarks.real_signal_cnn import RealSignalCNN
    from qcnn_jax import load_config
    from qcnn_jax.models.outputs import OutputSpec
    from qcnn_jax.models.registry import create_model

    config = load_config(PRESET)

    @partial(jax.jit, static_argnums=0)
    @partial(jax.grad, argnums=1)
    def compute_gradients(model: linen.Module, params: Any, x: jax.Array, y: jax.Array) -> Any:
        logits, _ = model.apply({"params": params}, x, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def run_step(model: linen.Module, params: Any) -> Any:
        return jax.block_until_ready(compute_gradients(model, params, *batch))

    batch = jax.device_put(_create_batch())
    models = {
        QCNN_JAX: create_model(config, OutputSpec(CLASS_COUNT)),
        REAL: RealSignalCNN(CLASS_COUNT, config.model.kernel_size),
    }
    params = {
        name: jax.jit(model.init)(jax.random.key(0), batch[0])["params"]
        for name, model in models.items()
    }
    counts = {name: optax.tree.size(tree) for name, tree in params.items()}
    if abs(counts[REAL] / counts[QCNN_JAX] - 1) > _MAX_PARAMETER_MISMATCH:
        raise SystemExit(f"The parameter counts differ: {counts}.")
    steps = {name: partial(run_step, model, params[name]) for name, model in models.items()}
    reference = {"params": params[QCNN_JAX], "gradients": steps[QCNN_JAX]()}
    np.savez(reference_path, **flatten_dict(reference, sep="/"))
    return {
        name: measure_milliseconds(step, min_seconds=_MIN_SECONDS) for name, step in steps.items()
    }


def _measure_torch(reference_path: Path) -> dict[str, float]:
    """Times the PyTorch form on the saved parameters, after checking its gradients."""
    import torch

    from benchmarks.torch_device import DEVICE, call_and_synchronize
    from benchmarks.torch_equivariant import compute_loss

    with np.load(reference_path) as reference:
        names = [key.removeprefix("params/") for key in reference if key.startswith("params/")]
        params = {
            name: torch.tensor(reference[f"params/{name}"], device=DEVICE, requires_grad=True)
            for name in names
        }
        expected = np.concatenate([reference[f"gradients/{name}"].ravel() for name in names])
    batch = [torch.tensor(array, device=DEVICE) for array in _create_batch()]

    def run_step(loss_function: Any) -> Any:
        loss = loss_function(params, *batch)
        return call_and_synchronize(torch.autograd.grad, loss, [*params.values()])

    times = {}
    for mode, function in {EAGER: compute_loss, COMPILED: torch.compile(compute_loss)}.items():
        actual = np.concatenate([gradient.cpu().ravel() for gradient in run_step(function)])
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error < _MAX_RELATIVE_ERROR:
            raise SystemExit(f"The gradients of {mode} have a relative error of {error:.1e}.")
        times[mode] = measure_milliseconds(partial(run_step, function), min_seconds=_MIN_SECONDS)
    return times


def compare_equivariant_step(round_count: int) -> dict[str, Any]:
    """Returns the costs relative to the real network, and the speedup over PyTorch.

    "ms", "cost_in_real_steps" and "ratio" are of the forward and backward pass. The "training"
    figures are of `qcnn train`, with its augmentation and optimizer.
    """
    workload = Workload(PRESET, INPUT_SHAPE[1:], 8192, epochs=5)
    overrides = {QCNN_JAX: {}, REAL: {"model.name": "benchmarks.real_signal_cnn:RealSignalCNN"}}
    rounds = [
        {name: measure_training(workload, x)["images_per_second"] for name, x in overrides.items()}
        for _ in range(round_count)
    ]
    speeds = {name: statistics.median(run[name] for run in rounds) for name in overrides}
    with tempfile.TemporaryDirectory() as directory:
        run_library = partial(run_module, _MODULE, f"--reference={directory}/reference.npz")
        runs = [
            run_library("--library=jax") | run_library("--library=torch")
            for _ in range(round_count)
        ]
    times = {
        name: statistics.median(run[name] for run in runs)
        for name in (QCNN_JAX, REAL, EAGER, COMPILED)
    }
    cost = times[QCNN_JAX] / times[REAL]
    speedup = min(times[EAGER], times[COMPILED]) / times[QCNN_JAX]
    print(f"equivariant step: {speedup:.2f}x, at {cost:.2f} real steps", file=sys.stderr)
    training = {"images_per_second": speeds, "cost_in_real_steps": speeds[REAL] / speeds[QCNN_JAX]}
    return {"ms": times, "cost_in_real_steps": cost, "ratio": speedup, "training": training}


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {_MODULE}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="repetitions of each timing")
    parser.add_argument("--library", choices=["jax", "torch"], help=argparse.SUPPRESS)
    parser.add_argument("--reference", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.library:
        print(json.dumps({"equivariant": compare_equivariant_step(options.rounds)}, indent=2))
        return
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()
    measure = {"jax": _measure_jax, "torch": _measure_torch}[options.library]
    print(json.dumps(measure(options.reference)))


if __name__ == "__main__":
    main()
