import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import chex
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import qcnn_jax
from qcnn_jax.errors import UserError
from qcnn_jax.runs.checkpoints import Checkpoints
from qcnn_jax.runs.state import TrainCounters, TrainState
from tests.tiny import (
    ROOT,
    assert_train_raises,
    create_tiny_config,
    load_last_state,
    read_all_files,
    read_metric_lines,
)

SPECIAL_NAMES = [
    "run[1]",
    "a*b?c",
    "a b%20#c:d|e'f\"g\nh",
    "back\\slash",
    "é日本",
    os.fsdecode(b"\xff\xfe"),
    "x.orbax-checkpoint-tmp",
    "x.__lock",
    "gs:",
]


def create_state(step):
    kernel = np.arange(1000, dtype=np.float32) + step
    return TrainState({"params": {"head": {"kernel": kernel, "bias": kernel[:3]}}}, [kernel * 2])


def save_steps(directory, best_step_by_step):
    checkpoints = Checkpoints(directory)
    for step, best_step in best_step_by_step.items():
        best_metric = None if best_step is None else 0.5
        checkpoints.save(create_state(step), TrainCounters(step, best_step, best_metric))
    return checkpoints


def assert_recovers_step(checkpoints, step):
    state, counters = checkpoints.recover(create_state(0))
    assert counters.step == step
    chex.assert_trees_all_equal(state, create_state(step))


def create_directory_or_skip(path):
    try:
        path.mkdir(parents=True)
    except OSError as error:
        pytest.skip(f"The file system rejects this name: {error}")
    return path


def test_variables_restore_by_name_into_expected_structure(tmp_path):
    layers = {index: np.full(3, index, np.float32) for index in range(12)}
    checkpoints = Checkpoints(tmp_path)
    saved = {"params": {"layers": layers, "kernel": {"value": np.ones(2, np.float32)}}}
    checkpoints.save(TrainState(saved, [np.zeros(1)]), TrainCounters(1))
    expected = {"params": {"layers": layers, "kernel": np.ones(2, np.float32)}}
    chex.assert_trees_all_equal(checkpoints.restore_variables(1, expected), expected)


def truncate_files(checkpoint):
    for path in read_all_files(checkpoint):
        path.write_bytes(b"")


def delete_array_files(checkpoint):
    shutil.rmtree(checkpoint / "state/ocdbt.process_0")


def change_weight(checkpoint):
    """Simulates a flipped bit that TensorStore does not detect."""
    tree, metadata = ocp.load(checkpoint), ocp.metadata(checkpoint).custom_metadata
    tree["variables"]["params"]["head"]["bias"][0] += 1e-3
    shutil.rmtree(checkpoint)
    ocp.save(checkpoint, tree, custom_metadata=metadata)


def change_counter(checkpoint):
    path = checkpoint / "_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace('"stale_epochs": ', '"stale_epochs": 1'))


def delete_merged_manifest(checkpoint):
    """Leaves what version 0.1 saved under a path with brackets."""
    (checkpoint / "state/manifest.ocdbt").unlink()
    shutil.rmtree(checkpoint / "state/d")


def test_retains_latest_previous_and_their_best(tmp_path):
    assert save_steps(tmp_path, {1: 1, 2: 1, 3: 1, 4: 4}).list_steps() == [4, 3, 1]
    assert save_steps(tmp_path, {5: 4}).list_steps() == [5, 4]


@pytest.mark.parametrize("name", SPECIAL_NAMES, ids=ascii)
def test_saves_and_loads_under_any_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(create_directory_or_skip(tmp_path / name))
    checkpoints = save_steps(Path(name, "checkpoints"), {1: None, 2: None, 3: None})
    assert checkpoints.list_steps() == [3, 2]
    assert_recovers_step(checkpoints, 3)
    moved = Path(name).rename(tmp_path / "moved")
    chex.assert_trees_all_equal(load_last_state(moved)["variables"], create_state(3).variables)


def test_temporary_directory_may_have_special_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(create_directory_or_skip(tmp_path / "tmp[1]")))
    assert_recovers_step(save_steps(tmp_path / "run[1]", {1: None}), 1)


def test_run_moved_under_special_path_evaluates_and_resumes(finished_run, run_copy, tmp_path):
    workdir = create_directory_or_skip(tmp_path / "".join(SPECIAL_NAMES)) / "run[1]"
    shutil.copytree(finished_run, workdir)
    assert qcnn_jax.evaluate(workdir) == qcnn_jax.evaluate(finished_run)
    config = create_tiny_config({"train.epochs": 4})
    for directory in (workdir, run_copy):
        qcnn_jax.train(config, directory)
    moved = workdir.rename(tmp_path / "moved")
    chex.assert_trees_all_equal(load_last_state(moved), load_last_state(run_copy))


def test_checkpoint_without_merged_manifest_loads_unmodified(tmp_path):
    directory = tmp_path / "run[1]"
    checkpoints = save_steps(directory, {1: None})
    delete_merged_manifest(directory / "1")
    expected = read_all_files(directory)
    assert_recovers_step(checkpoints, 1)
    assert read_all_files(directory) == expected


@pytest.mark.parametrize("corrupt", [truncate_files, delete_array_files, change_counter])
def test_unreadable_save_raises_and_keeps_earlier_checkpoints(tmp_path, monkeypatch, corrupt):
    def save_and_corrupt(path, *arguments, save=ocp.save, **options):
        save(path, *arguments, **options)
        corrupt(path)

    save_steps(tmp_path, {1: None, 2: None})
    expected = read_all_files(tmp_path)
    monkeypatch.setattr(ocp, "save", save_and_corrupt)
    with pytest.raises(UserError, match="Could not save step 3 .* cannot be read back"):
        save_steps(tmp_path, {3: None})
    assert read_all_files(tmp_path) == expected


