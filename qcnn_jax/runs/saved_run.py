"""What a run directory and an exported model file have in common, and their format version.

Version 2 has the files of version 1. It identifies images by their pixels, holds out splits by
stricter rules, and decays kernels by name. Version 3 keeps the precision of its inputs, applies
color profiles, splits by groups, and records its preprocessing in the manifest. A run keeps the
version that it began with.
"""

import abc
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.errors import UserError
from qcnn_jax.runs.state import Variables

FORMAT_VERSION = 3


class SavedRun(abc.ABC):
    """All that prediction, export and `train.init_from` read. `open_saved_run` returns one."""

    path: Path

    @abc.abstractmethod
    def read_manifest(self) -> dict[str, Any]:
        """Reads the format version, the `DataSpec` and the fingerprint of any custom code."""

    @abc.abstractmethod
    def read_config(self) -> ConfigDict:
        """Reads the settings. None counts as assigned."""

    @abc.abstractmethod
    def read_trained_digests(self) -> np.ndarray:
        """Reads the digests of all the examples that trained the weights."""

    @abc.abstractmethod
    def load_variables(self, checkpoint: str) -> Variables:
        """Returns the model's collections at the "best" or the "last" `checkpoint`."""


def validate_manifest(manifest: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the `manifest` read from `path`. Raises `UserError` if its format is unknown."""
    version = manifest.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version!r}, and this release reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade qcnn-jax, or choose another run."
        )
    match manifest.get("data"):
        case {"class_names": [*names], "image_shape": [*shape], "fingerprint": str()} if (
            all(isinstance(name, str) for name in names)
            and 1 <= len(shape) <= 4
            and all(isinstance(size, int) and size > 0 for size in shape)
        ):
            return manifest
    raise UserError(f"{path} is corrupt: it does not describe the run's data.")
