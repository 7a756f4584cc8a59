"""Which config keys a run reads. Assigning any other is an error, since it would do nothing.

Models, tasks and data sources declare their keys in their registry entries. This module adds the
keys of the training loop, and the conditions under which a declared key is read.
"""

from collections.abc import Callable, Collection, Mapping, Set
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config, get_assigned_keys, update_config
from qcnn_jax.config.command_line import format_value
from qcnn_jax.config.validation import get_default, get_defaults
from qcnn_jax.data import SOURCES, get_source
from qcnn_jax.data.image_io import Preprocessing
from qcnn_jax.data.sources import resolve_source_name
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.models.algebra_specs import ALGEBRAS, REAL_SPEC, get_algebra_spec
from qcnn_jax.models.custom import Factory, get_custom_config_keys
from qcnn_jax.models.layer_factory import NORMS, PIXEL_STATISTICS, PRECISIONS
from qcnn_jax.models.plain_cnn import ACTIVATIONS, QUADRATIC_INITS, QUADRATIC_PAIRINGS
from qcnn_jax.models.registry import MODELS
from qcnn_jax.ops.pixels import COLOUR_PARTS
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.tasks import TASKS, get_task_type
from qcnn_jax.tasks.probing import hash_program
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.optimizers import OPTIMIZERS, SCHEDULES, TRAINABLE

_CHOICES: dict[str, Collection[str]] = {
    "task": TASKS,
    "model.name": MODELS,
    "model.algebra": ALGEBRAS,
    "model.init": REAL_SPEC.inits,
    "model.norm": NORMS,
    "model.colour_parts": COLOUR_PARTS,
    "model.standardize": PIXEL_STATISTICS,
    "model.activation": ACTIVATIONS,
    "model.quadratic.init": QUADRATIC_INITS,
    "model.quadratic.pairing": QUADRATIC_PAIRINGS,
    "train.precision": PRECISIONS,
    "train.trainable": TRAINABLE,
    "optimizer.name": OPTIMIZERS,
    "optimizer.schedule": SCHEDULES,
}
_IMPORTABLE_KEYS = ("task", "model.name", "model.algebra")

# The key that selects a component -> its registry.
_REGISTRIES: dict[str, Mapping[str, Any]] = {
    "model.name": MODELS,
    "task": TASKS,
    "data.name": SOURCES,
}
# The keys that every run reads.
_LOOP_KEYS = frozenset(
    {
        *("seed", "task", "model.name", "train.epochs", "train.epoch_size", "train.patch_size"),
        *("train.batch_size", "train.l2_penalty", "train.select", "train.patience"),
        *("train.trainable", "train.init_from", "train.metric", "train.min_epoch_size"),
        *(key for key in get_defaults() if key.startswith(("augment.", "optimizer.", "logging."))),
    }
)
_INITIALIZER_KEYS = ("model.init", "model.quadratic.init", "model.capsules.init_deviation")
# Keys with these prefixes do not affect the result. The data is compared by its fingerprint.
_RESULT_INDEPENDENT_PREFIXES = ("data.dir", "data.cache_dir", "logging.")


class _Condition(NamedTuple):
    description: str
    is_met: Callable[[ConfigDict], Any]


_HAS_QUADRATIC_ACTIVATION = _Condition(
    "a quadratic `model.activation`", lambda config: config.model.activation.startswith("quadratic")
)
_HAS_TRAINABLE_BODY = _Condition(
    "`train.trainable=all`", lambda config: config.train.trainable == "all"
)
_CONDITIONS = {
    "model.phm_size": _Condition(
        "`model.algebra=phm`", lambda config: config.model.algebra == "phm"
    ),
    "model.colour_parts": _Condition(
        "an algebra of 4 dimensions and no `data.vectors`",
        lambda config: get_algebra_spec(config.model).algebra.size == 4 and not config.data.vectors,
    ),
    "model.standardize": _Condition("no `model.weights`", lambda config: not config.model.weights),
    "model.pool_first": _Condition("a `model.norm`", lambda config: config.model.norm != "none"),
    "model.norm_after": _Condition("a `model.norm`", lambda config: config.model.norm != "none"),
    "model.dropout": _HAS_TRAINABLE_BODY,
    "model.dense_dropout": _HAS_TRAINABLE_BODY,
    "model.quadratic.init": _HAS_QUADRATIC_ACTIVATION,
    "model.quadratic.pairing": _HAS_QUADRATIC_ACTIVATION,
    "model.capsules.detach": _Condition(
        "more than one iteration", lambda config: config.model.capsules.iterations > 1
    ),
    "augment.fill": _Condition("an `augment.shift`", lambda config: config.augment.shift),
    "augment.rotate": _Condition("`data.vectors`", lambda config: config.data.vectors),
    "augment.crop_aspect": _Condition("an `augment.crop`", lambda config: config.augment.crop),
    "train.min_epoch_size": _Condition(
        "no `train.epoch_size`", lambda config: not config.train.epoch_size
    ),
    "train.reconstruction_weight": _Condition(
        "a decoder", lambda config: config.model.capsules.decoder
    ),
    "train.auxiliary_weight": _Condition(
        "auxiliary heads",
        lambda config: config.model.auxiliary_heads or is_import_path(config.model.name),
    ),
    "optimizer.decay_epochs": _Condition(
        "an `optimizer.exponential_decay`", lambda config: config.optimizer.exponential_decay < 1
    ),
}


