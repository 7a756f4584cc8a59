"""Parsing, assigning and validating settings by their dotted keys."""

import ast
import contextlib
import functools
import numbers
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.config.defaults import base_config
from qcnn_jax.config.tracking import TrackedConfig, set_assigned_keys
from qcnn_jax.errors import UserError, format_suggestion

type Settings = ConfigDict | Mapping[str, Any]
type _Rule = tuple[str, Callable[[Any], bool]]
_POSITIVE: _Rule = ("above 0", lambda value: value > 0)
_NON_NEGATIVE: _Rule = ("0 or more", lambda value: isinstance(value, str | tuple) or value >= 0)
_FRACTION: _Rule = ("at least 0 and below 1", lambda value: 0 <= value < 1)


def _create_range_rule(low: float, high: float) -> _Rule:
    return f"between {low:,} and {high:,}", lambda value: low <= value <= high


def _create_choice_rule(*choices: str) -> _Rule:
    return f"{', '.join(choices[:-1])} or {choices[-1]}", lambda value: value in choices


# A number without a rule must be 0 or more. `training/settings.py` checks names against registries.
_RULES: dict[str, _Rule] = {
    "seed": _create_range_rule(0, 2**32 - 1),
    "model.phm_size": _create_range_rule(1, 64),
    "model.width": _create_range_rule(0.001, 64),
    "model.kernel_size": _create_range_rule(1, 31),
    "model.dropout": _FRACTION,
    "model.dense_dropout": _FRACTION,
    "model.head_features": _create_range_rule(0, 100_000),
    "model.hidden": (
        "up to 100 widths from 1 to 100,000",
        lambda widths: len(widths) <= 100 and all(1 <= width <= 100_000 for width in widths),
    ),
    "model.capsules.iterations": _create_range_rule(1, 100),
    "model.capsules.pad_to": _create_range_rule(0, 2048),
    "data.split_seed": _create_range_rule(0, 2**32 - 1),
    "data.validation_fraction": _FRACTION,
    "data.test_fraction": ("above 0 and below 1", lambda value: 0 < value < 1),
    "data.folds": ("0, or from 2 to 100", lambda value: value == 0 or 2 <= value <= 100),
    "data.fold": _create_range_rule(0, 99),
    "data.image_size": (
        "one or two integers from 1 to 2,048",
        lambda size: len(size) in (0, 2) and all(1 <= side <= 2048 for side in size),
    ),
    "data.channels": _create_range_rule(0, 4096),
    "data.layout": _create_choice_rule("auto", "channels_last", "channels_first", "no_channels"),
    "data.scaling": _create_choice_rule("auto", "pixel_range", "standardize", "none"),
    "data.ignore_label": _create_range_rule(-(2**31), 2**32 - 1),
    "augment.scale": _FRACTION,
    "augment.noise": _create_range_rule(0, 100),
    "train.class_weights": (
        "none, balanced, sqrt_balanced, or a number of 0 or more for each class, such as (1,2.5)",
        lambda value: (
            value in ("none", "balanced", "sqrt_balanced")
            if isinstance(value, str)
            else len(value) > 1 and min(value) >= 0 and max(value) > 0
        ),
    ),
    "augment.crop": _FRACTION,
    "augment.crop_aspect": _create_range_rule(1, 100),
    "augment.colour_jitter": _FRACTION,
    "data.pixel_range": (
        "two increasing numbers",
        lambda pair: len(pair) == 2 and pair[0] < pair[1],
    ),
    "noise.salt_and_pepper": _FRACTION,
    "noise.gaussian": _FRACTION,
    "train.epoch_size": _create_range_rule(0, 10**9),
    "train.min_epoch_size": _create_range_rule(0, 10**9),
    "train.epochs": _create_range_rule(1, 1_000_000),
    "train.batch_size": _create_range_rule(1, 1_000_000),
    "train.select": _create_choice_rule("best", "last"),
    "train.label_smoothing": _FRACTION,
    "optimizer.learning_rate": _POSITIVE,
    "optimizer.head_rate_factor": _POSITIVE,
    "optimizer.warmup_fraction": _FRACTION,
    "optimizer.exponential_decay": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "optimizer.decay_epochs": _create_range_rule(1, 1_000_000),
    "logging.every_steps": _POSITIVE,
}
# The keys that take a tuple of numbers as well as a name.
_NAME_OR_NUMBERS_KEYS = {"train.class_weights"}
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    tuple: "a number, or several in parentheses such as (1,2)",
}


