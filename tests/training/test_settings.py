"""The declared config keys are exactly those that change a run."""

import functools
import hashlib
import shutil

import jax
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.config import flatten_config, list_presets, load_config, update_config
from qcnn_jax.config.validation import get_defaults
from qcnn_jax.data import DataSpec, get_source
from qcnn_jax.data.batches import get_training_batch
from qcnn_jax.models.registry import MODELS
from qcnn_jax.tasks import TASKS
from qcnn_jax.tasks.task_model import BATCH_AXIS, TaskModel
from qcnn_jax.training import settings
from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset
from tests.data.images import write_image_directory
from tests.data.official_files import create_cifar_files, create_mnist_files, write_files
from tests.tiny import ROOT, assert_train_raises, create_tiny_config

# Two valid values of each key that is not a boolean. A change takes the one that differs.
VALUES = {
    "seed": (0, 1),
    "model.algebra": ("real", "phm"),
    "model.phm_size": (2, 4),
    "model.width": (0.125, 0.5),
    "model.init": ("he", "glorot"),
    "model.norm": ("none", "layer"),
    "model.colour_parts": ("ijk", "rij"),
    "model.kernel_size": (3, 5),
    "model.dropout": (0.3, 0.4),
    "model.dense_dropout": (0.3, 0.4),
    "model.head_features": (0, 16),
    "model.hidden": ((8,), (16,)),
    "model.standardize": ("none", "imagenet"),
    "model.activation": ("relu", "sigmoid"),
    "model.quadratic.init": ("ones", "published"),
    "model.quadratic.pairing": ("channels", "columns"),
    "model.capsules.iterations": (2, 3),
    "model.capsules.init_deviation": (0.1, 0.2),
    "model.capsules.pad_to": (40, 42),
    "data.split_seed": (0, 1),
    "data.validation_fraction": (0.3, 0.4),
    "data.test_fraction": (0.3, 0.4),
    "data.folds": (2, 3),
    "data.fold": (0, 1),
    "data.train_limit": (11, 12),
    "data.test_limit": (2, 3),
    "data.image_size": (10, 12),
    "data.channels": (4, 1),
    "data.resize": ("squash", "crop"),
    "data.pixel_range": ((0.0, 2.0), (0.0, 3.0)),
    "data.scaling": ("none", "auto"),
    "data.layout": ("channels_first", "auto"),
    "data.ignore_label": (0, 1),
    "augment.scale": (0.3, 0.4),
    "augment.noise": (0.3, 0.4),
    "train.class_weights": ((1.0, 2.0, 3.0), "none"),
    "augment.shift": (1, 2),
    "augment.fill": ("edge", "black"),
    "augment.crop": (0.1, 0.2),
    "augment.crop_aspect": (2.0, 3.0),
    "augment.colour_jitter": (0.1, 0.2),
    "noise.salt_and_pepper": (0.1, 0.2),
    "noise.gaussian": (0.1, 0.2),
    "train.epochs": (1, 2),
    "train.epoch_size": (1000, 2000),
    "train.min_epoch_size": (10_000, 20_000),
    "train.patch_size": (16, 18),
    "train.batch_size": (4, 8),
    "train.precision": ("float32", "bfloat16"),
    "train.label_smoothing": (0.3, 0.4),
    "train.reconstruction_weight": (0.1, 0.2),
    "train.auxiliary_weight": (0.1, 0.2),
    "train.l2_penalty": (0.1, 0.2),
    "train.trainable": ("all", "head"),
    "optimizer.name": ("sgd", "adamw"),
    "optimizer.learning_rate": (0.1, 0.2),
    "optimizer.head_rate_factor": (2.0, 3.0),
    "optimizer.schedule": ("cosine", "linear"),
    "optimizer.warmup_fraction": (0.3, 0.4),
    "optimizer.inverse_time_decay": (0.1, 0.2),
    "optimizer.exponential_decay": (0.1, 0.2),
    "optimizer.decay_epochs": (2, 3),
    "optimizer.weight_decay": (0.3, 0.4),
}
# What a key needs in order to be read.
QUADRATIC = {"model.activation": "quadratic", "model.kernel_size": 1}
PREREQUISITES = {
    "model.phm_size": {"model.algebra": "phm"},
    "model.colour_parts": {"model.algebra": "quaternion", "data.vectors": False},
    "data.scaling": {"task": "classification", "model.standardize": "none"},
    "model.pool_first": {"model.norm": "batch"},
    "model.norm_after": {"model.norm": "batch"},
    "model.quadratic.init": QUADRATIC,
    "model.quadratic.pairing": QUADRATIC,
    "augment.rotate": {"data.vectors": True},
    "data.fold": {"data.folds": 2},
    "data.resize": {"data.image_size": (5, 9)},
    "augment.fill": {"augment.shift": 1},
    "augment.crop_aspect": {"augment.crop": 0.5},
    "train.auxiliary_weight": {"model.name": "googlenet", "model.auxiliary_heads": True},
    "train.patch_size": {"model.name": "photo_cnn"},
    "optimizer.decay_epochs": {"optimizer.exponential_decay": 0.5},
}
# These select components or files, or act between steps. Other tests observe their effects.
UNTRACED_KEYS = {
    *("task", "model.name", "model.weights", "data.name", "data.dir", "data.cache_dir"),
    *("data.skip_unreadable", "train.select", "train.patience", "train.init_from"),
    "train.metric",
    *(key for key in get_defaults() if key.startswith("logging.")),
}
SPECS = [
    *list_presets(),
    *("fast_cifar10:long", "denoiser:published", "signals:equivariant", "signals:transformer"),
]
SIGNALS = np.random.default_rng(0).normal(size=(40, 18, 3))
# Arrays for the presets that read some. Only images can be resized, or have colors.
ARRAYS = {
    "classification": {"x": SIGNALS, "y": np.arange(40) % 3},
    "rotation": {"x": SIGNALS, "y": np.tile([1.0, 0, 0, 0], (40, 1))},
    "segmentation": {"x": SIGNALS, "y": SIGNALS.argmax(-1)},
}
IMAGE_KEYS = {"data.image_size", "data.channels", "data.resize", "data.pixel_range"}


