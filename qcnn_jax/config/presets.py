"""Finding and running config files."""

import ast
import inspect
import os
import re
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from qcnn_jax.config.validation import validate_config
from qcnn_jax.errors import UserError, format_suggestion
from qcnn_jax.runtime.files import PathLike, expand_path


def _get_preset_directory() -> Path:
    # A wheel installs `configs/` beside the package, under a name of its own.
    root = Path(__file__).parents[2]
    installed = root / "qcnn_jax_configs"
    return installed if installed.is_dir() else root / "configs"


def list_presets() -> list[str]:
    """Returns the names of the built-in presets."""
    return sorted(path.stem for path in _get_preset_directory().glob("*.py"))


def read_preset_summary(name: str) -> str:
    """Returns the first line of a preset's docstring."""
    source = (_get_preset_directory() / f"{name}.py").read_text(encoding="utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def split_variant(spec: str) -> tuple[str, str]:
    """Splits "FILE_OR_PRESET[:VARIANT]". The colon of a Windows drive is not a separator."""
    match = re.fullmatch(r"(.+):([^:/\\]*)", spec)
    return (match[1], match[2]) if match else (spec, "")


def load_config(spec: PathLike, variant: str = "") -> ConfigDict:
    """Loads the config of a preset, or of a Python file that defines `get_config`.

    Args:
        spec: A preset's name or a file's path, with or without ":VARIANT".
        variant: The variant, as an alternative to the suffix of `spec`.

    Returns:
        A new config. It is locked, so assigning a mistyped key raises an `AttributeError`.

    Raises:
        UserError: The preset, file or variant does not exist, or a setting is invalid.

    Example:
        >>> config = load_config("qcnn_cifar10:published")
        >>> config.train.epochs
        80
    """
    name, suffix = split_variant(os.fspath(spec))
    variant = variant or suffix
    presets, preset_directory = list_presets(), _get_preset_directory()
    path = preset_directory / f"{name}.py" if name in presets else expand_path(name)
    if not path.is_file():
        suggestion = format_suggestion(path.stem, presets)
        raise UserError(f"No preset or config file {name!r}. {suggestion}")
    is_preset = path.parent.samefile(preset_directory)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} must define get_config().")
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"{name} has no variants, so none named {variant!r}.")
        settings = get_config(variant) if variant else get_config()
        return validate_config(settings, assigned_keys=set() if is_preset else None)
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} failed with {type(error).__name__}: {cause}") from error


def parse_variants(variant: str, *names: str) -> set[str]:
    """Parses "a" or "a+b" into a subset of a preset's variant `names`."""
    selected = set(variant.split("+")) if variant else set()
    if not selected <= set(names):
        choices = " and ".join(f":{name}" for name in names)
        raise UserError(f"Unknown variant {variant!r}. This preset has only {choices}.")
    return selected


def has_variant(variant: str, name: str) -> bool:
    """Returns whether `variant` selects `name`, for a preset that has only that variant."""
    return name in parse_variants(variant, name)
