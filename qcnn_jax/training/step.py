"""The training and evaluation steps, mapped over all devices. Only this module uses pmap."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qcnn_jax.runs.state import TrainState, Variables
from qcnn_jax.runtime.cache_keys import compute_source_key
from qcnn_jax.runtime.program_cache import CachedFunction, load_or_compute
from qcnn_jax.tasks.task_model import BATCH_AXIS, RUN_ONCE_OPTIONS, TaskModel
from qcnn_jax.training.optimizers import (
    OPTIMIZERS,
    SCHEDULES,
    Hyperparameters,
    ParameterMasks,
    create_optimizer,
)

# A tiny model's kernels take microseconds, so scheduling them concurrently costs 15% of a step.
_SEQUENTIAL_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_MAX_SEQUENTIAL_MULTIPLY_ADDS = 10**6


def replicate[T](tree: T) -> T:
    """Copies arrays to the local devices with the steps' output sharding, so they compile once."""
    mesh = Mesh(np.array(jax.local_devices()), (BATCH_AXIS,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def round_up_to_power_of_two(count: int) -> int:
    """Returns an axis size for `count` examples, so that splits of similar sizes share it."""
    return 1 << (count - 1).bit_length()


class RunArguments(NamedTuple):
    """All that the training steps take from the run, where runs of one program can differ.

    Attributes:
        key: The random key that is folded with each step.
        class_weights: Those of a built-in task, which may depend on the training split.
    """

    key: Array
    hyperparameters: Hyperparameters
    class_weights: np.ndarray | None

    @classmethod
    def create(cls, model: TaskModel, key: Array, steps_per_epoch: int) -> Self:
        """Reads the arguments from the config and the data of `model`."""
        total_steps = model.config.train.epochs * steps_per_epoch
        numbers = Hyperparameters.create(model.config.optimizer, total_steps, steps_per_epoch)
        return cls(key, numbers, None if model.has_custom_code else model.task.class_weights)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingProgram:
    """The compiled functions of a model and an optimizer, for any `RunArguments` and any split."""

    model: TaskModel
    masks: ParameterMasks

    @classmethod
    def create(cls, model: TaskModel) -> Self:
        """Raises `UserError` if the model cannot run, or has no parameters for its optimizer."""
        masks = ParameterMasks.create(model.abstract_variables["params"], legacy=model.legacy)
        program = cls(model, masks)
        program._create_optimizer()
        return program

    @functools.cached_property
    def source_key(self) -> str | None:
        """Programs with equal keys share their executables without tracing, unless it is None."""
        if not self.model.source_key:
            return None
        name = self.model.config.optimizer.name
        code = (OPTIMIZERS[name], *SCHEDULES.values())
        return compute_source_key(self.model.source_key, name, code=code)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shapes and types of the state."""
        return load_or_compute(
            "abstract_state",
            self.source_key,
            lambda: jax.eval_shape(self._create_state, self.model.abstract_variables),
        )

    @functools.cached_property
    def initialize_state(self) -> CachedFunction:
        """The compiled function from a key to the state before the first step."""

        def initialize_state(key: Array) -> TrainState:
            return self._create_state(self.model.shared_model.init(key))

        function = jax.jit(initialize_state, compiler_options=RUN_ONCE_OPTIONS)
        return CachedFunction("initialize_state", self.source_key, function)

    @functools.cached_property
    def eval_step(self) -> CachedFunction:
        """The compiled function from (variables, batch) to metrics (devices, shard size, ...)."""

        def eval_step(variables: Variables, batch: Mapping[str, Array]) -> dict[str, Array]:
            return self.model.shared_model.compute_eval_metrics(variables, batch)

        function = jax.pmap(eval_step, BATCH_AXIS, in_axes=(None, 0))
        return CachedFunction("eval_step", self.model.source_key, function)

    @functools.cached_property
    def train_steps(self) -> CachedFunction:
        """The compiled `_run_steps`, whose `batches` have a leading device axis.

        It donates `state`. The step count is an argument, so one compilation serves a whole run,
        and the result does not depend on how steps are grouped into dispatches.
        """
        in_axes = (None, 0, None, None, None, None)
        function = jax.pmap(
            self._run_steps, BATCH_AXIS, in_axes=in_axes, out_axes=None, donate_argnums=0
        )
        is_small = self.model.multiply_adds <= _MAX_SEQUENTIAL_MULTIPLY_ADDS
        options = _SEQUENTIAL_OPTIONS if is_small and jax.default_backend() == "cpu" else None
        return CachedFunction("train_steps", self.source_key, function, options)

    @functools.cached_property
    def supports_multi_step_dispatch(self) -> bool:
        """Whether one dispatch may run several steps.

        On a CPU, XLA's convolution is about thirty times slower inside a loop. Only a custom
        model can contain one.
        """
        model = self.model
        if jax.default_backend() != "cpu" or not model.factory:
            return True
        lowered = jax.jit(model.predict).lower(model.abstract_variables, model.abstract_inputs)
        return "stablehlo.convolution" not in lowered.as_text()

    def train_step(
        self, state: TrainState, batch: Mapping[str, Array], run: RunArguments, step: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Takes one step on this device's shard of a batch. Returns the whole batch's metrics."""
        example_count = lax.psum(batch["weight"].sum(), BATCH_AXIS)
        model = self.model.shared_model.with_class_weights(run.class_weights)
        l2_penalty = model.config.train.l2_penalty

        def compute_loss(params: Any) -> tuple[Array, tuple[dict[str, Array], Variables]]:
            metrics, updated = model.compute_train_metrics(
                state.variables | {"params": params}, batch, jax.random.fold_in(run.key, step)
            )
            # This device's term of each mean over the whole batch.
            terms = {
                name: (values * batch["weight"]).sum() / example_count
                for name, values in metrics.items()
            }
            if l2_penalty:
                kernels = jax.tree.map(
                    lambda is_kernel, x: x if is_kernel else None, self.masks.kernels, params
                )
                squared_norm = optax.tree.norm(kernels, squared=True)
                terms["loss"] += l2_penalty * squared_norm / lax.axis_size(BATCH_AXIS)
            return terms["loss"], (terms, updated)

        params = state.variables["params"]
        gradients, (terms, updated) = jax.grad(compute_loss, has_aux=True)(params)
        gradients, means = lax.psum((gradients, terms), BATCH_AXIS)
        optimizer = self._create_optimizer(run.hyperparameters)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
        updated = jax.tree.map(lambda x: lax.pmean(x, BATCH_AXIS).astype(x.dtype), updated)
        variables = state.variables | updated | {"params": optax.apply_updates(params, updates)}
        learning_rate = run.hyperparameters.compute_learning_rate(step)
        extras = {"examples": example_count, "learning_rate": learning_rate}
        return TrainState(variables, optimizer_state), means | extras

    def _create_optimizer(
        self, hyperparameters: Hyperparameters | None = None
    ) -> optax.GradientTransformation:
        """Without `hyperparameters`, it can only create its state, which depends on none."""
        config = self.model.config
        hyperparameters = hyperparameters or Hyperparameters.create(config.optimizer, 1)
        name, trainable = config.optimizer.name, config.train.trainable
        return create_optimizer(name, hyperparameters, self.masks, trainable)

    def _create_state(self, variables: Variables) -> TrainState:
        return TrainState(variables, self._create_optimizer().init(variables["params"]))

    def _run_steps(
        self,
        state: TrainState,
        batches: Mapping[str, Array],
        resident_inputs: Array | None,
        run: RunArguments,
        first_step: Array,
        step_count: Array,
    ) -> tuple[TrainState, dict[str, Array]]:
        """Takes `step_count` steps on `batches` of shape (capacity, shard size, ...).

        With `resident_inputs`, a batch's "inputs" are indices into them. Returns the new state,
        and each metric as (capacity,).
        """
        # Under jit, so that finding the metrics' shapes does not trace the step a second time.
        train_step = jax.jit(self.train_step)

        def take_step(state: TrainState, index: Array) -> tuple[TrainState, dict[str, Array]]:
            batch = {name: values[index] for name, values in batches.items()}
            if resident_inputs is not None:
                batch["inputs"] = resident_inputs[batch["inputs"]]
            return train_step(state, batch, run, first_step + index)

        def run_iteration(index: Array, carry: tuple[TrainState, Any]) -> tuple[TrainState, Any]:
            state, logs = carry
            state, metrics = take_step(state, index)
            return state, jax.tree.map(lambda log, value: log.at[index].set(value), logs, metrics)

        if not self.supports_multi_step_dispatch:
            stepped, metrics = take_step(state, jnp.int32(0))
            state = jax.tree.map(functools.partial(jnp.where, step_count > 0), stepped, state)
            return state, jax.tree.map(lambda value: value[None], metrics)
        capacity = len(batches["weight"])
        _, metrics = jax.eval_shape(take_step, state, step_count)
        logs = jax.tree.map(lambda value: jnp.zeros(capacity, value.dtype), metrics)
        return lax.fori_loop(0, step_count, run_iteration, (state, logs))
