"""The directory of a run, and its files."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.config import validate_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.checkpoints import Checkpoints
from qcnn_jax.runs.saved_run import FORMAT_VERSION as FORMAT_VERSION
from qcnn_jax.runs.saved_run import SavedRun, validate_manifest
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime import locking
from qcnn_jax.runtime.files import (
    PathLike,
    expand_path,
    read_arrays,
    read_json,
    write_arrays,
    write_json,
)

MANIFEST_NAME = "run.json"


class RunDirectory(SavedRun):
    """The files of a run. The manifest marks the directory as a run's, so it is written first."""

    def __init__(self, workdir: PathLike) -> None:
        # Orbax rejects relative paths.
        self.path = expand_path(workdir).resolve()
        self.manifest_path = self.path / MANIFEST_NAME
        self.config_path = self.path / "config.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.result_path = self.path / "result.json"
        self.digests_path = self.path / "seen.npz"
        self.jackknife_path = self.path / "jackknife.npz"
        self.report_path = self.path / "report.html"
        self.visualizations_path = self.path / "task_pictures"
        self._checkpoints_path = self.path / "checkpoints"
        self._lock_path = self.path / ".lock"
        self.checkpoints = Checkpoints(self._checkpoints_path)

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run has started. If not, it has no result to protect."""
        return bool(self.checkpoints.list_steps())

    def read_manifest(self) -> dict[str, Any]:
        """Reads `run.json`. Raises `UserError` if this release does not know its format."""
        if self.path.is_file():
            raise UserError(
                f"{self.path} is a file, and this needs a run directory. An exported model serves "
                "only for predict, export and train.init_from."
            )
        if not self.manifest_path.is_file():
            raise UserError(f"{self.path} is not a run directory: it has no {MANIFEST_NAME}.")
        return validate_manifest(read_json(self.manifest_path), self.manifest_path)

    def read_config(self) -> ConfigDict:
        """Reads the settings that the run was last started with. None counts as assigned."""
        self.read_manifest()
        return validate_config(read_json(self.config_path), assigned_keys=set())

    def read_result(self) -> dict[str, Any] | None:
        """Reads `result.json`, if the run has one."""
        return read_json(self.result_path) if self.result_path.exists() else None

    def read_trained_digests(self, when: Literal["before", "after"] = "after") -> np.ndarray:
        """Reads the digests of the examples that trained the weights, before or after this run."""
        self.read_manifest()
        return read_arrays(self.digests_path, when)[0]

    def load_variables(self, checkpoint: str) -> Variables:
        return self.checkpoints.load_variables(self.checkpoints.find_step(checkpoint))

    def check_usable(self) -> None:
        """Raises `UserError` if a run here would overwrite files that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The workdir {self.path} is a file. Choose a directory.")
        run_paths = (
            self.config_path,
            self.metrics_path,
            self.result_path,
            self.digests_path,
            self.jackknife_path,
            self.report_path,
            self.visualizations_path,
            self._checkpoints_path,
        )
        # Listed before the manifest is checked, since a starting run writes the manifest first.
        conflicts = [path.name for path in run_paths if path.exists()]
        if locking.is_foreign_lock_file(self._lock_path):
            conflicts.append(self._lock_path.name)
        if self.manifest_path.exists():
            self.read_manifest()
        elif conflicts:
            raise UserError(
                f"{self.path} is not a run directory, and a run would overwrite its "
                f"{', '.join(conflicts)}. Choose another workdir."
            )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Creates the directory, and holds it for one writer."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.path).close()
                stack.enter_context(locking.acquire_lock(self._lock_path, blocking=False))
            except locking.LockHeldError:
                raise UserError(
                    f"Another process is training in {self.path}. Stop it, or choose another "
                    "workdir. Processes that train together need --cluster or "
                    "--coordinator_address."
                ) from None
            except OSError as error:
                raise UserError(
                    f"Cannot write in {self.path}: {error.strerror}. Choose another workdir; a run "
                    "resumes from a copy of its directory."
                ) from error
            yield

    def write_metadata(
        self, manifest: dict[str, Any], config: ConfigDict, digests: Mapping[str, np.ndarray]
    ) -> None:
        """Writes the manifest, the settings, and the "before" and "after" `digests`."""
        write_json(self.manifest_path, manifest)
        write_json(self.config_path, config.to_dict())
        write_arrays(self.digests_path, **digests)