def flatten_config(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Returns nested settings as {"section.key": value}."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten_config(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def get_assigned_keys(settings: Settings, prefix: str = "") -> set[str]:
    """Returns the dotted keys that the user assigned, as opposed to a preset or a saved run.

    A plain mapping has no record of assignments, so its keys count if they are not the default.
    """
    keys = set()
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, ConfigDict | Mapping):
            keys |= get_assigned_keys(value, f"{key}.")
        elif isinstance(settings, TrackedConfig):
            if name in settings.assigned_names:
                keys.add(key)
        elif _convert_value(value, get_default(key)) != get_default(key):
            keys.add(key)
    return keys


def validate_config(settings: Settings, *, assigned_keys: set[str] | None = None) -> ConfigDict:
    """Returns a new locked config: the defaults, with each of `settings` validated and applied.

    It has the assigned keys of `settings`, unless `assigned_keys` is given.
    """
    config = base_config()
    for key, value in flatten_config(settings).items():
        _assign_value(config, key, value)
    if assigned_keys is None:
        assigned_keys = get_assigned_keys(settings)
    set_assigned_keys(config, assigned_keys)
    return config


def update_config(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` in which each dotted key of `changes` is assigned."""
    updated = validate_config(config)
    for key, value in changes.items():
        _assign_value(updated, key, value)
    return updated


def parse_value(key: str, text: str) -> Any:
    """Parses a value of `key` from a command line."""
    if not isinstance(get_default(key), str) or key in _NAME_OR_NUMBERS_KEYS:
        # Text that does not parse is rejected on assignment, as a value of the wrong type.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text.capitalize())
            return text if value is None else value
    return text


def apply_override(config: ConfigDict, key: str, text: str) -> None:
    """Assigns `key` from its text on a command line."""
    _assign_value(config, key, parse_value(key, text))


@functools.cache
def get_defaults() -> Mapping[str, Any]:
    """Returns the default of each dotted key."""
    return flatten_config(base_config())


def get_default(key: str) -> Any:
    """Returns the default of `key`. Raises `UserError` for an unknown key."""
    defaults = get_defaults()
    if key not in defaults:
        raise UserError(f"Unknown config key {key!r}. {format_suggestion(key, defaults)}")
    return defaults[key]


def _assign_value(config: ConfigDict, key: str, raw_value: Any) -> None:
    default = get_default(key)
    if key in _NAME_OR_NUMBERS_KEYS and isinstance(raw_value, tuple | list | np.ndarray):
        default, raw_value = (0.0,), np.asarray(raw_value, object).tolist()
    value = _convert_value(raw_value, default)
    if value is None:
        expected = _TYPE_NAMES[type(default)]
        raise UserError(f"{key} must be {expected}, got {_abbreviate_value(raw_value)}.")
    expected, is_valid = _RULES.get(key, _NON_NEGATIVE)
    if not is_valid(value):
        raise UserError(f"{key} must be {expected}, got {_abbreviate_value(raw_value)}.")
    section_key, _, name = key.rpartition(".")
    section = config[section_key] if section_key else config
    section[name] = value


def _abbreviate_value(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python limits the digits of an integer's string.
        return "a huge number"


def _convert_value(value: Any, default: Any) -> Any:
    """Converts `value` to the type of `default`. Returns None if that would lose information."""
    if isinstance(default, tuple):
        # A scalar is repeated to the default's length. An empty default is a (height, width).
        values = value if isinstance(value, tuple | list) else (value,) * (len(default) or 2)
        items = tuple(_convert_value(item, default[0] if default else 0) for item in values)
        return None if None in items else items
    if isinstance(default, bool):
        return bool(value) if np.isscalar(value) and value in (0, 1) else None
    if isinstance(default, str):
        if not isinstance(value, str | os.PathLike):
            return None
        text = os.fsdecode(value)
        return None if "\0" in text else text
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    value = value.item() if isinstance(value, np.generic) else value
    converted = type(default)(value) if -(2**63) < value < 2**63 else None  # type: ignore[operator]
    return converted if converted == value else None
