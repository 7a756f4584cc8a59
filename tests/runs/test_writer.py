import threading

import numpy as np
import pytest

from qcnn_jax.errors import DivergenceError, UserError
from qcnn_jax.runs.checkpoints import Checkpoints
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.metrics import read_metrics
from qcnn_jax.runs.state import TrainCounters, TrainState
from qcnn_jax.runs.writer import RunWriter


def create_state(value):
    return TrainState({"params": {"kernel": np.full(3, value, np.float32)}}, [np.int32(0)])


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path)


def test_training_continues_while_a_copy_is_saved(run, monkeypatch):
    may_save, steps_on_disk = threading.Event(), []

    def save_later(self, state, counters, save=Checkpoints.save):
        assert may_save.wait(timeout=60)
        steps_on_disk.extend(line["step"] for line in read_metrics(run.metrics_path))
        save(self, state, counters)

    monkeypatch.setattr(Checkpoints, "save", save_later)
    state, counters = create_state(1), TrainCounters(step=1, sums={"loss": 2.0})
    with RunWriter(run) as writer, writer.open_metrics(0):
        writer.write_metrics(1, 1, {"loss": 2.0})
        writer.save_checkpoint(state, counters)
        state.variables["params"]["kernel"] += 1
        counters.add_step({"loss": 1.0}, example_count=1)
        writer.write_metrics(2, 1, {"loss": 1.0})
        may_save.set()
    assert steps_on_disk == [1]
    assert run.checkpoints.load_variables(1)["params"]["kernel"].tolist() == [1, 1, 1]
    assert run.checkpoints.load_counters(1) == TrainCounters(step=1, sums={"loss": 2.0})
    assert len(read_metrics(run.metrics_path)) == 2


@pytest.mark.parametrize("next_value", [None, 1, np.nan], ids=["end", "save", "divergence"])
def test_failed_save_is_raised_and_nothing_is_written_after_it(run, monkeypatch, next_value):
    def fail_to_save(*_):
        raise UserError("Could not save")

    def write_run():
        with RunWriter(run) as writer, writer.open_metrics(0):
            writer.save_checkpoint(create_state(1), TrainCounters(step=1))
            writer.write_metrics(2, 1, {"loss": 1.0})
            if next_value is not None:
                writer.save_checkpoint(create_state(next_value), TrainCounters(step=2))

    monkeypatch.setattr(Checkpoints, "save", fail_to_save)
    with pytest.raises(UserError, match="Could not save"):
        write_run()
    assert read_metrics(run.metrics_path) == []


def test_non_finite_state_is_not_saved(run):
    with RunWriter(run) as writer, writer.open_metrics(0):
        writer.save_checkpoint(create_state(1), TrainCounters(step=1))
        with pytest.raises(DivergenceError, match="not finite at step 2.*step 1 is intact"):
            writer.save_checkpoint(create_state(np.inf), TrainCounters(step=2))
    assert run.checkpoints.list_steps() == [1]
