"""The checkpoints of a run. Only this module imports Orbax.

A checkpoint is a directory named after its step, which Orbax renames into place when it is
complete. A run keeps the latest, the previous one as a fallback, and the best step of each.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
from orbax import checkpoint as ocp_v0
from orbax.checkpoint import v1 as ocp

from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.runs.checkpoint_files import (
    alias_checkpoint,
    alias_checkpoint_for_reading,
    check_files_readable,
    raise_if_io_error,
)
from qcnn_jax.runs.state import TrainCounters, TrainState, Variables
from qcnn_jax.runs.trees import compute_array_checksum, compute_json_checksum, match_structure
from qcnn_jax.runtime.console import log_info


class CorruptCheckpointError(UserError):
    """A checkpoint whose files are readable, but are incomplete or differ from what was saved."""

    def __init__(self, path: Path, reason: str) -> None:
        self.reason = reason
        self.summary = f"The checkpoint {path} is corrupt ({reason})."
        super().__init__(
            f"{self.summary} If it is the latest, training again falls back to the previous one. "
            "Otherwise, --checkpoint=last may be intact."
        )


class Checkpoints:
    """The checkpoints in a directory. They contain NumPy arrays, so they load on any devices.

    Reading raises `CorruptCheckpointError` for corrupt content, and `OSError` for an I/O error.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._run_path = self._directory.parent

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, the latest first."""
        steps = (int(name) for name in self._list_names() if re.fullmatch("[0-9]+", name))
        return sorted(steps, reverse=True)

    def find_step(self, checkpoint: str) -> int:
        """Returns the step of the "best" or "last" checkpoint. They match without validation."""
        if not (steps := self.list_steps()):
            raise UserError(f"{self._run_path} has no checkpoint yet. Train it first.")
        best_step = self.load_counters(steps[0]).best_step or steps[0]
        return get_choice({"best": best_step, "last": steps[0]}, checkpoint, "checkpoint")

    def load_counters(self, step: int) -> TrainCounters:
        """Returns the counters saved at `step`."""
        counters, _ = self._read(_load_metadata, step)
        return counters

    def load_variables(self, step: int) -> Variables:
        """Returns the model's collections saved at `step`, whatever their shapes."""
        return self._read(_load_arrays, step)["variables"]

    def restore_variables(self, step: int, abstract_variables: Variables) -> Variables:
        """Like `load_variables`, but in the structure and shapes of `abstract_variables`."""
        return match_structure(self.load_variables(step), abstract_variables, self._run_path)

    def restore_state(self, step: int, abstract_state: TrainState) -> TrainState:
        """Returns the state saved at `step`, which must have the shapes of `abstract_state`."""
        tree = self._read(_load_arrays, step)
        abstract_leaves, structure = jax.tree.flatten(abstract_state.optimizer)
        return TrainState(
            match_structure(tree["variables"], abstract_state.variables, self._run_path),
            jax.tree.unflatten(
                structure, match_structure(tree["optimizer"], abstract_leaves, self._run_path)
            ),
        )

    def is_intact(self, step: int) -> bool:
        """Returns whether the checkpoint matches its checksums. An I/O error raises `OSError`."""
        try:
            self._read(_load_arrays, step)
        except CorruptCheckpointError:
            return False
        return True

    def recover(self, abstract_state: TrainState) -> tuple[TrainState, TrainCounters]:
        """Returns the latest intact checkpoint, and renames corrupt ones. Requires the lock."""
        errors: dict[int, CorruptCheckpointError] = {}
        for step in self.list_steps():
            try:
                state, counters = self.restore_state(step, abstract_state), self.load_counters(step)
                break
            except CorruptCheckpointError as error:
                errors[step] = error
        else:
            raise UserError(
                f"{errors[max(errors)].summary} No earlier one is intact. Restore the run "
                "directory from a backup, or train in another workdir."
            )
        # All reads precede the first rename, so that an I/O error changes nothing.
        best_step = counters.best_step
        is_best_corrupt = best_step and best_step != step and not self.is_intact(best_step)
        for corrupt_step, step_error in errors.items():
            name = self._rename_corrupt_checkpoint(corrupt_step)
            log_info(f"{step_error.summary} It is kept as {name}. Falling back to step {step}.")
        if best_step and is_best_corrupt:
            name = self._rename_corrupt_checkpoint(best_step)
            log_info(
                f"The best checkpoint, of step {best_step}, is corrupt. It is kept as {name}, and "
                "the best is selected from the remaining epochs."
            )
            counters.best_step = counters.best_metric = None
        return state, counters

    def save(self, state: TrainState, counters: TrainCounters) -> None:
        """Writes a checkpoint, reads it back, and only then deletes those that it supersedes."""
        # As a plain list, the optimizer's leaves are independent of Optax's state classes.
        tree = {"variables": state.variables, "optimizer": jax.tree.leaves(state.optimizer)}
        tree, step = jax.device_get(tree), counters.step
        metadata = dataclasses.asdict(counters)
        metadata["checksums"] = {
            "arrays": compute_array_checksum(tree),
            "counters": compute_json_checksum(metadata),
        }
        earlier_steps = self.list_steps()
        try:
            self._write(step, tree, metadata)
            self._read(_load_arrays, step)
        except CorruptCheckpointError as error:
            self._delete_all_except(earlier_steps)
            raise self._create_save_error(
                step, f"it cannot be read back ({error.reason})"
            ) from error
        except OSError as error:
            self._delete_all_except(self.list_steps())
            raise self._create_save_error(step, error.strerror or str(error)) from error
        retained_steps = [step, counters.best_step]
        if earlier_steps:
            retained_steps.append(earlier_steps[0])
            with contextlib.suppress(CorruptCheckpointError):
                retained_steps.append(self.load_counters(earlier_steps[0]).best_step)
        self._delete_all_except(retained_steps)

    def _create_save_error(self, step: int, reason: str) -> UserError:
        return UserError(
            f"Could not save step {step} in {self._directory}: {reason}\n"
            "Earlier checkpoints are intact. Check the disk; the same command then resumes."
        )

    def _list_names(self) -> list[str]:
        # `Path.glob` would report an unreadable directory as empty.
        try:
            return os.listdir(self._directory)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _delete_all_except(self, steps: Collection[int | None]) -> None:
        """Deletes the other checkpoints and incomplete saves, but no `.damaged` directory."""
        retained_names = {str(step) for step in steps}
        for name in set(self._list_names()) - retained_names:
            if re.fullmatch(r"[0-9]+(\.orbax-checkpoint-tmp.*)?", name):
                shutil.rmtree(self._directory / name, ignore_errors=True)

    def _rename_corrupt_checkpoint(self, step: int) -> str:
        """Renames a checkpoint, so that the run can save `step` again, and returns the new name."""
        existing_names = self._list_names()
        name, suffixes = f"{step}.damaged", itertools.count(2)
        while name in existing_names:
            name = f"{step}.damaged.{next(suffixes)}"
        with contextlib.suppress(FileNotFoundError):
            (self._directory / str(step)).rename(self._directory / name)
        return name

    def _write(self, step: int, tree: Any, metadata: dict[str, Any]) -> None:
        """Saves `tree`, and raises `OSError` for any failure."""
        path = self._directory / str(step)
        self._directory.mkdir(parents=True, exist_ok=True)
        with alias_checkpoint(path) as alias:
            try:
                _save_tree(alias, tree, metadata)
            except MemoryError:
                raise
            except Exception as error:
                raise_if_io_error(error, path)
                raise OSError(_summarize_error(error, alias, path)) from error

    def _read[T](self, load: Callable[[Path, int], T], step: int) -> T:
        """Returns what `load` reads from a checkpoint, and classifies its failure."""
        path = self._directory / str(step)
        with contextlib.suppress(CorruptCheckpointError):
            return _read_once(load, path, step)
        # Orbax takes some unreadable files for missing ones. So a checkpoint counts as corrupt
        # only if all its files are readable, and it then fails again.
        check_files_readable(path)
        return _read_once(load, path, step)


