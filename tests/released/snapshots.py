"""Computes, with today's code, what `presets/*.json` recorded from release commit 8e50b24."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from qcnn_jax.config import load_config, update_config
from qcnn_jax.data.batches import get_training_batch
from qcnn_jax.tasks.task_model import BATCH_AXIS, RUN_ONCE_OPTIONS
from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset

STEP_COUNT = 3


def create_experiment(preset, directory, width_factor=1.0):
    """Returns the preset on seeded 32x32 images, in 3 classes."""
    images = np.random.RandomState(0).randint(256, size=(30, 32, 32, 3)).astype(np.uint8)
    labels = np.arange(30) % 3
    arrays = {"x_train": images[:24], "y_train": labels[:24]}
    arrays |= {"x_val": images[24:27], "y_val": labels[24:27]}
    np.savez(directory / "data.npz", x_test=images[27:], y_test=labels[27:], **arrays)
    config = load_config(preset)
    changes = {"data.name": "npz", "data.dir": directory / "data.npz", "data.image_size": ()}
    changes |= {"data.channels": 0, "model.width": config.model.width * width_factor}
    changes |= {"model.weights": "", "train.batch_size": 2 if config.train.patch_size else 8}
    config, origin = update_config(config, changes), RunOrigin(format_version=1)
    return Experiment.create(config, origin, load_run_dataset(config, origin))


def describe_structure(experiment):
    """Returns the path and shape of each variable, and the shape of each optimizer leaf."""

    def describe(leaf):
        return f"{leaf.dtype}{list(leaf.shape)}"

    state = experiment.program.abstract_state
    variables = flatten_dict(state.variables, sep="/")
    return {
        "variables": {path: describe(leaf) for path, leaf in variables.items()},
        "optimizer": [describe(leaf) for leaf in jax.tree.leaves(state.optimizer)],
    }


def compute_numbers(experiment):
    """Returns the initial outputs, the first losses, and the optimizer's norms after one step."""
    config, data = experiment.config, experiment.dataset
    init_key, run = experiment.create_keys()[0], experiment.create_run_arguments()
    state = experiment.program.initialize_state(init_key)
    model = experiment.model.module
    images = data.test.read(np.arange(2))["inputs"] / np.float32(255)
    outputs = jax.jit(model.apply, compiler_options=RUN_ONCE_OPTIONS)(state.variables, images)
    outputs = np.concatenate([np.ravel(leaf)[:32] for leaf in jax.tree.leaves(outputs)])
    step = jax.vmap(
        experiment.program.train_step, (None, 0, None, None), None, axis_name=BATCH_AXIS
    )
    step = jax.jit(step, compiler_options=RUN_ONCE_OPTIONS)
    losses, norms = [], []
    for index in range(STEP_COUNT):
        batch = get_training_batch(data.train, config.train, config.seed, index)
        batch = {name: values[None] for name, values in batch.items()}
        state, metrics = step(state, batch, run, np.int32(index))
        losses.append(float(metrics["loss"]))
        norms = norms or [float(np.linalg.norm(x)) for x in jax.tree.leaves(state.optimizer)]
    return {"outputs": outputs.tolist(), "losses": losses, "optimizer_norms": norms}
