"""Moving training batches from the host to the devices, several steps at a time."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from qcnn_jax.data.batches import get_training_batch
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.memory import get_device_memory
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.step import replicate, round_up_to_power_of_two

# A dispatch is long enough to hide its overhead, and short enough for Ctrl-C and the progress bar.
_DISPATCH_SECONDS = 2.0
_MAX_DISPATCH_BYTES = 2**24
_MAX_DISPATCH_STEPS = 256
_MAX_RESIDENT_BYTES = 2**30
# A smaller training set is standardized once, and not again in each batch.
_MAX_PREPARED_BYTES = 2**28


class StepChunk(NamedTuple):
    """The batches of one dispatch, as (local devices, capacity, shard size, ...)."""

    first_step: int
    step_count: int
    batches: dict[str, np.ndarray]


class InputPipeline:
    """The training batches of an experiment.

    Attributes:
        resident_inputs: The training inputs, if they fit on each device. A batch's "inputs" then
            hold only indices into them.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._split = experiment.dataset.train
        self.resident_inputs = None
        data = experiment.dataset.spec
        example_bytes = math.prod(data.input_shape) * np.dtype(data.batch_dtype).itemsize
        split_bytes = len(self._split) * example_bytes
        resident_limit = _get_resident_limit()
        if split_bytes <= resident_limit and not experiment.config.train.patch_size:
            prepared = self._split.prepare_in_memory()
            inputs = np.asarray(prepared.inputs)
            row_count = min(round_up_to_power_of_two(len(inputs)), resident_limit // example_bytes)
            padded_inputs = np.zeros((row_count, *inputs.shape[1:]), inputs.dtype)
            padded_inputs[: len(inputs)] = inputs
            self.resident_inputs = replicate(padded_inputs)
            self._split = dataclasses.replace(prepared, inputs=prepared.rows.astype(np.int32))
        elif data.input_scaling and split_bytes <= _MAX_PREPARED_BYTES:
            self._split = self._split.prepare_in_memory()

    def gather_chunk(self, first_step: int, step_seconds: float) -> StepChunk:
        """Gathers as many batches as suit the speed of a step, and none beyond the epoch's end."""
        steps_per_epoch = self._experiment.steps_per_epoch
        batches = [self._read_batch(first_step)]
        capacity = 1
        if self._experiment.program.supports_multi_step_dispatch:
            batch_bytes = sum(values.nbytes for values in batches[0].values())
            capacity = max(1, min(_MAX_DISPATCH_BYTES // batch_bytes, _MAX_DISPATCH_STEPS))
        remaining_steps = steps_per_epoch - first_step % steps_per_epoch
        step_count = max(1, min(int(_DISPATCH_SECONDS / step_seconds), capacity, remaining_steps))
        batches += map(self._read_batch, range(first_step + 1, first_step + step_count))

        stacked = {}
        for name, values in batches[0].items():
            stacked[name] = np.zeros((len(values), capacity, *values.shape[1:]), values.dtype)
            np.stack([batch[name] for batch in batches], axis=1, out=stacked[name][:, :step_count])
        return StepChunk(first_step, step_count, stacked)

    def _read_batch(self, step: int) -> dict[str, np.ndarray]:
        config = self._experiment.config
        local_slice = distributed.get_local_slice(config.train.batch_size)
        batch = get_training_batch(self._split, config.train, config.seed, step, local_slice)
        device_count = jax.local_device_count()
        return {name: x.reshape(device_count, -1, *x.shape[1:]) for name, x in batch.items()}


def _get_resident_limit() -> int:
    """Returns the bytes of inputs that a device may keep. A CPU already shares the host's."""
    if jax.default_backend() == "cpu":
        return 0
    return min(_MAX_RESIDENT_BYTES, get_device_memory() // 16)