@pytest.mark.parametrize(
    "corrupt", [truncate_files, delete_array_files, change_weight, change_counter]
)
def test_corrupt_latest_checkpoint_is_renamed(tmp_path, corrupt):
    checkpoints = save_steps(tmp_path, {1: None, 2: None})
    corrupt(tmp_path / "2")
    (tmp_path / "2.damaged").mkdir()
    expected = sorted(read_all_files(tmp_path / "2").values())
    assert not checkpoints.is_intact(2)
    assert_recovers_step(checkpoints, 1)
    assert sorted(read_all_files(tmp_path / "2.damaged.2").values()) == expected


def test_corrupt_best_checkpoint_is_renamed_and_deselected(tmp_path, capsys):
    checkpoints = save_steps(tmp_path, {1: 1, 2: 1, 3: 1})
    truncate_files(tmp_path / "1")
    _, counters = checkpoints.recover(create_state(0))
    assert (counters.step, counters.best_step, counters.best_metric) == (3, None, None)
    assert "of step 1, is corrupt. It is kept as 1.damaged" in capsys.readouterr().err


def test_train_falls_back_from_corrupt_checkpoint(finished_run, run_copy, capsys):
    change_weight(run_copy / "checkpoints/21")
    with pytest.raises(UserError, match="21 is corrupt.*training again falls back"):
        qcnn_jax.evaluate(run_copy, checkpoint="last")
    qcnn_jax.train(create_tiny_config(), run_copy)
    assert "kept as 21.damaged. Falling back to step 14." in capsys.readouterr().err
    chex.assert_trees_all_equal(load_last_state(run_copy), load_last_state(finished_run))
    assert read_metric_lines(run_copy) == read_metric_lines(finished_run)


def test_run_without_intact_checkpoint_is_not_modified(run_copy):
    truncate_files(run_copy / "checkpoints")
    assert_train_raises(create_tiny_config(), run_copy, "21 is corrupt.*No earlier one is intact")


def create_tensorstore_error(code):
    return ValueError(f"UNKNOWN: Error reading local file [os_error_code='{code}']")


def create_wrapped_error(code):
    error = RuntimeError("No handler could load the checkpoint.")
    error.__cause__ = OSError(code, os.strerror(code))
    return error


@pytest.mark.parametrize("create_error", [create_tensorstore_error, create_wrapped_error])
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.EMFILE, errno.ESTALE])
def test_io_error_raises_and_renames_nothing(tmp_path, monkeypatch, create_error, code):
    def load_or_raise(path, load=ocp.load):
        if path.name == "1":
            raise create_error(code)
        return load(path)

    checkpoints = save_steps(tmp_path, {1: 1, 2: 1, 3: 1})
    truncate_files(tmp_path / "3")
    monkeypatch.setattr(ocp, "load", load_or_raise)
    for read in (lambda: checkpoints.is_intact(1), lambda: checkpoints.recover(create_state(0))):
        with pytest.raises(OSError, match=os.strerror(code)) as raised:
            read()
        assert (raised.value.errno, raised.value.filename) == (code, str(tmp_path / "1"))
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "3"]


def test_transient_error_without_errno_is_not_corruption(tmp_path, monkeypatch):
    errors = [FileNotFoundError("Metadata file does not exist.")]

    def load_or_raise(path, load=ocp.load):
        if errors:
            raise errors.pop()
        return load(path)

    checkpoints = save_steps(tmp_path, {1: None, 2: None})
    monkeypatch.setattr(ocp, "load", load_or_raise)
    assert_recovers_step(checkpoints, 2)


@pytest.mark.parametrize(
    "pattern", ["", "2", "2/state", "2/_CHECKPOINT_METADATA", "2/state/ocdbt.process_0/d/*"]
)
def test_denied_permission_raises_and_renames_nothing(tmp_path, pattern):
    directory = tmp_path / "checkpoints"
    checkpoints = save_steps(directory, {1: None, 2: None})
    paths = list(directory.glob(pattern)) if pattern else [directory]
    for path in paths:
        path.chmod(0)
    try:
        if os.access(paths[0], os.R_OK):
            pytest.skip("File permissions do not apply to this user.")
        with pytest.raises(PermissionError):
            checkpoints.recover(create_state(0))
    finally:
        for path in paths:
            path.chmod(0o700)
    assert_recovers_step(checkpoints, 2)


DESCRIPTOR_LIMIT_SCRIPT = """
import errno, os, pathlib, resource, sys
from qcnn_jax.runs.checkpoints import Checkpoints

checkpoints = Checkpoints(pathlib.Path(sys.argv[1]))
assert checkpoints.is_intact(1)
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
descriptors = []
try:
    while True:
        descriptors.append(os.open(os.devnull, os.O_RDONLY))
except OSError:
    pass
error_count = 0
for descriptor in descriptors[:4]:
    try:
        assert checkpoints.is_intact(1)
    except OSError as error:
        assert error.errno == errno.EMFILE, error
        error_count += 1
    os.close(descriptor)
assert error_count
"""


def test_descriptor_exhaustion_is_not_corruption(tmp_path):
    save_steps(tmp_path, {1: None})
    command = [sys.executable, "-c", DESCRIPTOR_LIMIT_SCRIPT, tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
