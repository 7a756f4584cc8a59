"""Times a tuned `qcnn compare` against the same runs in PyTorch, and prints the results as JSON.

Both sides train the real and the quaternion `signals` with AdamW, first at each learning rate and
then with five seeds. Each is timed as a whole process, from empty compilation caches.
"""

import argparse
import csv
import importlib.metadata
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import loky
import numpy as np

from benchmarks.measurement import COMPILED, EAGER, QCNN_JAX, format_config_flags
from benchmarks.workloads import get_baseline_overrides
from qcnn_jax.config import load_config, update_config
from qcnn_jax.data.batches import count_steps_per_epoch
from qcnn_jax.training.experiment import RunOrigin, load_run_dataset

_PRESET = "signals"
_ALGEBRAS = ("real", "quaternion")
_LEARNING_RATES = (0.003, 0.01, 0.03)
_SEED_COUNT = 5
_TORCH_MODES = {"eager": EAGER, "compiled": COMPILED}


def _write_random_arrays(path: Path) -> None:
    """Writes arrays with the shapes of the HAPT activity windows."""
    random, arrays = np.random.default_rng(0), {}
    for name, count in (("train", 7415), ("test", 2996)):
        arrays[f"x_{name}"] = random.normal(size=(count, 128, 6)).astype(np.float16)
        arrays[f"y_{name}"] = np.arange(count) % 6
    np.savez(path, **arrays)


def _write_torch_inputs(directory: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the splits and the settings that `qcnn compare` uses. Returns the settings."""
    config = update_config(load_config(_PRESET), overrides)
    dataset, arrays = load_run_dataset(config, RunOrigin()), {}
    for name, split in dataset.splits.items():
        examples = split.read(np.arange(len(split)))
        arrays |= {f"x_{name}": examples["inputs"], f"y_{name}": examples["targets"]}
    np.savez(directory / "splits.npz", **arrays)
    settings = {
        "learning_rates": _LEARNING_RATES,
        "seed_count": _SEED_COUNT,
        "class_count": len(dataset.class_names),
        "epochs": config.train.epochs,
        "steps_per_epoch": count_steps_per_epoch(len(dataset.train), config.train),
        "batch_size": config.train.batch_size,
        "shift": config.augment.shift,
        "weight_decay": config.optimizer.weight_decay,
        "warmup_fraction": config.optimizer.warmup_fraction,
    }
    (directory / "settings.json").write_text(json.dumps(settings))
    return settings


def _time_module(arguments: Sequence[str]) -> tuple[float, str]:
    """Runs `python -m` with empty caches. Returns its wall seconds and its stdout."""
    with tempfile.TemporaryDirectory() as cache:
        names = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        variables = ["JAX_PLATFORMS=cpu", *(f"{name}={cache}" for name in names)]
        command = ["env", "-u", "JAX_COMPILATION_CACHE_DIR", *variables, sys.executable, "-m"]
        start = time.perf_counter()
        output = subprocess.check_output([*command, *arguments], text=True)
        return time.perf_counter() - start, output


def _time_compare(workdir: Path, overrides: Mapping[str, Any], jobs: int | None) -> dict[str, Any]:
    flags = [
        f"--config={_PRESET}",
        f"--workdir={workdir}",
        f"--vary=model.algebra={','.join(_ALGEBRAS)}",
        f"--tune=optimizer.learning_rate={','.join(map(str, _LEARNING_RATES))}",
        f"--seeds={_SEED_COUNT}",
        *format_config_flags(overrides),
        *([f"--jobs={jobs}"] if jobs else []),
    ]
    seconds, _ = _time_module(["qcnn_jax", "compare", *flags])
    rows = csv.DictReader((workdir / "comparison.csv").read_text().splitlines())
    return {"seconds": seconds} | {
        algebra: {"parameters": int(row["parameters"]), "test_accuracy": float(row["test_mean"])}
        for algebra, row in zip(_ALGEBRAS, rows, strict=True)
    }


def time_comparison(
    data_path: Path | None, epochs: int, torch_modes: Sequence[str], jobs: int | None = None
) -> dict[str, Any]:
    """Returns each side's seconds and scores, and our time as a fraction of PyTorch's best."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if data_path is None:
            _write_random_arrays(directory / "random.npz")
        path = str(data_path or directory / "random.npz")
        overrides = get_baseline_overrides(_PRESET) | {"data.dir": path, "train.epochs": epochs}
        settings = _write_torch_inputs(directory, overrides)
        results = {QCNN_JAX: _time_compare(directory / "comparison", overrides, jobs)}
        for mode in torch_modes:
            seconds, output = _time_module(["benchmarks.torch_comparison", name, mode])
            results[mode] = {"seconds": seconds} | json.loads(output)
            print(f"{mode}: {seconds:.0f} s", file=sys.stderr)
    for algebra in _ALGEBRAS:
        if len({result[algebra]["parameters"] for result in results.values()}) > 1:
            raise SystemExit(f"The {algebra} networks differ in their parameter counts: {results}")
    torch_seconds = min(results[mode]["seconds"] for mode in torch_modes)
    return {
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "torch")},
        "cores": loky.cpu_count(),
        "data": data_path.name if data_path else "random",
        "runs": len(_ALGEBRAS) * (len(_LEARNING_RATES) + _SEED_COUNT),
        "settings": settings,
        "results": results,
        "time_fraction": results[QCNN_JAX]["seconds"] / torch_seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.comparison", description=__doc__)
    parser.add_argument("--data", type=Path, help="an .npz file, by default of random arrays")
    parser.add_argument("--epochs", type=int, default=load_config(_PRESET).train.epochs)
    parser.add_argument("--jobs", type=int, help="for qcnn compare, by default its own choice")
    parser.add_argument("--torch", nargs="+", choices=_TORCH_MODES, default=list(_TORCH_MODES))
    options = parser.parse_args()
    modes = [_TORCH_MODES[name] for name in options.torch]
    print(json.dumps(time_comparison(options.data, options.epochs, modes, options.jobs), indent=2))
