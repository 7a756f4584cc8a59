"""Times `qcnn train` against PyTorch, and under alternative config values."""

import statistics
import sys
from collections.abc import Mapping
from typing import Any

from benchmarks.measurement import QCNN_JAX, get_torch_modes, measure_training, run_module, uses_gpu
from benchmarks.workloads import Ablation, Workload, get_baseline_overrides

# An implementation or a config value -> the result of `run_module`.
type _Round = dict[str, dict[str, Any]]


def get_training_overrides(workload: Workload, batch_size: int) -> dict[str, Any]:
    """Returns the config overrides of a run that is compared with PyTorch."""
    overrides = {"train.batch_size": batch_size, "train.precision": workload.precision}
    return get_baseline_overrides(workload.preset) | overrides


def _run_round(
    workload: Workload, batch_size: int, environment: Mapping[str, str] | None
) -> _Round:
    overrides = get_training_overrides(workload, batch_size)
    results = {QCNN_JAX: measure_training(workload, overrides, environment)}
    step_count = max(3, workload.image_count // batch_size // 2)
    arguments = workload.preset, str(batch_size), str(step_count), workload.precision
    # Separate processes give each mode its own peak memory. On a GPU, one process compiles once.
    modes = get_torch_modes()
    for process_modes in [modes] if uses_gpu() else [[mode] for mode in modes]:
        output = run_module("benchmarks.torch_training", *arguments, *process_modes)
        results |= {mode: output | {"images_per_second": output[mode]} for mode in process_modes}
    return results


def _summarize_rounds(rounds: list[_Round]) -> dict[str, Any]:
    speeds = {name: [run[name]["images_per_second"] for run in rounds] for name in rounds[0]}
    return {
        "images_per_second": {name: statistics.median(values) for name, values in speeds.items()},
        "rounds": speeds,
        "peak_gb": {name: max(run[name]["peak_gb"] for run in rounds) for name in speeds},
    }


def check_correctness(preset: str) -> dict[str, float]:
    """Returns the relative errors of `preset` against float64, and exits if one is too large."""
    # Without preallocation, several of these processes can share a GPU.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return run_module("benchmarks.correctness", preset, environment=environment)["relative_errors"]


def compare_at_batch_size(
    workload: Workload,
    batch_size: int,
    round_count: int,
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Times both libraries alternately. `environment` is added to that of `qcnn train`."""
    rounds = [_run_round(workload, batch_size, environment) for _ in range(round_count)]
    row = _summarize_rounds(rounds)
    speeds = row["images_per_second"]
    ratio = speeds[QCNN_JAX] / max(speeds[mode] for mode in get_torch_modes())
    # Later rounds may read compiled programs from a cache.
    row |= {key: rounds[0][QCNN_JAX][key] for key in ("first_step_seconds", "seconds", "devices")}
    print(
        f"{workload.preset}, {workload.precision}, batch {batch_size}: {ratio:.2f}x,",
        f"{row['seconds']:.0f} s in total. Images/s:",
        "; ".join(f"{name} {speed:.0f}" for name, speed in speeds.items()),
        file=sys.stderr,
    )
    return {"batch_size": batch_size, "ratio": ratio, **row}


def compare_training(workload: Workload, round_count: int) -> dict[str, Any]:
    """Checks that both libraries compute the same network, then times each batch size."""
    errors = check_correctness(workload.preset)
    rows = [compare_at_batch_size(workload, size, round_count) for size in workload.batch_sizes]
    return {"relative_errors": errors, "training": rows}


def measure_ablation(ablation: Ablation, round_count: int) -> dict[str, Any]:
    """Returns the speed with each config value, and its step time relative to the first value's."""
    workload, key, values = ablation
    rounds = [
        {value: measure_training(workload, {key: value}) for value in values}
        for _ in range(round_count)
    ]
    report = _summarize_rounds(rounds)
    speeds = report["images_per_second"]
    costs = {value: speeds[values[0]] / speeds[value] for value in values}
    summary = " ".join(f"{value} {cost:.2f}x" for value, cost in costs.items())
    print(f"{workload.preset}, relative step time: {summary}", file=sys.stderr)
    return {"cost": costs} | report
