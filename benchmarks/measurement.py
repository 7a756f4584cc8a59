"""Timing of functions and of subprocesses."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

# The implementations, as they are named in the reports.
QCNN_JAX = "qcnn-jax"
EAGER, COMPILED, CUDA_GRAPH = "PyTorch, eager", "PyTorch, compiled", "PyTorch, CUDA graph"

_TEST_IMAGE_COUNT = 20


def uses_gpu() -> bool:
    """Returns whether this process and its subprocesses are set to run on a GPU."""
    return os.environ.get("JAX_PLATFORMS") == "cuda"


def get_torch_modes() -> list[str]:
    """Returns the execution modes of the PyTorch baseline on the selected platform."""
    return [EAGER, COMPILED, CUDA_GRAPH] if uses_gpu() else [EAGER, COMPILED]


def format_config_flags(overrides: Mapping[str, Any]) -> list[str]:
    """Returns the command-line flags that apply config `overrides`."""
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def run_module(*arguments: str, environment: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Runs `python -m` with `arguments`, and with `environment` added to this process's.

    Returns:
        The JSON object on the last line of stdout, with "seconds", "peak_gb" and, for a training
        run, "first_step_seconds".
    """
    start, measurements, stderr_lines = time.perf_counter(), {}, []
    command = [sys.executable, "-m", *arguments]
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | (environment or {})}
    with (
        tempfile.TemporaryFile() as stdout,
        subprocess.Popen(command, stdout=stdout, **options) as process,
    ):
        for line in process.stderr:
            stderr_lines.append(line)
            if line.startswith("epoch 1, step 1/"):
                measurements["first_step_seconds"] = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
        measurements["seconds"] = time.perf_counter() - start
        stdout.seek(0)
        stdout_lines = stdout.readlines()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{''.join(stderr_lines)}")
    measurements["peak_gb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return json.loads(stdout_lines[-1]) | measurements


def measure_milliseconds(
    function: Callable[[], Any], *, min_seconds: float = 0.3, warm_up: bool = True
) -> float:
    """Returns the median time of at least two calls that together take `min_seconds` or more."""
    if warm_up:
        function()
    durations: list[float] = []
    while len(durations) < 2 or sum(durations) < min_seconds:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1e3 * statistics.median(durations)


def write_random_dataset(path: Path, workload: Workload) -> dict[str, Any]:
    """Writes random inputs in 10 classes to an .npz `path`. Returns overrides to train on it."""
    count = workload.image_count
    shape = count + _TEST_IMAGE_COUNT, *workload.image_shape
    x = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    if len(workload.image_shape) == 2:
        x = x.astype(np.float32)  # Signals are measurements, which training standardizes.
    y = np.arange(len(x)) % 10
    np.savez(path, x_train=x[:count], y_train=y[:count], x_test=x[count:], y_test=y[count:])
    return {
        "data.name": "npz",
        "data.dir": str(path),
        "data.validation_fraction": 0.0,
        "train.epochs": workload.epochs,
        "train.patience": 0,
    }


def measure_training(
    workload: Workload, overrides: Mapping[str, Any], environment: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Runs `qcnn train` on random images. See `run_module`."""
    with tempfile.TemporaryDirectory() as directory:
        data = write_random_dataset(Path(directory, "images.npz"), workload)
        flags = format_config_flags({**data, **overrides})
        flags += [f"--config={workload.preset}", f"--workdir={directory}/run"]
        return run_module("qcnn_jax", "train", *flags, environment=environment)
