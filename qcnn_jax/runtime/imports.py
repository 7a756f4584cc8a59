"""Importing a user's model, task or algebra, which the config gives as "module:name"."""

import functools
import importlib
import os
import sys
from typing import Any

from qcnn_jax.errors import UserError


def is_import_path(name: str) -> bool:
    """Returns whether `name` is a "module:name", rather than an entry of a registry."""
    return ":" in name


def import_object(name: str, description: str) -> Any:
    """Imports "module:name", also from the working directory. Errors call it `description`."""
    module_name, _, attribute = name.partition(":")
    # Unlike `python`, an installed command does not search the working directory.
    search_path, sys.path = sys.path, [*sys.path, os.getcwd()]
    try:
        module = importlib.import_module(module_name)
        return functools.reduce(getattr, attribute.split("."), module)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"Cannot import the {description} {name!r}: {error}") from error
    finally:
        sys.path = search_path
