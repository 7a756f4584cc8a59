"""Checks a preset's outputs in both libraries, and its JAX gradient, against float64 PyTorch."""

import dataclasses
import functools
import json
import sys
from typing import Any

import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from benchmarks.torch_networks import NETWORKS
from benchmarks.workloads import get_baseline_overrides
from qcnn_jax.config import flatten_config, load_config, validate_config
from qcnn_jax.data import DataSpec
from qcnn_jax.tasks.task_model import RUN_ONCE_OPTIONS, TaskModel

MAX_RELATIVE_ERROR = 1e-4


def _convert_to_state_dict(params: Any) -> dict[str, torch.Tensor]:
    """Names each parameter "name.layer", or "name" if it is outside any layer."""
    leaves = flatten_dict(params).items()
    return {".".join(path[:-3:-1]): torch.tensor(np.array(leaf)) for path, leaf in leaves}


def compute_relative_errors(preset: str) -> dict[str, float]:
    """Returns the relative errors of both libraries' float32 scores and of the JAX loss gradient.

    Gradients are compared in float64. In float32, rounding can change a ReLU's sign or a pooling
    argmax, which changes the gradient by far more than the rounding error.
    """
    baseline, rng = NETWORKS[preset]().eval(), np.random.default_rng(0)
    images, labels = rng.uniform(size=(4, *baseline.image_shape)), rng.integers(10, size=4)
    config = validate_config(flatten_config(load_config(preset)) | get_baseline_overrides(preset))
    network = TaskModel(config, DataSpec(baseline.image_shape, tuple("0123456789")))
    model, task = network.module, network.task
    variables = jax.jit(network.init, compiler_options=RUN_ONCE_OPTIONS)(jax.random.key(0))

    baseline.load_state_dict(_convert_to_state_dict(variables["params"]))
    torch_scores = baseline(torch.tensor(images).float()).detach()
    expected_scores = baseline.double()(torch.tensor(images)).detach()
    baseline.compute_loss(torch.tensor(images), torch.tensor(labels)).backward()

    def compute_loss(params: Any) -> jax.Array:
        float64_model = model.clone(layers=dataclasses.replace(model.layers, dtype=np.float64))
        batch = {"inputs": images, "targets": labels}
        forward = functools.partial(float64_model.apply, variables | {"params": params})
        return task.compute_metrics(forward, batch, train=True)["loss"].mean()

    with jax.default_matmul_precision("highest"):
        output = jax.jit(model.apply, compiler_options=RUN_ONCE_OPTIONS)(variables, images)
    with jax.enable_x64():
        # With compiler optimizations, as in training.
        gradients = _convert_to_state_dict(jax.jit(jax.grad(compute_loss))(variables["params"]))
    pairs = {
        "qcnn-jax scores": (
            torch.tensor(np.array(getattr(output, "lengths", output))),
            expected_scores,
        ),
        "PyTorch scores": (torch_scores, expected_scores),
        "qcnn-jax gradient": (
            torch.cat([gradient.ravel() for gradient in gradients.values()]),
            torch.cat([baseline.get_parameter(name).grad.ravel() for name in gradients]),
        ),
    }
    return {
        name: ((actual - expected).norm() / expected.norm()).item()
        for name, (actual, expected) in pairs.items()
    }


if __name__ == "__main__":
    errors = compute_relative_errors(sys.argv[1])
    if not all(error < MAX_RELATIVE_ERROR for error in errors.values()):
        raise SystemExit(f"A relative error against float64 exceeds {MAX_RELATIVE_ERROR}: {errors}")
    print(json.dumps({"relative_errors": errors}))
