"""The variants of a comparison: their settings, their names and their directories."""

import hashlib
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config, update_config
from qcnn_jax.config.command_line import format_value
from qcnn_jax.config.validation import get_defaults
from qcnn_jax.errors import UserError
from qcnn_jax.tasks import TASKS

_MAX_VARIANTS = 256
# These decide which examples are held out, or what is measured on them.
_FIXED_KEYS = {
    *("task", "data.name", "data.dir", "data.split_seed", "data.test_limit"),
    *("data.validation_fraction", "data.test_fraction", "data.folds", "data.fold", "train.metric"),
    *(key for task in TASKS.values() for key in task.evaluation_keys),
}
# A value of these is clear without its key.
_SELF_DESCRIBING_KEYS = ("model.algebra", "model.name", "model.activation", "optimizer.name")


class Variant(NamedTuple):
    """One row of a comparison.

    Attributes:
        name: Unique in the comparison.
        size: The `model.width` of its baseline, if the comparison has `sizes`.
        varied_keys: The keys that `vary` sets. Each must have an effect on some variant.
        own_keys: The keys that its entry of `variants` sets. Each must have an effect on it.
    """

    name: str
    config: ConfigDict
    size: float | None = None
    varied_keys: Collection[str] = ()
    own_keys: Collection[str] = ()


def create_variants(
    config: ConfigDict,
    vary: Mapping[str, Sequence[Any]],
    named: Mapping[str, Mapping[str, Any]] | None = None,
    sizes: Sequence[float] | None = None,
) -> list[Variant]:
    """Returns each combination of a size, a `named` variant and the values in `vary`."""
    for key in vary:
        check_key_may_differ(key, "--vary")
    vary = {key: normalize_values(config, key, values, "--vary") for key, values in vary.items()}
    for name, changes in (named or {}).items():
        _check_named_variant(name, changes, vary)
    named = named or {"": {}}
    widths: Sequence[Any] = [None]
    if sizes is not None:
        widths = normalize_values(config, "model.width", sizes, "--sizes")
        if any("model.width" in x for x in (vary, *named.values())):
            raise UserError("--sizes sets model.width, so that cannot vary too.")
    count = len(widths) * len(named) * math.prod(map(len, vary.values()))
    if not 1 <= count <= _MAX_VARIANTS:
        raise UserError(f"A comparison takes 1 to {_MAX_VARIANTS} variants, got {count:,}.")
    variants: dict[str, Variant] = {}
    for size, prefix, *values in itertools.product(widths, named, *vary.values()):
        varied = dict(zip(vary, values, strict=True))
        name = (f"{prefix} {format_settings(varied)}".strip() or "base") + _format_size(size)
        if name in variants:
            raise UserError(f"The variant {name} is given twice.")
        changes = {**named[prefix], **varied, **({"model.width": size} if size else {})}
        variants[name] = Variant(name, update_config(config, changes), size, vary, named[prefix])
    return list(variants.values())


def check_key_may_differ(key: str, flag: str) -> None:
    """Raises `UserError` if the runs of a comparison must agree on `key`."""
    if key == "seed":
        raise UserError(f"Give the number of seeds as --seeds, not with {flag}.")
    if key in _FIXED_KEYS:
        raise UserError(
            f"{key} cannot vary with {flag}: every variant must be tested on the same data."
        )


def normalize_values(config: ConfigDict, key: str, values: Any, flag: str) -> list[Any]:
    """Returns `values` of `key`, validated and in the type that a config holds."""
    if isinstance(values, str) or not np.iterable(values):
        raise UserError(f"{flag} takes a list of values for {key}, got {values!r}.")
    return [flatten_config(update_config(config, {key: value}))[key] for value in values]


def _check_named_variant(name: str, changes: Mapping[str, Any], vary: Collection[str]) -> None:
    if not (isinstance(name, str) and name.strip() and isinstance(changes, Mapping)):
        raise UserError(f"A variant needs a name and its settings, got {name!r} and {changes!r}.")
    for key in changes:
        check_key_may_differ(key, "--variant")
        if key in vary:
            raise UserError(f"The variant {name!r} sets {key}, which --vary sets too.")


def format_settings(settings: Mapping[str, Any]) -> str:
    """Returns "KEY=VALUE KEY=VALUE"."""
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def _format_size(size: float | None) -> str:
    return "" if size is None else f" size={size}"


def shorten_names(names: Sequence[str], size: float | None = None) -> list[str]:
    """Returns distinct labels for the variants of one size, such as "real norm=batch"."""

    def shorten_word(word: str) -> str:
        key, equals_sign, value = word.partition("=")
        if not equals_sign or key not in get_defaults():
            return word
        return value if key in _SELF_DESCRIBING_KEYS else f"{key.rpartition('.')[2]}={value}"

    names = [name.removesuffix(_format_size(size)) for name in names]
    labels = [" ".join(map(shorten_word, name.split(" "))) for name in names]
    return labels if len(set(labels)) == len(labels) else names


def format_directory_name(variant_name: str) -> str:
    """Returns a directory name that is valid on any file system, and unique to the variant."""
    sanitized = re.sub(r"[^a-z0-9_.=,+-]|^\.", "_", variant_name.replace(" ", "+"))[:100]
    # The suffix of an output file would collide with it.
    if sanitized.replace("+", " ") == variant_name and not sanitized.startswith("comparison"):
        return sanitized
    return f"{sanitized}-{hashlib.sha256(ascii(variant_name).encode()).hexdigest()[:8]}"
