"""The settings of a run: their defaults, presets, overrides and validation."""

from qcnn_jax.config.defaults import base_config
from qcnn_jax.config.presets import has_variant, list_presets, load_config, parse_variants
from qcnn_jax.config.validation import (
    apply_override,
    flatten_config,
    get_assigned_keys,
    update_config,
    validate_config,
)

__all__ = [
    "apply_override",
    "base_config",
    "flatten_config",
    "get_assigned_keys",
    "has_variant",
    "list_presets",
    "load_config",
    "parse_variants",
    "update_config",
    "validate_config",
]
