"""A trained model in one .safetensors file.

Its tensors are the variables, under names such as "params/head/kernel", and the digests of the
training examples. One metadata entry holds the run's manifest and config, and checksums.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config, validate_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.saved_run import SavedRun, validate_manifest
from qcnn_jax.runs.state import Variables
from qcnn_jax.runs.trees import compute_array_checksum, compute_json_checksum, flatten_with_names
from qcnn_jax.runtime.files import PathLike, expand_path, write_atomically

SUFFIX = ".safetensors"
_METADATA_KEY = "qcnn_jax"
_DIGESTS_NAME = "trained_digests"
_PATH_KEYS = ("data.dir", "data.cache_dir", "train.init_from")


def open_saved_run(path: PathLike) -> SavedRun:
    """Returns the run directory or the model file at `path`."""
    path = expand_path(path)
    is_file = path.is_file() or (path.suffix.lower() == SUFFIX and not path.exists())
    return ModelFile(path) if is_file else RunDirectory(path)


class ModelFile(SavedRun):
    """One checkpoint of a run. It is the file's "best", whichever was exported."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def read_manifest(self) -> dict[str, Any]:
        return validate_manifest(self._record["manifest"], self.path)

    def read_config(self) -> ConfigDict:
        self.read_manifest()
        return validate_config(self._record["config"], assigned_keys=set())

    def read_trained_digests(self) -> np.ndarray:
        return self._tensors[_DIGESTS_NAME]

    def load_variables(self, checkpoint: str) -> Variables:
        if checkpoint not in ("best", self._record["checkpoint"]):
            raise UserError(
                f"{self.path} holds only the checkpoint that was exported, not {checkpoint!r}. "
                "Omit --checkpoint."
            )
        tensors = {name: x for name, x in self._tensors.items() if name != _DIGESTS_NAME}
        return unflatten_dict(tensors, sep="/")

    def is_export(self) -> bool:
        """Returns whether the file is one that `write` created."""
        try:
            return self.path.is_file() and bool(self._record)
        except UserError:
            return False

    def write(
        self, source: SavedRun, checkpoint: str, variables: Variables, digests: np.ndarray
    ) -> None:
        """Saves the `variables` of a `checkpoint` of `source`, without any local path."""
        settings = flatten_config(source.read_config()) | dict.fromkeys(_PATH_KEYS, "")
        # It may be a path too. The model depends only on whether it is set.
        settings["model.weights"] = settings["model.weights"] and "pretrained"
        tensors = flatten_with_names(variables) | {_DIGESTS_NAME: digests}
        tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
        record = {
            "manifest": source.read_manifest(),
            "config": settings,
            "checkpoint": checkpoint,
            "tensor_checksum": compute_array_checksum(tensors),
        }
        text = json.dumps(record | {"checksum": compute_json_checksum(record)})
        write_atomically(self.path, safetensors.numpy.save(tensors, {_METADATA_KEY: text}))

    @functools.cached_property
    def _record(self) -> dict[str, Any]:
        with self._open_file() as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise UserError(
                    f"{self.path} was not written by qcnn export, so it has no config. To start "
                    "from the weights of a ResNet-18, set model.weights."
                )
            record = dict(json.loads(text))
            if record.pop("checksum", None) != compute_json_checksum(record):
                raise ValueError("the checksum of its metadata does not match")
        return record

    @functools.cached_property
    def _tensors(self) -> dict[str, np.ndarray]:
        with self._open_file() as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if self._record["tensor_checksum"] != compute_array_checksum(tensors):
                raise ValueError("the checksum of its tensors does not match")
        return tensors

    @contextlib.contextmanager
    def _open_file(self) -> Iterator[Any]:
        if not self.path.exists():
            raise UserError(f"The model file {self.path} does not exist.")
        # safetensors reports any failure to open a file as its absence.
        self.path.open("rb").close()
        try:
            with safetensors.safe_open(self.path, "numpy") as file:
                yield file
        except (safetensors.SafetensorError, TypeError, ValueError) as error:
            hint = " A .jax export runs only in jax.export." if self.path.suffix == ".jax" else ""
            raise UserError(
                f"{self.path} is corrupt, or is neither a run directory nor an exported {SUFFIX} "
                f"file: {error}.{hint}"
            ) from error