def change_values(config, keys):
    values = flatten_config(config)
    changes = {}
    for key in keys:
        first, second = VALUES.get(key, (False, True))
        changes[key] = second if values[key] in (first, (first, first)) else first
    return update_config(config, changes)


def load_small_config(spec):
    config = update_config(load_config(spec), {"model.width": 0.125, "model.weights": ""})
    return update_config(config, {"data.name": "npz"}) if reads_arrays(config) else config


def reads_arrays(config):
    return config.data.name in ("npz", "auto")


def collect_cases():
    """Returns a preset for each pair of a component and a key that it declares."""
    cases = {}
    for spec in ["demo", *SPECS]:
        config = load_small_config(spec)
        components = {
            config.model.name: MODELS[config.model.name],
            config.task: TASKS[config.task],
            config.data.name: get_source(config.data.name),
        }
        declared = {key: name for name, entry in components.items() for key in entry.config_keys}
        keys = (settings.get_read_keys(config) | declared.keys()) - UNTRACED_KEYS
        if reads_arrays(config):
            keys -= IMAGE_KEYS | {"model.standardize"}
        for key in sorted(keys):
            cases.setdefault((declared.get(key, "loop"), key), spec)
    loop_keys = {"augment.fill", "augment.crop_aspect", "optimizer.decay_epochs"}
    cases |= {("loop", key): "demo" for key in loop_keys}
    return [pytest.param(spec, *case, id="-".join(case)) for case, spec in sorted(cases.items())]


def load_dataset(config):
    if reads_arrays(config):
        return load_run_dataset(config, RunOrigin(), ARRAYS[config.task])
    return load_run_dataset(config, RunOrigin())


def hash_trace(function, *arguments):
    trace = jax.make_jaxpr(function)(*arguments)
    constants = b"".join(np.asarray(constant).tobytes() for constant in trace.consts)
    return hashlib.sha256(str(trace).encode() + constants).hexdigest()


@functools.cache
def trace_settings(items):
    config = qcnn_jax.config.validate_config(dict(items))
    data = DataSpec((36, 64, 3), tuple("abc"))
    if reads_arrays(config):
        data = load_dataset(update_config(load_config("signals"), {"task": config.task})).spec
    model = TaskModel(config, data)
    return hash_trace(
        lambda key, images: model.compute_mapped_metrics(model.init(key), images, key),
        jax.random.key(0),
        model.abstract_inputs,
    )


def observe_program(config):
    return trace_settings(tuple(flatten_config(config).items()))


