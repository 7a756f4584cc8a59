"""A run small enough to repeat many times, and functions to start and inspect it."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import qcnn_jax
from qcnn_jax.config import apply_override, load_config
from qcnn_jax.errors import UserError
from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset

ROOT = Path(__file__).parents[1]
four_devices = pytest.mark.skipif(
    jax.local_device_count() != 4, reason="needs the four simulated devices"
)

# 101 examples leave a partial last batch, and 37 is prime.
TINY = {
    "model.name": "shallow_cnn",
    "model.width": 0.0625,
    "data.train_limit": 101,
    "data.test_limit": 37,
    "augment.shift": 1,
    "train.epochs": 3,
    "train.batch_size": 16,
    "optimizer.learning_rate": 0.01,
    "logging.every_steps": 3,
}


def create_tiny_config(changes=None, *, custom=False):
    """With `custom`, it omits the model's settings, which a custom model does not read."""
    config = load_config("demo")
    settings = {key: x for key, x in TINY.items() if not (custom and key.startswith("model."))}
    for key, value in (settings | (changes or {})).items():
        apply_override(config, key, str(value))
    return config


def create_tiny_flags(workdir, changes=None):
    settings = TINY | (changes or {})
    return ["train", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in settings.items())]


def create_experiment(config, factory=None):
    origin = RunOrigin()
    return Experiment.create(config, origin, load_run_dataset(config, origin), factory)


def script_validation_accuracy(monkeypatch, accuracies):
    """Makes successive epochs report these validation accuracies."""
    values = iter(accuracies)
    monkeypatch.setattr(
        "qcnn_jax.training.evaluation.Evaluator.validate",
        lambda *_: {"validation_loss": 1.0, "validation_accuracy": next(values)},
    )


@contextlib.contextmanager
def record_compiler_events(stage):
    """Yields a list that receives the name of each program that passes through `stage`."""
    names = []

    def record_event(event, duration, fun_name=None, **_):
        if event.endswith(f"/{stage}_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def start_command(arguments, devices=4, variables=None, **options):
    """Starts the command in a new process, on simulated devices."""
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "qcnn_jax", *arguments]
    return subprocess.Popen(command, env=os.environ | env | (variables or {}), **pipes | options)


def run_command(arguments, devices=4, **options):
    """Runs the command to its end, and returns the JSON that it printed."""
    process = start_command(arguments, devices, **options)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output)


def list_saved_steps(workdir):
    return sorted(int(p.name) for p in Path(workdir).glob("checkpoints/*") if p.name.isdecimal())


def load_last_state(workdir):
    state = ocp.load(Path(workdir, "checkpoints", str(list_saved_steps(workdir)[-1])))
    return jax.tree.map(np.asarray, state)


def read_metric_lines(workdir):
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def read_all_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def assert_train_raises(config, workdir, message):
    before = read_all_files(workdir)
    with pytest.raises(UserError, match=message):
        qcnn_jax.train(config, workdir)
    assert read_all_files(workdir) == before
