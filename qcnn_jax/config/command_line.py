"""The command line that reproduces a config."""

import contextlib
import functools
import shlex
from collections.abc import Collection

from ml_collections import ConfigDict

from qcnn_jax.config.presets import list_presets, load_config
from qcnn_jax.config.validation import flatten_config
from qcnn_jax.errors import UserError

_VARIANT_SUFFIXES = (
    "",
    ":published",
    ":long",
    ":baseline",
    ":published+baseline",
    ":equivariant",
    ":transformer",
)


def format_value(value: object) -> str:
    """Formats the value of a setting as the command line takes it."""
    return value if isinstance(value, str) else repr(value).replace(" ", "").lower()


def format_overrides(config: ConfigDict, preset: ConfigDict) -> dict[str, str]:
    """Returns the flag for each key in which `config` differs from `preset`."""
    preset_values = flatten_config(preset)
    return {
        key: f"--config.{key}={format_value(value)}"
        for key, value in flatten_config(config).items()
        if value != preset_values[key]
    }


def format_train_command(config: ConfigDict, read_keys: Collection[str]) -> str:
    """Returns `qcnn train` with the nearest preset, and the overrides among `read_keys`."""
    commands = []
    for spec, preset in _load_presets().items():
        flags = [flag for key, flag in format_overrides(config, preset).items() if key in read_keys]
        commands.append(["qcnn", "train", f"--config={spec}", "--workdir=runs/again", *flags])
    commands.sort(key=len)
    return shlex.join(commands[0])


@functools.cache
def _load_presets() -> dict[str, ConfigDict]:
    presets = {}
    for name in list_presets():
        for suffix in _VARIANT_SUFFIXES:
            with contextlib.suppress(UserError):  # Not every preset has every variant.
                presets[name + suffix] = load_config(name + suffix)
    return presets
