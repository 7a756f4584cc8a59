"""Prints the GPU kernels of a preset's training step, from a profile of a whole run.

As a module, it takes a preset and config overrides as JSON. The compilation cache must already
hold the run's programs, or the profile would include the kernels that XLA times while autotuning.
"""

import collections
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

import qcnn_jax
from qcnn_jax.config import flatten_config, load_config, validate_config

_LISTED_KERNEL_COUNT = 12


def _read_kernel_durations(trace_directory: Path) -> dict[str, list[float]]:
    """Returns the microseconds of each launch, by kernel name."""
    (path,) = trace_directory.rglob("*.xplane.pb")
    durations = collections.defaultdict(list)
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        if plane.name.startswith("/device:GPU"):
            for event in (event for line in plane.lines for event in line.events):
                durations[event.name].append(event.duration_ns / 1e3)
    return durations


def profile_training(preset: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the kernel launches and microseconds per step, in total and for the top kernels."""
    config = validate_config(flatten_config(load_config(preset)) | overrides)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(Path(directory, "trace"), profiler_options=options):
            step_count = qcnn_jax.train(config, Path(directory, "run"))["steps"]
        durations = _read_kernel_durations(Path(directory, "trace"))
    # A kernel with fewer launches belongs to initialization or evaluation.
    kernels = [
        {"name": name, "launches": len(times) // step_count, "us": sum(times) / step_count}
        for name, times in durations.items()
        if len(times) >= step_count
    ]
    kernels.sort(key=lambda kernel: kernel["us"], reverse=True)
    totals = {key: sum(kernel[key] for kernel in kernels) for key in ("launches", "us")}
    return totals | {"top_kernels": kernels[:_LISTED_KERNEL_COUNT]}


if __name__ == "__main__":
    print(json.dumps({"profile": profile_training(sys.argv[1], json.loads(sys.argv[2]))}))
