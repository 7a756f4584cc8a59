import json
import signal
import time

import chex
import pytest

import qcnn_jax
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from tests.data.official_files import create_cifar_files, write_files
from tests.tiny import (
    assert_train_raises,
    create_tiny_config,
    create_tiny_flags,
    list_saved_steps,
    load_last_state,
    read_metric_lines,
    run_command,
    start_command,
)


@pytest.fixture
def _default_sigint_handler():
    """A background job ignores SIGINT, and its child processes would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_default_sigint_handler")
def test_resume_after_signal_is_bitwise_identical(tmp_path):
    longer = {"train.epochs": 20}
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    run_command(create_tiny_flags(uninterrupted, longer), devices=2)
    # Saving after every dispatch puts checkpoints inside epochs, where a kill may hit one.
    flags = create_tiny_flags(interrupted, longer | {"logging.checkpoint_seconds": 0})
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]:
        before, process = list_saved_steps(interrupted), start_command(flags, devices=2)
        deadline = time.monotonic() + 300
        while list_saved_steps(interrupted)[-1:] == before[-1:]:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == status
        assert "Traceback" not in errors
        assert "leaked" not in errors
        assert ("The same command resumes" in errors) == (number != signal.SIGKILL)
    with (interrupted / "metrics.jsonl").open("a") as file:
        file.write('{"step": 999, "epoch": 9}\n{"step": 10')
    run_command(flags, devices=2)
    chex.assert_trees_all_equal(load_last_state(interrupted), load_last_state(uninterrupted))
    assert read_metric_lines(interrupted) == read_metric_lines(uninterrupted)
    # The latest two, and the best as of each.
    checkpoints = RunDirectory(interrupted).checkpoints
    latest = list_saved_steps(interrupted)[-2:]
    best = [checkpoints.load_counters(step).best_step for step in latest]
    assert set(list_saved_steps(interrupted)) == {*latest, *best}


def test_extended_run_equals_longer_run(finished_run, tmp_path):
    qcnn_jax.train(create_tiny_config({"train.epochs": 1}), tmp_path)
    assert qcnn_jax.train(create_tiny_config(), tmp_path)["epochs"] == 3
    chex.assert_trees_all_equal(load_last_state(tmp_path), load_last_state(finished_run))
    assert read_metric_lines(tmp_path) == read_metric_lines(finished_run)


def test_finished_run_returns_result_despite_logging_change(run_copy):
    result = json.loads((run_copy / "result.json").read_text())
    assert qcnn_jax.train(create_tiny_config({"logging.every_steps": 9}), run_copy) == result


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"train.epochs": 2}, {"augment.flip": False}], ids=str
)
def test_resume_with_changed_setting_raises(run_copy, change):
    assert_train_raises(
        create_tiny_config(change),
        run_copy,
        f"(?s)holds a run with {next(iter(change))}=.*init_from",
    )


@pytest.mark.parametrize("schedule", [{"schedule": "cosine"}, {"warmup_fraction": 0.1}], ids=str)
def test_extending_length_dependent_schedule_raises(run_copy, schedule):
    config = create_tiny_config()
    config.optimizer.update(schedule)
    (run_copy / "config.json").write_text(config.to_json())
    config.train.epochs = 4
    assert_train_raises(config, run_copy, "(?s)schedule depends on the number of epochs.*init_from")


def test_second_writer_raises(run_copy):
    with RunDirectory(run_copy).acquire_lock():
        assert_train_raises(
            create_tiny_config({"train.epochs": 4}), run_copy, "Another process is training"
        )


def test_unknown_format_version_raises(run_copy):
    (run_copy / "run.json").write_text('{"format_version": 99}')
    assert_train_raises(create_tiny_config(), run_copy, "format version 99")
    with pytest.raises(UserError, match="format version 99"):
        qcnn_jax.evaluate(run_copy)


def test_foreign_config_file_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert_train_raises(create_tiny_config(), tmp_path, "would overwrite its config.json")


def test_data_may_move_but_not_change(tmp_path, monkeypatch):
    def create_config(directory, epochs):
        return create_tiny_config(
            {"data.name": "cifar10", "data.dir": directory, "train.epochs": epochs}
        )

    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "first", create_cifar_files()[0])
    result = qcnn_jax.train(create_config("first", 1), "run")
    monkeypatch.chdir(tmp_path / "run")
    assert qcnn_jax.evaluate(".")["test_loss"] == result["test_loss"]

    moved = (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--data_dir"):
        qcnn_jax.evaluate(".")
    assert qcnn_jax.evaluate(".", data_dir=moved)["test_loss"] == result["test_loss"]
    other = write_files(tmp_path / "other", create_cifar_files(seed=1)[0])
    assert_train_raises(create_config(other, 2), tmp_path / "run", "data differs")
    assert qcnn_jax.train(create_config(moved, 2), ".")["epochs"] == 2


def test_saved_value_of_unread_key_is_exempt(run_copy):
    config = json.loads((run_copy / "config.json").read_text())
    config["model"]["hidden"] = [7]
    (run_copy / "config.json").write_text(json.dumps(config))
    result = json.loads((run_copy / "result.json").read_text())
    assert qcnn_jax.train(create_tiny_config({"model.hidden": 7}), run_copy) == result
    assert qcnn_jax.train(create_tiny_config(), run_copy) == result
    assert_train_raises(create_tiny_config({"model.hidden": 8}), run_copy, "has no effect")