def check_choices(config: ConfigDict) -> None:
    """Raises `UserError` if a setting names something that its registry lacks."""
    values = flatten_config(config)
    for key, choices in _CHOICES.items():
        if key not in _IMPORTABLE_KEYS or not is_import_path(values[key]):
            get_choice(dict.fromkeys(choices), values[key], key)
    Preprocessing.from_config(config.data)  # Checks data.resize.


def get_read_keys(config: ConfigDict, factory: Factory | None = None) -> set[str]:
    """Returns the keys that a run of `config` may read. Without its `factory`, that is all."""
    keys = _get_declared_keys(config)
    if is_import_path(config.model.name):
        keys |= get_custom_config_keys(factory) if factory else get_defaults().keys()
    return keys


def get_result_settings(config: ConfigDict, factory: Factory | None = None) -> dict[str, Any]:
    """Returns the settings that the result of a run depends on, by dotted key."""
    return _select_result_settings(config, get_read_keys(config, factory))


def get_saved_result_settings(config: ConfigDict) -> dict[str, Any]:
    """The same for a saved run, without importing its custom code, which may read any key."""
    values = flatten_config(config)
    has_custom_code = any(is_import_path(values[key]) for key in _IMPORTABLE_KEYS)
    return _select_result_settings(config, {*values} if has_custom_code else get_read_keys(config))


