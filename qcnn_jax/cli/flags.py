"""The flags that several subcommands share, and the arguments that absl leaves unparsed."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from qcnn_jax.config import apply_override, load_config
from qcnn_jax.config.validation import parse_value
from qcnn_jax.errors import UserError, format_suggestion
from qcnn_jax.runtime.files import expand_path


def reject_unknown_arguments(arguments: Sequence[str], flag_values: flags.FlagValues) -> None:
    """Raises `UserError` if there are any `arguments`, with the flag that the first may mean."""
    if not arguments:
        return
    hint = "It takes none."
    if known_flags := [f"--{name}" for name in flag_values]:
        hint = format_suggestion(arguments[0].partition("=")[0], known_flags)
    raise UserError(f"Unexpected argument {arguments[0]!r}. {hint}")


def parse_paths(arguments: Sequence[str], flag_values: flags.FlagValues) -> list[str]:
    """Returns `arguments` as paths, unless one looks like a mistyped flag."""
    paths = [argument for argument in arguments if argument != "--"]
    unknown_flags = [path for path in paths if path.startswith("--") and not Path(path).exists()]
    reject_unknown_arguments(unknown_flags, flag_values)
    # Other paths are printed back exactly as they were typed.
    return [os.fspath(expand_path(path)) if path.startswith("~") else path for path in paths]


def load_config_with_overrides(
    spec: str, arguments: Sequence[str], flag_values: flags.FlagValues
) -> ConfigDict:
    """Loads a config and applies each --config.KEY=VALUE. Any other argument is an error."""
    config = load_config(spec)
    for argument in arguments:
        flag, equals_sign, text = argument.partition("=")
        if not flag.startswith("--config."):
            reject_unknown_arguments([argument], flag_values)
        if not equals_sign:
            raise UserError(f"Write {flag}=VALUE, with no space before the value.")
        apply_override(config, flag.removeprefix("--config."), text)
    return config


def parse_values(key: str, text: str) -> list[Any]:
    """Parses A,B as values of `key`. A comma within parentheses belongs to a tuple."""
    return [parse_value(key, item.strip()) for item in re.split(r",(?![^(]*\))", text)]


def parse_grid_flags(specs: Sequence[str], flag: str) -> dict[str, list[Any]]:
    """Parses each KEY=A,B that was given for `flag`."""
    grid = {}
    for spec in specs:
        key, equals_sign, text = spec.removeprefix("config.").partition("=")
        if not equals_sign or key in grid:
            raise UserError(f"Write {flag}=KEY=A,B, once for each key. Got {spec!r}.")
        grid[key] = parse_values(key, text)
    return grid


def parse_variant_flags(specs: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Parses each NAME:KEY=VALUE+KEY=VALUE. A name alone changes no setting."""
    variants: dict[str, dict[str, Any]] = {}
    for spec in specs:
        name, colon, text = spec.partition(":")
        # A plus sign that no KEY= follows belongs to a value, such as 1e+3.
        items = re.split(r"\+(?=[a-z][\w.]*=)", text) if text else []
        changes = dict(item.removeprefix("config.").partition("=")[::2] for item in items)
        is_malformed = any("=" not in item for item in items) or ("=" in name and not colon)
        if is_malformed or name in variants or len(changes) < len(items):
            raise UserError(
                "Write --variant=NAME:KEY=VALUE+KEY=VALUE, with distinct names and keys. "
                f"Got {spec!r}."
            )
        variants[name] = {key: parse_value(key, value) for key, value in changes.items()}
    return variants


def define_run_flags(
    flag_values: flags.FlagValues,
    *,
    checkpoint: bool = False,
    data_dir: bool = False,
    model_file: bool = False,
) -> None:
    """Defines the flags of a saved run and its custom code, and optionally the two flags named.

    With `model_file`, the subcommand also opens an exported model.
    """
    alternative = ", or an exported .safetensors file" if model_file else ""
    flags.DEFINE_string("workdir", None, f"The run directory{alternative}. Required.", flag_values)
    if checkpoint:
        help_text = "The checkpoint to use: best (the default) or last."
        flags.DEFINE_enum("checkpoint", "best", ["best", "last"], help_text, flag_values)
    if data_dir:
        help_text = "The location of the run's data, if it has moved."
        flags.DEFINE_string("data_dir", None, help_text, flag_values)
    flags.DEFINE_string("model", None, "MODULE:FACTORY, for a run of a custom model.", flag_values)
    flags.DEFINE_string("task", None, "MODULE:CLASS, for a run of a custom task.", flag_values)
    help_text = "MODULE:NAME, for a run of a custom algebra."
    flags.DEFINE_string("algebra", None, help_text, flag_values)


def get_run_options(flag_values: flags.FlagValues, arguments: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the flags as the library's keyword arguments. Any other argument is an error."""
    reject_unknown_arguments(arguments, flag_values)
    if not flag_values.workdir:
        raise UserError("Name the run with --workdir=DIR.")
    return flag_values.flag_values_dict()
