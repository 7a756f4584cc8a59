"""Rejecting a run that cannot fit in memory, as early as that can be known."""

import math

import jax
import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import Factory
from qcnn_jax.runtime import memory
from qcnn_jax.runtime.console import log_info
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.step import RunArguments, TrainingProgram

# The compiler's figure is several times the layers' outputs, but seldom this many times.
_SCRATCH_FACTOR = 16


def check_memory_before_loading(config: ConfigDict, factory: Factory | None) -> None:
    """Checks a model for `data.image_size` with two classes, before images are decoded at it."""
    has_known_targets = config.task in ("classification", "capsules", "denoising")
    if not config.data.image_size or not has_known_targets:
        return
    image_shape = (*config.data.image_size, config.data.channels or 1)
    model = TaskModel(config, DataSpec(image_shape, ("0", "1")), factory)
    try:
        _ = model.abstract_variables
    except UserError:
        if factory:  # A custom model may need the real classes and channels.
            return
        raise
    check_memory(model, qualifier="at least ")
    shard_size = config.train.batch_size // jax.device_count()
    activation_bytes = 4 * shard_size * sum(math.prod(layer.output) for layer in model.layers)
    is_large = _SCRATCH_FACTOR * activation_bytes > memory.get_device_memory()
    if is_large and not config.train.patch_size and jax.process_count() == 1:
        log_info("Compiling the training step, to check its memory before decoding any image.")
        program = _compile_train_step(model, shard_size)
        memory.check_program_fits_memory(program, config.train.batch_size, "train.batch_size")


def check_memory(model: TaskModel, qualifier: str = "") -> None:
    """Checks the parameters, and the inputs of a training batch before the host gathers them."""
    description = f"On {model.data.describe_inputs()}, {model.config.model.name} has {qualifier}"
    memory.check_model_fits_memory(model.parameter_count, description.rstrip())
    batch_size = model.config.train.batch_size
    input_bytes = 4 * (batch_size // jax.device_count()) * math.prod(model.data.input_shape)
    memory.check_batch_fits_memory(input_bytes, batch_size, "train.batch_size")


def _compile_train_step(model: TaskModel, shard_size: int) -> jax.stages.Compiled:
    program = TrainingProgram.create(model)
    shape = (jax.local_device_count(), 1, shard_size)
    batches = {
        "inputs": jax.ShapeDtypeStruct((*shape, *model.data.input_shape), np.uint8),
        "targets": jax.ShapeDtypeStruct(shape, np.int32),
        "weight": jax.ShapeDtypeStruct(shape, np.float32),
    }
    run = RunArguments.create(model, jax.random.key(0), steps_per_epoch=1)
    step = np.int32(0)
    return program.train_steps.compile(program.abstract_state, batches, None, run, step, step)
