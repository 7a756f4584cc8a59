"""Which files `train` reads, writes and leaves unchanged in a workdir."""

import os

import pytest

import qcnn_jax
from tests.tiny import assert_train_raises, create_tiny_config, read_all_files


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in (directory, *directory.rglob("*"))}


def test_finished_run_is_not_modified(run_copy):
    (run_copy / ".lock").unlink(missing_ok=True)
    expected = read_modification_times(run_copy)
    result = qcnn_jax.train(create_tiny_config(), run_copy)
    assert result["test_loss"] == qcnn_jax.evaluate(run_copy)["test_loss"]
    qcnn_jax.load(run_copy)
    assert read_modification_times(run_copy) == expected


def test_resume_in_read_only_directory_raises(run_copy):
    run_copy.chmod(0o555)
    try:
        if os.access(run_copy, os.W_OK):
            pytest.skip("File permissions do not apply to this user.")
        config = create_tiny_config({"train.epochs": 4})
        assert_train_raises(config, run_copy, "Cannot write .*copy")
    finally:
        run_copy.chmod(0o755)


def test_unrelated_files_in_workdir_are_preserved(tmp_path):
    for name in ("notes.txt", "events.out.tfevents.1.other", "7/weights", "checkpoints.bak/7/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    expected = read_all_files(tmp_path)
    qcnn_jax.train(create_tiny_config(), tmp_path)
    assert expected.items() <= read_all_files(tmp_path).items()


@pytest.mark.parametrize("name", [".lock", "run.json", "config.json", "checkpoints"])
def test_foreign_file_with_reserved_name_raises(tmp_path, name):
    (tmp_path / name).write_text('{"foreign": 1}')
    assert_train_raises(create_tiny_config(), tmp_path, name)
    assert (tmp_path / name).read_text() == '{"foreign": 1}'