def observe_data(config):
    dataset = load_dataset(config)
    return dataset.compute_fingerprint(), dataset.train.read(np.arange(4))["inputs"].tobytes()


def observe_loop(config):
    experiment = Experiment.create(config, RunOrigin(), load_dataset(config))
    program, run = experiment.program, experiment.create_run_arguments()
    batch = get_training_batch(experiment.dataset.train, config.train, config.seed, 0)
    step = jax.vmap(program.train_step, (None, 0, None, None), axis_name=BATCH_AXIS)
    shards = {name: values[None] for name, values in batch.items()}
    trace = hash_trace(step, program.abstract_state, shards, run, 0)
    return trace, run.hyperparameters, batch["inputs"].tobytes(), experiment.total_steps


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    mnist = write_files(root / "mnist", create_mnist_files(train=90)[0])
    return {
        "cifar10": write_files(root / "cifar10", create_cifar_files(count=20)[0]),
        "mnist": mnist,
        "fashion_mnist": mnist,
        "folder": write_image_directory(root / "images", {"a": 20, "b": 20}),
    }


@pytest.mark.parametrize(("spec", "component", "key"), collect_cases())
def test_every_declared_key_changes_program_or_data(spec, component, key, data_directories):
    config = update_config(load_small_config(spec), PREREQUISITES.get(key, {}))
    observe = observe_program
    if component == "loop":
        observe = observe_loop
    elif key.startswith("data.") and key != "data.pixel_range":
        config.data.dir = str(data_directories.get(config.data.name, ""))
        observe = observe_data
    assert key in settings.get_read_keys(config)
    assert observe(change_values(config, [key])) != observe(config)


@pytest.mark.parametrize("spec", SPECS)
def test_undeclared_keys_leave_program_unchanged(spec):
    config = load_small_config(spec)
    unread_keys = get_defaults().keys() - settings.get_read_keys(config) - UNTRACED_KEYS
    # The layers follow it on any data, but only a source of arrays accepts it.
    unread_keys -= {"data.vectors"}
    assert observe_program(change_values(config, unread_keys)) == observe_program(config)


def test_every_model_and_task_has_a_preset():
    """The other two tasks use the presets of classification and segmentation."""
    configs = [load_config(spec) for spec in SPECS]
    assert {config.model.name for config in configs} == MODELS.keys()
    assert {config.task for config in configs} == TASKS.keys() - {"multilabel", "regression"}


@pytest.mark.parametrize("preset", list_presets())
def test_copy_of_preset_sets_only_keys_that_it_reads(preset, tmp_path):
    config = load_config(shutil.copy(ROOT / "configs" / f"{preset}.py", tmp_path))
    assert settings.find_undeclared_settings(config, None) == {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.hidden": 64}, "shallow_cnn does not read it. It applies to model.name mlp, mnist"),
        ({"model.phm_size": 2}, "with model.algebra=phm"),
        ({"noise.gaussian": 0.1}, "task=classification does not read it.*task denoising"),
        ({"data.test_fraction": 0.2}, "data.name=shapes does not read it"),
        ({"data.dir": "images"}, "data.name=shapes does not read it"),
        ({"data.resize": "squash"}, "data.resize is set, but has no effect"),
        ({"train.patch_size": 20}, "the inputs are only 20x20x3 images"),
        ({"train.select": "best", "data.validation_fraction": 0}, "no validation split"),
    ],
)
def test_setting_without_effect_raises(tmp_path, changes, message):
    assert_train_raises(create_tiny_config(changes), tmp_path, message)


def test_pretrained_preset_takes_another_model_once_weights_are_cleared():
    changes = {"model.name": "photo_cnn", "model.weights": ""}
    config = update_config(load_config("finetune_resnet18"), changes)
    assert settings.find_undeclared_settings(config, None) == {}


def test_initializer_is_unused_if_init_from_supplies_every_weight(finished_run, tmp_path):
    config = create_tiny_config({"train.init_from": finished_run, "model.init": "glorot"})
    assert_train_raises(config, tmp_path, "model.init is set.*supplies every weight")


def test_variants_that_differ_in_inactive_setting_are_identical(tmp_path):
    with pytest.raises(qcnn_jax.UserError, match="the same program on the same data"):
        qcnn_jax.compare(create_tiny_config(), tmp_path, {"train.patch_size": [0, 64]})
