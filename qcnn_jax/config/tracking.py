"""A `ConfigDict` that records which keys the user assigned.

A preset may hold a value that a run does not read, as when `model.name` is overridden. A key that
the user assigned must be read, so the two have to be distinguishable.
"""

from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict


class TrackedConfig(ConfigDict):
    """One section of a config. `assigned_names` holds the fields assigned since its creation."""

    assigned_names: set[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "assigned_names", set())
        super().__init__(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        is_reassignment = name in self
        super().__setitem__(name, value)
        if is_reassignment:
            self.assigned_names.add(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.assigned_names.update(state["assigned_names"])


def create_tracked_config(settings: dict[str, Any]) -> TrackedConfig:
    """Converts nested dictionaries to a config with no assigned keys."""
    return TrackedConfig(
        {
            name: create_tracked_config(value) if isinstance(value, dict) else value
            for name, value in settings.items()
        }
    )


def set_assigned_keys(config: TrackedConfig, keys: Collection[str], prefix: str = "") -> None:
    """Marks exactly the dotted `keys` of `config` as assigned."""
    config.assigned_names.clear()
    for name, value in config.items():
        if isinstance(value, TrackedConfig):
            set_assigned_keys(value, keys, f"{prefix}{name}.")
        elif prefix + name in keys:
            config.assigned_names.add(name)
