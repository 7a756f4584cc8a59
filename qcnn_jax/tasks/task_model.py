"""A module with its task and its preprocessing: all that is needed to run it, without any data."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.errors import FlaxError
from flax.traverse_util import flatten_dict
from jax import Array
from ml_collections import ConfigDict

from qcnn_jax import ops
from qcnn_jax.config import flatten_config
from qcnn_jax.data import DataSpec
from qcnn_jax.data.augmentation import Augmentation, scale_inputs
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.models.algebra_specs import ALGEBRAS
from qcnn_jax.models.custom import Factory
from qcnn_jax.models.interceptors import TRAIN_FLAG_LAYERS, get_train_flags, intercept_flax_layers
from qcnn_jax.models.registry import MODELS, create_model
from qcnn_jax.models.summary import LayerSummary, summarize_layers
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime.cache_keys import compute_source_key, hash_values
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.runtime.program_cache import CachedFunction, load_or_compute
from qcnn_jax.tasks import Task, get_task_type
from qcnn_jax.tasks.shared_settings import remove_run_settings, remove_statistics

# The mapped axis that a batch is split over.
BATCH_AXIS = "batch"
# Optimizing a program that runs once would take longer than it saves.
RUN_ONCE_OPTIONS = {"xla_backend_optimization_level": 0}


@dataclasses.dataclass(frozen=True, eq=False)
class TaskModel:
    """Runs a module on the inputs of a batch, as `DataSpec.prepare_inputs` returns them.

    Attributes:
        factory: That of a custom model, or None for a built-in one.
        legacy: Whether the run has format version 1.
    """

    config: ConfigDict
    data: DataSpec
    factory: Factory | None = None
    legacy: bool = False

    def with_config(self, config: ConfigDict) -> Self:
        """Returns the model of other settings, for the same data."""
        return dataclasses.replace(self, config=config)

    def with_class_weights(self, class_weights: Any) -> Self:
        """Returns the model whose task uses these weights, which may be traced, unless None."""
        if class_weights is None:
            return self
        model = dataclasses.replace(self)
        vars(model.task)["class_weights"] = class_weights  # The value of its cached property.
        return model

    @functools.cached_property
    def shared_model(self) -> Self:
        """The model to trace for initialization, training and evaluation.

        It lacks the settings and statistics in which runs that share a program may differ, so
        reading one is an error and not a stale value. Custom code may read any, so it keeps all.
        """
        if not self.source_key:
            return self
        config, data = remove_run_settings(self.config), remove_statistics(self.data, self.config)
        return dataclasses.replace(self, config=config, data=data)

    @functools.cached_property
    def source_key(self) -> str | None:
        """Identifies `shared_model` without tracing it. It is None for custom code."""
        config = self.config
        if self.has_custom_code:
            return None
        # A script may have added its own entry to a registry.
        code = (
            get_choice(MODELS, config.model.name, "model.name").build,
            get_choice(ALGEBRAS, config.model.algebra, "model.algebra"),
            get_task_type(config.task),
        )
        settings = flatten_config(remove_run_settings(config))
        data = remove_statistics(self.data, config)
        return compute_source_key(settings, data, self.legacy, code=code)

    @functools.cached_property
    def task(self) -> Task:
        """The loss, metrics and predictions."""
        return get_task_type(self.config.task)(self.config, self.data)

    @functools.cached_property
    def module(self) -> linen.Module:
        """The Flax module, which needs no mapped axis."""
        return create_model(self.config, self.task.outputs, self.factory)

    @functools.cached_property
    def _training_module(self) -> linen.Module:
        return create_model(self.config, self.task.outputs, self.factory, BATCH_AXIS)

    @property
    def abstract_inputs(self) -> jax.ShapeDtypeStruct:
        """A batch of one example."""
        return jax.ShapeDtypeStruct((1, *self.data.input_shape), self.data.batch_dtype)

    @property
    def has_custom_code(self) -> bool:
        """Whether the model, the task or the algebra is the user's own."""
        names = (self.config.task, self.config.model.algebra)
        return bool(self.factory) or any(map(is_import_path, names))

    @property
    def augmentation(self) -> Augmentation:
        """The transforms of a training batch."""
        return Augmentation(self.config, self.data, self.task.target_kind)

    @functools.cached_property
    def abstract_variables(self) -> Variables:
        """The shapes and types of the variables. Raises `UserError` if the model cannot run."""
        return load_or_compute("abstract_variables", self.source_key, self._trace_variables)

    def _trace_variables(self) -> Variables:
        patch_size = self.config.train.patch_size

        def trace_model(key: Array, inputs: Array) -> Variables:
            variables = self.init(key)
            self.predict(variables, inputs)
            batch = self.create_placeholder_batch(inputs)
            patches, _ = self.augmentation(batch["inputs"], batch["targets"], key[None])
            if patch_size:
                self.task.predict(self._bind_variables(variables), patches)
            if self.has_custom_code:
                self.compute_mapped_metrics(variables, inputs, key)
            return variables

        try:
            return jax.eval_shape(trace_model, jax.random.key(0), self.abstract_inputs)
        except (ValueError, TypeError, NameError, LookupError, FlaxError) as error:
            inputs = self.data.describe_inputs()
            if patch_size:
                inputs += f" with train.patch_size={patch_size}"
            if is_import_path(self.config.task):
                inputs += f" for the task {self.config.task}"
            raise UserError(f"{self.config.model.name} cannot run on {inputs}. {error}") from error

    @property
    def parameter_count(self) -> int:
        """The number of trainable values."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_variables["params"]))

    @functools.cached_property
    def layers(self) -> list[LayerSummary]:
        """Each layer that has parameters."""
        shard_size = max(1, self.config.train.batch_size // jax.device_count())

        def forward(variables: Variables, inputs: Array) -> Any:
            return self._bind_variables(variables)(self._scale_inputs(inputs))

        init = functools.partial(self.init, jax.random.key(0))
        batch = self.abstract_inputs.update(shape=(shard_size, *self.data.input_shape))
        name = f"layers_{jax.default_backend()}_{shard_size}"
        return load_or_compute(
            name, self.source_key, lambda: summarize_layers(init, forward, batch)
        )

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of one example's forward pass."""
        return sum(layer.multiply_adds for layer in self.layers)

    @property
    def executed_multiply_adds(self) -> int:
        """Those that this platform's algorithms execute for it, at the training batch size."""
        return sum(layer.executed_multiply_adds for layer in self.layers)

    def init(self, key: Array) -> Variables:
        """Returns the initial parameters, and any other collections."""
        inputs = self._scale_inputs(jnp.zeros((1, *self.data.input_shape)))
        module, flags = _set_train_mode(self.module, train=False)
        with self._adapt_layers(train=False), linen.intercept_methods(self._check_train_flag):
            variables = module.init({"params": key, "default": key}, inputs, **flags)
        # Sown values are tuples. They are not state: they would grow with every pass.
        state = {
            name: collection
            for name, collection in variables.items()
            if not any(isinstance(leaf, tuple) for leaf in flatten_dict(collection).values())
        }
        if "params" not in state:
            raise UserError(f"{self.config.model.name} has no parameters to train.")
        # Every device holds all the variables, so partitioning annotations have no use.
        return linen.meta.unbox(state)

    def apply(
        self,
        variables: Variables,
        inputs: Array,
        *,
        train: bool = False,
        key: Array | None = None,
        **options: Any,
    ) -> Any:
        """Returns the module's output for scaled `inputs`, and the collections that it updated.

        Training mode needs a `key`, the same on every device, and the mapped axis `BATCH_AXIS`.
        """
        mutable = [name for name in variables if name != "params"] if train else []
        rngs = {}
        if key is not None:
            # For any other stream, Linen falls back to "params" and NNX to "default".
            fallback_key = jax.random.fold_in(key, 1)
            rngs = {"dropout": key, "params": fallback_key, "default": fallback_key}
        module, flags = _set_train_mode(self._training_module if train else self.module, train)
        with self._adapt_layers(train=train):
            return module.apply(variables, inputs, rngs=rngs, mutable=mutable, **flags, **options)

    def predict(self, variables: Variables, inputs: Array) -> Array:
        """Returns the task's prediction for each example."""
        return self.task.predict(self._bind_variables(variables), self._scale_inputs(inputs))

    def compute_eval_metrics(
        self, variables: Variables, batch: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Returns each example's metrics, for a batch of "inputs", "targets" and "id"."""
        forward = self._bind_variables(variables)
        return self.task.compute_metrics(forward, self._prepare_eval_batch(batch), train=False)

    def compute_train_metrics(
        self, variables: Variables, batch: Mapping[str, Array], key: Array
    ) -> tuple[dict[str, Array], Variables]:
        """Returns the metrics of one device's shard of a batch, and the updated collections.

        `key` is the step's key, the same on every device.
        """
        augment_key, dropout_key = jax.random.split(key)
        count = len(batch["inputs"])
        augment_keys = ops.example_keys(augment_key, count, BATCH_AXIS)
        inputs, targets = self.augmentation(batch["inputs"], batch["targets"], augment_keys)
        task_keys = ops.example_keys(jax.random.fold_in(key, 2), count, BATCH_AXIS)
        # A frozen body keeps its statistics too.
        train = self.config.train.trainable == "all"
        updated: Variables = {}

        def forward(inputs: Array, **options: Array) -> Any:
            output, changes = self.apply(variables, inputs, train=train, key=dropout_key, **options)
            updated.update(changes)
            return output

        batch = {**batch, "inputs": inputs, "targets": targets, "key": task_keys}
        metrics = self.task.compute_metrics(forward, batch, train=True)
        shapes = {name: jnp.shape(values) for name, values in metrics.items()}
        if "loss" not in shapes or any(shape != (count,) for shape in shapes.values()):
            raise ValueError(
                'In training, compute_metrics must return "loss" and any other metrics with one '
                f"value for each example, of shape (batch,). For a batch of {count}: {shapes}."
            )
        return metrics, updated

    def create_placeholder_batch(self, inputs: Array) -> dict[str, Array]:
        """Returns a training batch of `inputs`, cropped to `train.patch_size`, with targets 0."""
        data = self.data
        batch = {"inputs": inputs}
        batch["targets"] = jnp.zeros((len(inputs), *data.target_shape), data.target_dtype)
        patch = np.s_[:, *[slice(self.config.train.patch_size or None)] * len(data.spatial_shape)]
        dense_names = batch.keys() if data.has_dense_targets else ["inputs"]
        return batch | {name: batch[name][patch] for name in dense_names}

    def compute_mapped_metrics(self, variables: Variables, inputs: Array, key: Array) -> Any:
        """Runs `compute_train_metrics` as on a single device, to trace it."""
        batch = {name: x[None] for name, x in self.create_placeholder_batch(inputs).items()}
        mapped = jax.vmap(self.compute_train_metrics, (None, 0, None), axis_name=BATCH_AXIS)
        return mapped(variables, batch, key)

    @functools.cached_property
    def create_visualizations(self) -> Callable[..., dict[str, Array]]:
        """The compiled function from (variables, batch) to the task's image grids, in uint8."""

        def create_visualizations(variables: Variables, batch: Mapping[str, Array]) -> Any:
            forward = self._bind_variables(variables)
            grids = self.task.create_visualizations(forward, self._prepare_eval_batch(batch))
            return jax.tree.map(lambda grid: jnp.uint8((255 * grid.clip(0, 1)).round()), grids)

        return self._cache_function("create_visualizations", jax.jit(create_visualizations))

    @functools.cached_property
    def predict_once(self) -> Callable[[Variables, Any], Array]:
        """`predict`, compiled quickly for a few calls."""
        function = jax.jit(functools.partial(self.predict), compiler_options=RUN_ONCE_OPTIONS)
        return self._cache_function("predict_once", function)

    def _cache_function(self, name: str, function: Any) -> CachedFunction:
        """For an inference function, which unlike those of `shared_model` may read the scalings."""
        scalings = (self.data.input_scaling, self.data.target_scaling)
        source_key = self.source_key and hash_values(self.source_key, scalings)
        return CachedFunction(name, source_key, function)

    def _scale_inputs(self, inputs: Array) -> Array:
        return scale_inputs(inputs, self.config, self.data)

    def _bind_variables(self, variables: Variables) -> Callable[..., Any]:
        return lambda inputs, **options: self.apply(variables, inputs, **options)[0]

    def _prepare_eval_batch(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        # Keys depend on the example alone, so every run and batch size sees the same test noise.
        keys = jax.vmap(jax.random.key)(batch["id"])
        return {**batch, "inputs": self._scale_inputs(batch["inputs"]), "key": keys}

    def _adapt_layers(self, *, train: bool) -> contextlib.AbstractContextManager[Any]:
        if not self.factory:
            return contextlib.nullcontext()
        axis_name = BATCH_AXIS if train else None
        return intercept_flax_layers(train=train, axis_name=axis_name, legacy=self.legacy)

    def _check_train_flag(
        self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        if isinstance(context.module, TRAIN_FLAG_LAYERS):
            names = set().union(*_get_parameter_names(type(self.module)))
            if not get_train_flags(names, train=True):
                raise UserError(
                    f"{self.config.model.name} has a {type(context.module).__name__} layer, but "
                    "no train flag. Give its __call__ a parameter named train."
                )
        return call(*args, **kwargs)


def _get_parameter_names(module_type: type[linen.Module]) -> tuple[set[str], set[str]]:
    """Returns the names of a module's fields, and those of the parameters of its `__call__`."""
    call_parameters = set(inspect.signature(module_type.__call__).parameters)
    fields = {field.name for field in dataclasses.fields(module_type)}
    return fields - call_parameters, call_parameters


def _set_train_mode(module: linen.Module, train: bool) -> tuple[linen.Module, dict[str, Any]]:
    """Returns `module` with its train-flag fields set, and the train flags for its call."""
    fields, call_parameters = _get_parameter_names(type(module))
    field_values: dict[str, Any] = get_train_flags(fields, train=train)
    call_flags = get_train_flags(call_parameters, train=train)
    return dataclasses.replace(module, **field_values), call_flags
