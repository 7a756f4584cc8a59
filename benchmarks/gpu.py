"""The GPU suite: correctness, training throughput, whole-process time and kernel profiles."""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measurement import run_module, write_random_dataset
from benchmarks.training import check_correctness, compare_at_batch_size, get_training_overrides
from benchmarks.workloads import GPU_WORKLOADS, Workload


def _measure_workload(workload: Workload, round_count: int) -> dict[str, Any]:
    (batch_size,) = workload.batch_sizes
    with tempfile.TemporaryDirectory() as directory:
        # The first timed run compiles into this empty cache, and the profiled run reads it.
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
        row = compare_at_batch_size(workload, batch_size, round_count, environment=cache)
        if workload.profiled:
            overrides = get_training_overrides(workload, batch_size)
            overrides |= write_random_dataset(Path(directory, "images.npz"), workload)
            arguments = "benchmarks.kernel_profile", workload.preset, json.dumps(overrides)
            row["profile"] = profile = run_module(*arguments, environment=cache)["profile"]
            print(
                f"Per step: {profile['launches']} kernels, {profile['us']:.0f} us", file=sys.stderr
            )
    return {"preset": workload.preset, "epochs": workload.epochs, **row}


def run_gpu_suite(round_count: int) -> dict[str, Any]:
    """Checks every network against float64, then times each of `GPU_WORKLOADS`."""
    presets = list(dict.fromkeys(workload.preset for workload in GPU_WORKLOADS))
    with ThreadPoolExecutor() as executor:
        errors = dict(zip(presets, executor.map(check_correctness, presets), strict=True))
    rows = [_measure_workload(workload, round_count) for workload in GPU_WORKLOADS]
    return {"relative_errors": errors, "training": rows}