def _read_once[T](load: Callable[[Path, int], T], path: Path, step: int) -> T:
    with alias_checkpoint_for_reading(path) as alias, _create_single_process_context():
        try:
            return load(alias, step)
        except MemoryError:
            raise
        except Exception as error:
            raise_if_io_error(error, path)
            raise CorruptCheckpointError(path, _summarize_error(error, alias, path)) from error


def _load_metadata(path: Path, step: int) -> tuple[TrainCounters, dict[str, int]]:
    """Returns the counters and the checksums, which the earliest checkpoints do not have."""
    # `ocp.metadata` also opens every array, which takes as long as loading them.
    fields = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
    checksums = fields.pop("checksums", {})
    if checksums and checksums["counters"] != compute_json_checksum(fields):
        raise ValueError("the checksum of its counters does not match")
    if fields["step"] != step:
        raise ValueError(f"its counters are those of step {fields['step']}")
    return TrainCounters(**fields), checksums


def _load_arrays(path: Path, step: int) -> dict[str, Any]:
    _, checksums = _load_metadata(path, step)
    tree: Any = ocp.load(path)
    # TensorStore has no checksum of its own on array data.
    if checksums and checksums["arrays"] != compute_array_checksum(tree):
        raise ValueError("the checksum of its arrays does not match")
    return tree


def _save_tree(path: Path, tree: Any, metadata: dict[str, Any]) -> None:
    if jax.process_count() == 1:
        ocp.save(path, tree, custom_metadata=metadata)
        return
    # Orbax v1 `save` always synchronizes all processes. The v0 `Checkpointer` honors
    # `active_processes`.
    options = _create_single_process_context().multiprocessing.v0()
    handler = ocp_v0.PyTreeCheckpointHandler(multiprocessing_options=options)
    with ocp_v0.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(path, tree, custom_metadata=metadata)


def _create_single_process_context() -> ocp.Context:
    """Returns a context in which Orbax does not wait for other processes."""
    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    return context


def _summarize_error(error: Exception, alias: Path, path: Path) -> str:
    """Returns the first line of `error` in terms of `path`, without TensorStore's annotations."""
    first_line = re.split(r"\n| \[\w+[ =]", str(error).strip())[0]
    return first_line.replace(str(alias), str(path)) or type(error).__name__
