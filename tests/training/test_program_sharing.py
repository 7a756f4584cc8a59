"""Which runs share a compiled program, and that sharing changes no result."""

import dataclasses
import sys

import chex
import jax
import numpy as np
import pytest
from flax import linen
from jax.experimental.compilation_cache import compilation_cache

import qcnn_jax
from qcnn_jax.data.batches import get_training_batch
from qcnn_jax.data.spec import Scaling
from qcnn_jax.models.registry import MODELS
from qcnn_jax.runtime import program_cache
from qcnn_jax.tasks.task_model import BATCH_AXIS, RUN_ONCE_OPTIONS, TaskModel
from qcnn_jax.training.step import TrainingProgram
from tests.tiny import (
    create_experiment,
    create_tiny_config,
    load_last_state,
    read_metric_lines,
    record_compiler_events,
)

RUN_CHANGES = {
    "seed": 5,
    "train.epochs": 2,
    "data.train_limit": 70,
    "data.split_seed": 1,
    "optimizer.learning_rate": 0.003,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_fraction": 0.3,
    "optimizer.weight_decay": 0.1,
    "optimizer.head_rate_factor": 2,
}


@pytest.fixture(scope="module", autouse=True)
def _use_empty_caches(tmp_path_factory):
    """Makes the counts independent of earlier tests, and of concurrent edits to the source."""
    jax_cache_directory = jax.config.values["jax_compilation_cache_dir"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("psutil.Process.create_time", lambda _: sys.float_info.max)
        program_cache.clear_memory_entries()
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
        yield
    jax.config.update("jax_compilation_cache_dir", jax_cache_directory)
    compilation_cache.reset_cache()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The directory of a run on an empty cache, which lowers each of its programs once."""
    workdir = tmp_path_factory.mktemp("first")
    with record_compiler_events("jaxpr_to_mlir_module") as names:
        qcnn_jax.train(create_tiny_config(), workdir)
    # A pmap has no name of its own. These are the training and the evaluation step.
    assert names.count("jit(_fun)") == 2
    assert names.count("jit(initialize_state)") == names.count("jit(create_visualizations)") == 1
    return workdir


def get_source_key(changes=None):
    return create_experiment(create_tiny_config(changes)).program.source_key


def test_run_with_other_arguments_lowers_nothing(first_run, tmp_path):
    with record_compiler_events("jaxpr_to_mlir_module") as names:
        qcnn_jax.train(create_tiny_config(RUN_CHANGES), tmp_path)
    assert names == []
    lines = read_metric_lines(tmp_path)
    assert [line["step"] for line in lines] == [3, 5, 6, 9, 10]
    expected = [0.003 * 3 / 4, *(0.0015 * (1 + np.cos(np.pi * np.array([1, 2, 5, 6]) / 7)))]
    assert [line["learning_rate"] for line in lines] == pytest.approx(expected, rel=1e-5)


def test_programs_from_disk_give_identical_run(first_run, tmp_path):
    program_cache.clear_memory_entries()
    with record_compiler_events("jaxpr_to_mlir_module") as names:
        qcnn_jax.train(create_tiny_config(), tmp_path)
    assert names == []
    chex.assert_trees_all_equal(load_last_state(tmp_path), load_last_state(first_run))
    assert read_metric_lines(tmp_path) == read_metric_lines(first_run)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer.name": "sgd"},
        {"model.dropout": 0.1},
        {"augment.shift": 2},
        {"data.pixel_range": (0, 1)},
        {"train.l2_penalty": 0.1},
        {"train.class_weights": "balanced"},
    ],
    ids=str,
)
def test_traced_setting_changes_source_key(changes):
    assert get_source_key(changes) not in (get_source_key(), None)


def test_folds_share_a_program_and_keep_their_class_weights():
    config = create_tiny_config({"train.class_weights": "balanced"})
    experiment = create_experiment(config)
    batch = get_training_batch(experiment.dataset.train, config.train, seed=0, step=0)
    batch = {name: values[None] for name, values in batch.items()}
    batch["inputs"] = batch["inputs"] / np.float32(255)
    class_count = len(experiment.dataset.class_names)

    def create_fold_model(seed):
        random = np.random.RandomState(seed)
        scaling = Scaling(*(tuple(random.uniform(1, 2, 3)) for _ in range(2)))
        frequencies = tuple(random.dirichlet(np.ones(class_count)))
        data = dataclasses.replace(
            experiment.dataset.spec, input_scaling=scaling, class_frequencies=frequencies
        )
        return TaskModel(config, data)

    first, second = (TrainingProgram.create(create_fold_model(seed)) for seed in (0, 1))
    assert first.source_key == second.source_key is not None
    state = experiment.program.initialize_state(jax.random.key(0))
    run = experiment.create_run_arguments()._replace(class_weights=second.model.task.class_weights)

    def compute_losses(state, batch):
        _, metrics = first.train_step(state, batch, run, 0)
        key = jax.random.fold_in(run.key, 0)
        expected, _ = second.model.compute_train_metrics(state.variables, batch, key)
        return metrics["loss"], expected["loss"].mean()

    mapped = jax.vmap(compute_losses, (None, 0), axis_name=BATCH_AXIS)
    losses = jax.jit(mapped, compiler_options=RUN_ONCE_OPTIONS)(state, batch)
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_custom_code_has_no_source_key():
    config = create_tiny_config(custom=True)
    data = create_experiment(config).dataset.spec
    assert TaskModel(config, data).source_key
    assert TaskModel(config, data, lambda: linen.Dense(3)).source_key is None
    MODELS["registered"] = dataclasses.replace(MODELS["shallow_cnn"], build=lambda *_: None)
    try:
        config.model.name = "registered"
        assert TaskModel(config, data).source_key is None
    finally:
        del MODELS["registered"]
