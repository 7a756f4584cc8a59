"""A config made concrete: its data, its model and its compiled steps."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config, get_assigned_keys, validate_config
from qcnn_jax.data import DataRequest, Dataset, load_dataset
from qcnn_jax.data.batches import count_steps_per_epoch
from qcnn_jax.data.dataset import NO_DIGESTS
from qcnn_jax.data.request import Arrays
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import Factory
from qcnn_jax.models.registry import ANY_RANK, MODELS
from qcnn_jax.runs.directory import FORMAT_VERSION, RunDirectory
from qcnn_jax.runs.state import TrainCounters
from qcnn_jax.tasks import get_task_type
from qcnn_jax.tasks.probing import Fingerprint, compute_fingerprint
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.step import RunArguments, TrainingProgram


class RunOrigin(NamedTuple):
    """What decides a run's splits and recipe, besides its config.

    Attributes:
        format_version: The version that the run began with.
        pretrained_digests: The examples that its initial weights were trained on.
        source_classes: For a fresh run, the class names of `train.init_from`.
    """

    format_version: int = FORMAT_VERSION
    pretrained_digests: np.ndarray = NO_DIGESTS
    source_classes: list[str] | None = None

    @classmethod
    def read(cls, run_directory: RunDirectory) -> Self:
        """Reads the origin of a run that has started."""
        format_version = run_directory.read_manifest()["format_version"]
        return cls(format_version, run_directory.read_trained_digests("before"))

    @property
    def legacy(self) -> bool:
        """Whether the run follows the rules of format version 1."""
        return self.format_version == 1


def select_arrays(config: ConfigDict, arrays: Arrays, data_dir: object = None) -> ConfigDict:
    """Returns `config` with the source that reads `arrays`. No other location may be given."""
    if not isinstance(arrays, Mapping):
        raise UserError(
            f'data must be a mapping such as {{"x": x, "y": y}}, not a {type(arrays).__name__}.'
        )
    assigned_keys = get_assigned_keys(config)
    has_other_source = "data.name" in assigned_keys and config.data.name not in ("npz", "auto")
    if data_dir or has_other_source or ("data.dir" in assigned_keys and config.data.dir):
        raise UserError("The arrays are given as data=, so omit data.name and any data directory.")
    values = flatten_config(config) | {"data.name": "npz", "data.dir": ""}
    return validate_config(values, assigned_keys=assigned_keys)


def create_data_request(config: ConfigDict, origin: RunOrigin) -> DataRequest:
    """Returns what the task and the model of a run need from its data."""
    task_type, model = get_task_type(config.task), config.model
    return DataRequest(
        task_type.target_kind,
        MODELS[model.name].spatial_ranks if model.name in MODELS else ANY_RANK,
        needs_pixels=task_type.needs_pixels or bool(model.weights) or model.standardize != "none",
        format_version=origin.format_version,
    )


def load_run_dataset(
    config: ConfigDict, origin: RunOrigin, arrays: Arrays | None = None
) -> Dataset:
    """Loads and splits the data of a run, which are `arrays` if the caller passed some."""
    request = dataclasses.replace(create_data_request(config, origin), arrays=arrays)
    return load_dataset(config.data, request, origin.pretrained_digests)


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """Everything about a run that follows from its config and its origin."""

    config: ConfigDict
    origin: RunOrigin
    dataset: Dataset
    program: TrainingProgram

    @classmethod
    def create(
        cls, config: ConfigDict, origin: RunOrigin, dataset: Dataset, factory: Factory | None = None
    ) -> Self:
        """Builds the model for `dataset`, from `factory` if it is a custom one."""
        if config.train.patience and not (dataset.validation and config.train.select == "best"):
            raise UserError("train.patience needs a validation split and train.select=best.")
        model = TaskModel(config, dataset.spec, factory, origin.legacy)
        _ = model.task.class_weights  # Checks their number.
        return cls(config, origin, dataset, TrainingProgram.create(model))

    @property
    def model(self) -> TaskModel:
        """The module and its task."""
        return self.program.model

    @functools.cached_property
    def model_fingerprint(self) -> Fingerprint | None:
        """What custom code computes. Built-in code is identified by its settings."""
        return compute_fingerprint(self.model) if self.model.has_custom_code else None

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch."""
        return count_steps_per_epoch(len(self.dataset.train), self.config.train)

    @property
    def total_steps(self) -> int:
        """The number of steps, unless training stops early."""
        return self.config.train.epochs * self.steps_per_epoch

    def is_finished(self, counters: TrainCounters) -> bool:
        """Returns whether training has taken its last step, or stopped early."""
        patience = self.config.train.patience
        return counters.step == self.total_steps or 0 < patience <= counters.stale_epochs

    def create_keys(self) -> tuple[Array, Array]:
        """Returns the key of the initial weights, and the key that is folded with each step."""
        init_key, step_key = jax.random.split(jax.random.key(np.uint32(self.config.seed)))
        return init_key, step_key

    def create_run_arguments(self) -> RunArguments:
        """Returns what the training steps take from this run's config and data."""
        model = dataclasses.replace(self.model, config=self.config, data=self.dataset.spec)
        return RunArguments.create(model, self.create_keys()[1], self.steps_per_epoch)