def _select_result_settings(config: ConfigDict, read_keys: Set[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in flatten_config(config).items()
        if key in read_keys and not key.startswith(_RESULT_INDEPENDENT_PREFIXES)
    }


def describe_readers(key: str) -> str:
    """Describes the runs that read `key`, for error messages and for the manual."""
    description = "Every run"
    for selector, registry in _REGISTRIES.items():
        readers = [f"`{name}`" for name, entry in registry.items() if key in entry.config_keys]
        others = [f"`{name}`" for name, entry in registry.items() if key not in entry.config_keys]
        if readers and len(readers) <= len(others):
            description = f"`{selector}` {', '.join(readers)}"
        elif readers and others:
            description = f"Every `{selector}` except {', '.join(others)}"
        elif readers and selector == "model.name":
            description = "Every built-in model"
    if key in _CONDITIONS:
        description += f", with {_CONDITIONS[key].description}"
    return description


def find_undeclared_settings(config: ConfigDict, factory: Factory | None) -> dict[str, str]:
    """Returns the reason why each assigned key is not read, as far as the config alone shows."""
    unread_keys = get_assigned_keys(config) - get_read_keys(config, factory)
    if not config.model.weights:
        # Another model can replace a pretrained preset's only if this is cleared.
        unread_keys.discard("model.weights")
    return {key: _explain_undeclared_key(config, key) for key in unread_keys}


def find_unused_settings(experiment: Experiment) -> dict[str, str]:
    """Returns the reason why each assigned key has no effect on this model and this data."""
    config = experiment.config
    assigned_keys = get_assigned_keys(config)
    reasons = _find_inactive_keys(experiment, assigned_keys)
    reasons |= find_undeclared_settings(config, experiment.model.factory)
    return {key: reason for key, reason in reasons.items() if key in assigned_keys}


def get_effective_keys(experiment: Experiment, *, probe_custom_model: bool = True) -> set[str]:
    """Returns the keys that may be assigned in a run of this model on this data."""
    read_keys = get_read_keys(experiment.config, experiment.model.factory)
    probed_keys = read_keys if probe_custom_model else set()
    return read_keys - _find_inactive_keys(experiment, probed_keys).keys()


def _find_inactive_keys(experiment: Experiment, probed_keys: Set[str]) -> dict[str, str]:
    """Returns the declared keys that this data or this model leaves without effect.

    A custom model declares nothing, so it is lowered once more for each of `probed_keys`.
    """
    config, dataset, masks = experiment.config, experiment.dataset, experiment.program.masks
    reasons = dict(dataset.unused_keys)
    reasons |= experiment.model.augmentation.find_inapplicable_keys()
    space, inputs = dataset.spec.spatial_shape, dataset.spec.describe_inputs()
    if not dataset.validation and config.train.select == "best":
        reasons["train.select"] = "there is no validation split"
    if not dataset.validation:
        reasons["train.metric"] = "there is no validation split"
    if dataset.input_shape[-1] not in (1, 3, 4):
        reasons["model.colour_parts"] = f"the inputs are {inputs}"
    if 0 < config.train.min_epoch_size <= len(dataset.train):
        reasons["train.min_epoch_size"] = f"there are {len(dataset.train):,} training examples"
    if config.train.patch_size >= max(space, default=0):
        reasons["train.patch_size"] = f"the inputs are only {inputs}"
    if 0 < config.model.capsules.pad_to <= min(space, default=0):
        reasons["model.capsules.pad_to"] = f"the inputs are already {inputs}"
    if experiment.origin.source_classes == list(dataset.class_names):
        reasons |= dict.fromkeys(_INITIALIZER_KEYS, "train.init_from supplies every weight")
    if not any(jax.tree.leaves(masks.head)):
        reasons["optimizer.head_rate_factor"] = 'the model has no layer named "head"'
    if not any(jax.tree.leaves(masks.kernels)):
        reasons["train.l2_penalty"] = 'the model has no parameter named "kernel"'
        if "rmsprop" not in config.optimizer.name:
            reasons["optimizer.weight_decay"] = reasons["train.l2_penalty"]
    reasons = {key: f"{reason}." for key, reason in reasons.items()}
    if factory := experiment.model.factory:
        candidates = get_custom_config_keys(factory) - _get_declared_keys(config)
        for key in probed_keys & (candidates | {"train.auxiliary_weight"}):
            if not _affects_program(experiment.model, key):
                reasons[key] = _explain_undeclared_key(config, key)
    return reasons


def reject_unused_settings(reasons: Mapping[str, str]) -> None:
    """Raises `UserError` for the first of the keys in `reasons`, if there is one."""
    if reasons:
        key = min(reasons)
        raise UserError(f"{key} is set, but has no effect: {reasons[key]} Remove the setting.")


def _get_declared_keys(config: ConfigDict) -> set[str]:
    """Returns the keys that the loop, the task, the data source and a built-in model read."""
    source = get_source(resolve_source_name(config.data))
    keys = {*_LOOP_KEYS, *get_task_type(config.task).config_keys, *source.config_keys}
    if not is_import_path(config.model.name):
        keys |= MODELS[config.model.name].config_keys
    return {key for key in keys if key not in _CONDITIONS or _CONDITIONS[key].is_met(config)}


def _explain_undeclared_key(config: ConfigDict, key: str) -> str:
    component = "this run"
    values = flatten_config(config)
    for selector, registry in _REGISTRIES.items():
        declared: Set[str] = getattr(registry.get(values[selector]), "config_keys", set())
        if key not in declared and any(key in entry.config_keys for entry in registry.values()):
            component = f"{selector}={format_value(values[selector])}"
    readers = describe_readers(key).replace("`", "").replace("Every", "every")
    return f"{component} does not read it. It applies to {readers}."


def _affects_program(model: TaskModel, key: str) -> bool:
    """Returns whether another value of `key` would change a custom model. Unknown is true."""
    value, default = flatten_config(model.config)[key], get_default(key)
    if value == default:
        return True
    # A number can round to the same sizes as its default does.
    other_values = [default, 4 * value] if type(value) in (int, float) else [default]
    program_hash = hash_program(model)
    for other_value in other_values:
        try:
            other_config = update_config(model.config, {key: other_value})
        except UserError:  # It is outside the key's range.
            continue
        try:
            if hash_program(model.with_config(other_config)) != program_hash:
                return True
        except Exception:  # The user's code rejects the value, so it reads the key.
            return True
    return False
