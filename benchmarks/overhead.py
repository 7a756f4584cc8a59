"""What a run costs besides its steps: compilation, synchronization and the operations for CUDA.

It needs neither PyTorch nor a GPU: `python -m benchmarks.overhead`.
"""

import argparse
import collections
import json
import re
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.measurement import format_config_flags, run_module, write_random_dataset
from benchmarks.workloads import Workload

_SHORT_RUN = Workload("googlenet_cifar10", (32, 32, 3), 256, (64,))
_COUNTED_RUNS = (
    Workload("qcnn_cifar10:published", (32, 32, 3), 32, (32,)),
    Workload("capsnet_mnist", (28, 28, 1), 128, (128,)),
)
_SYNCHRONIZED_RUN = Workload("scenes_shallow", (32, 32, 1), 8192, (4,))
_STAGES = {
    "jaxpr_to_mlir_module_duration": "lowerings",
    "backend_compile_duration": "compilations",
}
_CONSTANT_OPERATIONS = ("constant", "return")


def measure_repeated_run(workload: Workload = _SHORT_RUN) -> dict[str, Any]:
    """Times a short run on an empty cache, then one with another seed and learning rate."""
    runs = []
    with tempfile.TemporaryDirectory() as root:
        overrides = write_random_dataset(Path(root, "data.npz"), workload)
        for seed, learning_rate in enumerate((0.002, 0.001)):
            overrides |= {"seed": seed, "optimizer.learning_rate": learning_rate}
            flags = [f"--config={workload.preset}", f"--workdir={root}/run{seed}"]
            start_cpu_seconds = _get_child_cpu_seconds()
            run = run_module(
                *("benchmarks.overhead", "--count", "train", *flags),
                *format_config_flags(overrides),
                environment={"XDG_CACHE_HOME": f"{root}/cache"},
            )
            runs.append(run | {"cpu_seconds": _get_child_cpu_seconds() - start_cpu_seconds})
    ratios = {key: runs[1][key] / runs[0][key] for key in ("seconds", "cpu_seconds")}
    print(f"{workload.preset}: the second run takes {ratios['seconds']:.2f}x", file=sys.stderr)
    return {"runs": runs, "ratios": ratios}


def count_cuda_operations(workload: Workload) -> dict[str, Any]:
    """Counts the StableHLO operations of one training step lowered for CUDA, before fusion."""
    import jax
    import numpy as np

    from qcnn_jax.data.batches import get_training_batch
    from qcnn_jax.tasks.task_model import BATCH_AXIS
    from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset

    with tempfile.TemporaryDirectory() as root:
        config = _create_config(workload, Path(root))
        experiment = Experiment.create(config, RunOrigin(), load_run_dataset(config, RunOrigin()))
        batch = get_training_batch(experiment.dataset.train, config.train, seed=0, step=0)
    shards = {name: values[None] for name, values in batch.items()}
    program, run = experiment.program, experiment.create_run_arguments()
    step = jax.jit(jax.vmap(program.train_step, (None, 0, None, None), axis_name=BATCH_AXIS))
    traced = step.trace(program.abstract_state, shards, run, np.int32(0))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    names = re.findall(r"(?m)^\s*(?:%\S+ = )?\"?stablehlo\.(\w+)", text)
    counts = collections.Counter(name for name in names if name not in _CONSTANT_OPERATIONS)
    return {
        "total": counts.total(),
        **{x: counts[x] for x in ("convolution", "dot_general", "while")},
    }


def count_host_synchronizations(workload: Workload = _SYNCHRONIZED_RUN) -> dict[str, Any]:
    """Counts the calls in which the host waits for a device, in a whole run of fast steps."""
    import jax

    import qcnn_jax

    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.object(jax, "device_get", wraps=jax.device_get) as device_get,
        mock.patch.object(jax, "block_until_ready", wraps=jax.block_until_ready) as block,
    ):
        step_count = qcnn_jax.train(_create_config(workload, Path(root)), f"{root}/run")["steps"]
    count = device_get.call_count + block.call_count
    return {"steps": step_count, "synchronizations": count, "per_step": count / step_count}


def measure_overhead() -> dict[str, Any]:
    """Runs all three measurements."""
    return {
        "repeated_run": measure_repeated_run(),
        "cuda_operations": {run.preset: count_cuda_operations(run) for run in _COUNTED_RUNS},
        "host_synchronizations": count_host_synchronizations(),
    }


def _create_config(workload: Workload, directory: Path) -> Any:
    from qcnn_jax.config import load_config, update_config, validate_config

    overrides = write_random_dataset(directory / "data.npz", workload)
    overrides |= {"train.batch_size": workload.batch_sizes[0], "data.image_size": ()}
    config = update_config(load_config(workload.preset), overrides)
    return validate_config(config, assigned_keys=set())


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _count_programs(arguments: list[str]) -> dict[str, list[str]]:
    """Runs the command, and returns the names of the programs that it lowers and compiles."""
    import jax

    from qcnn_jax.cli.main import main as run_command

    names: dict[str, list[str]] = {stage: [] for stage in _STAGES.values()}

    def record_event(event: str, duration: float, fun_name: str = "", **_: Any) -> None:
        if stage := _STAGES.get(event.rpartition("/")[2]):
            names[stage].append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    if status := run_command(arguments):
        raise SystemExit(status)
    return names


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    help_text = "run `qcnn` with these arguments, and list the programs that it compiles"
    parser.add_argument("--count", nargs=argparse.REMAINDER, help=help_text)
    arguments = parser.parse_args().count
    print(json.dumps(_count_programs(arguments) if arguments else measure_overhead()))


if __name__ == "__main__":
    main()
