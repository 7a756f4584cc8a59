"""Building the experiments of a comparison, which share datasets and compiled programs."""

import dataclasses

from ml_collections import ConfigDict

from qcnn_jax.comparison.jobs import Job
from qcnn_jax.config import flatten_config, update_config
from qcnn_jax.data import Dataset
from qcnn_jax.data.request import Arrays
from qcnn_jax.models.custom import get_custom_config_keys, import_custom_factory
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.training import resume
from qcnn_jax.training.experiment import (
    Experiment,
    RunOrigin,
    create_data_request,
    load_run_dataset,
)


class ExperimentBuilder:
    """Builds experiments one after another, reusing the last dataset where that is the same."""

    def __init__(self, format_version: int, arrays: Arrays | None) -> None:
        self._arrays = arrays
        self._format_version = format_version
        self._dataset_key: object = None
        self._dataset: Dataset | None = None
        self._last_experiment: Experiment | None = None

    def build(
        self,
        config: ConfigDict,
        seed: int,
        run_directory: RunDirectory,
        previous: Experiment | None = None,
    ) -> Experiment:
        """Builds one seed of a variant. It shares the compiled steps of its `previous` seed."""
        config = update_config(config, {"seed": seed})
        origin = resume.find_origin(config, run_directory, self._format_version)
        dataset = self._load_dataset(config, origin)
        factory = import_custom_factory(config.model.name)
        reads_seed = factory and "seed" in get_custom_config_keys(factory)
        if previous and previous.dataset is dataset and not reads_seed:
            return dataclasses.replace(previous, config=config)
        return Experiment.create(config, origin, dataset, factory)

    def build_job(self, job: Job) -> Experiment:
        """Builds the experiment of `job`, from the last one if only their seeds differ."""
        previous, seed, values = self._last_experiment, job.config.seed, flatten_config(job.config)
        if previous and flatten_config(previous.config) | {"seed": seed} != values:
            previous = None
        self._last_experiment = self.build(job.config, seed, job.run_directory, previous)
        return self._last_experiment

    def _load_dataset(self, config: ConfigDict, origin: RunOrigin) -> Dataset:
        request = create_data_request(config, origin)
        key = (flatten_config(config.data), request, origin.pretrained_digests.tobytes())
        if self._dataset is None or key != self._dataset_key:
            self._dataset, self._dataset_key = load_run_dataset(config, origin, self._arrays), key
        return self._dataset
