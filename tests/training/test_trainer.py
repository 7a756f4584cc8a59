import json
import shutil

import chex
import jax
import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from tensorboardX.proto.event_pb2 import Event

import qcnn_jax
from qcnn_jax.errors import UserError
from qcnn_jax.runs import checkpoints
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training import input_pipeline, step
from tests.data.official_files import read_all
from tests.tiny import (
    create_experiment,
    create_tiny_config,
    create_tiny_flags,
    list_saved_steps,
    load_last_state,
    read_all_files,
    read_metric_lines,
    run_command,
    script_validation_accuracy,
)


def test_run_directory_contents(finished_run):
    result = json.loads((finished_run / "result.json").read_text())
    assert (result["test_examples"], result["steps"], result["parameters"]) == (37, 21, 3657)
    assert result["images_per_second"] > 3 * 101 / result["wall_seconds"]
    assert len(result["devices"]) == jax.local_device_count()
    assert result["versions"]["jax"] == jax.__version__
    assert json.loads((finished_run / "run.json").read_text())["format_version"] == 3
    assert (
        qcnn_jax.config.validate_config(json.loads((finished_run / "config.json").read_text()))
        == create_tiny_config()
    )
    lines = read_metric_lines(finished_run)
    assert [line["step"] for line in lines] == [3, 6, 7, 9, 12, 14, 15, 18, 21]
    assert [line["epoch"] for line in lines if "validation_loss" in line] == [1, 2, 3]
    assert lines[-1]["train_loss"] < lines[0]["train_loss"]
    first_epoch = np.average([line["train_loss"] for line in lines[:3]], weights=[48, 48, 5])
    assert lines[2]["epoch_loss"] == pytest.approx(first_epoch)


def test_resident_inputs_give_same_run(finished_run, tmp_path, monkeypatch):
    experiment = create_experiment(create_tiny_config())
    assert input_pipeline.InputPipeline(experiment).resident_inputs is None
    monkeypatch.setattr(input_pipeline, "_get_resident_limit", lambda: 101 * 20 * 20 * 3)
    assert input_pipeline.InputPipeline(experiment).gather_chunk(0, 1).batches["inputs"].shape == (
        4,
        256,
        4,
    )
    qcnn_jax.train(create_tiny_config(), tmp_path)
    chex.assert_trees_all_close(load_last_state(tmp_path), load_last_state(finished_run), atol=1e-5)


def test_tensorboard_events_match_metrics(finished_run):
    (path,) = finished_run.glob("events.out.tfevents.*")
    content, losses = path.read_bytes(), {}
    while content:
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            if value.tag == "train_loss":
                losses[event.step] = value.simple_value
    assert losses == pytest.approx(
        {line["step"]: line["train_loss"] for line in read_metric_lines(finished_run)}
    )


@pytest.mark.parametrize("batch_size", [1, 10, 1000])
def test_every_test_example_counts_once(finished_run, batch_size):
    experiment = create_experiment(create_tiny_config())
    test = read_all(experiment.dataset.test)
    logits = jax.jit(experiment.model.module.apply)(
        load_last_state(finished_run)["variables"], test["inputs"] / 127.5 - 1
    )
    logits = np.asarray(logits, float)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(37), test["targets"]]
    assert qcnn_jax.evaluate(finished_run, checkpoint="last", batch_size=batch_size) == {
        "test_accuracy": (logits.argmax(1) == test["targets"]).mean(),
        "test_balanced_accuracy": pytest.approx(
            balanced_accuracy_score(test["targets"], logits.argmax(1))
        ),
        "test_loss": pytest.approx(losses.mean(), rel=1e-5),
        "test_examples": 37,
        "checkpoint_step": 21,
    }


def test_one_device_trains_like_several(finished_run, tmp_path):
    run_command(create_tiny_flags(tmp_path), devices=1)
    chex.assert_trees_all_close(load_last_state(tmp_path), load_last_state(finished_run), atol=2e-4)
    chex.assert_trees_all_close(
        read_metric_lines(tmp_path), read_metric_lines(finished_run), atol=1e-4
    )


def test_checkpoint_restores_on_another_device_count(finished_run):
    before = read_all_files(finished_run)
    metrics = run_command(["eval", f"--workdir={finished_run}"], devices=3)
    result = json.loads((finished_run / "result.json").read_text())
    assert metrics == pytest.approx({name: result[name] for name in metrics}, rel=1e-5)
    assert read_all_files(finished_run) == before


def test_partial_batch_averages_over_real_examples(tmp_path):
    plain = {"model.dropout": 0, "augment.flip": False, "augment.shift": 0, "optimizer.name": "sgd"}
    config = create_tiny_config(plain | {"data.train_limit": 5, "train.epochs": 1})
    qcnn_jax.train(config, tmp_path)
    experiment = create_experiment(config)
    params, batch = (
        experiment.program.initialize_state(experiment.create_keys()[0]).variables["params"],
        read_all(experiment.dataset.train),
    )

    def compute_loss(params):
        logits = experiment.model.module.apply({"params": params}, batch["inputs"] / 127.5 - 1)
        return -jax.nn.log_softmax(logits)[np.arange(5), batch["targets"]].mean()

    # The first Nesterov step at momentum 0.9 is 1.9 gradients long.
    expected = jax.tree.map(
        lambda p, g: p - 0.019 * g, params, jax.jit(jax.grad(compute_loss))(params)
    )
    chex.assert_trees_all_close(
        load_last_state(tmp_path)["variables"]["params"], expected, atol=1e-6
    )


def test_validation_selects_best_and_step_is_traced_once(tmp_path, monkeypatch):
    script_validation_accuracy(monkeypatch, [0.5, 0.9, 0.7])
    traces = []

    def count_traces(*arguments, loop=step.lax.fori_loop):
        traces.append(1)
        return loop(*arguments)

    monkeypatch.setattr(step.lax, "fori_loop", count_traces)
    result = qcnn_jax.train(create_tiny_config(), tmp_path)
    assert len(traces) == 1
    assert (result["checkpoint_step"], result["validation_accuracy"]) == (14, 0.9)
    assert list_saved_steps(tmp_path) == [14, 21]
    assert qcnn_jax.evaluate(tmp_path)["test_loss"] == result["test_loss"]
    assert qcnn_jax.evaluate(tmp_path, checkpoint="last")["test_loss"] != result["test_loss"]


def test_bfloat16_run_without_validation_selects_last(tmp_path):
    config = create_tiny_config({"data.validation_fraction": 0, "train.precision": "bfloat16"})
    result = qcnn_jax.train(config, tmp_path)
    assert result["checkpoint_step"] == 21
    assert list_saved_steps(tmp_path) == [14, 21]
    assert "validation_accuracy" not in result
    assert (
        read_metric_lines(tmp_path)[-1]["train_loss"] < read_metric_lines(tmp_path)[0]["train_loss"]
    )


def test_seed_changes_metrics_but_not_splits(finished_run, tmp_path):
    qcnn_jax.train(create_tiny_config({"seed": 1}), tmp_path)
    assert read_metric_lines(tmp_path) != read_metric_lines(finished_run)
    assert (tmp_path / "run.json").read_text() == (finished_run / "run.json").read_text()


def test_non_finite_loss_keeps_last_checkpoint(finished_run, tmp_path, monkeypatch):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    compute = TaskModel.compute_train_metrics
    monkeypatch.setattr(
        TaskModel,
        "compute_train_metrics",
        lambda *args: jax.tree.map(lambda x: x * np.nan, compute(*args)),
    )
    with pytest.raises(UserError, match="loss is not finite .* step 22.*step 21 is intact"):
        qcnn_jax.train(create_tiny_config({"train.epochs": 4}), workdir)
    chex.assert_trees_all_equal(load_last_state(workdir), load_last_state(finished_run))
    assert read_metric_lines(workdir) == read_metric_lines(finished_run)


def test_run_without_checkpoint_restarts_with_other_settings(finished_run, tmp_path):
    with pytest.raises(UserError, match="not finite.*lower optimizer.learning_rate"):
        qcnn_jax.train(create_tiny_config({"optimizer.learning_rate": 1e18}), tmp_path)
    assert list_saved_steps(tmp_path) == []
    qcnn_jax.train(create_tiny_config(), tmp_path)
    assert read_metric_lines(tmp_path) == read_metric_lines(finished_run)


def test_run_resumes_after_failed_save(finished_run, tmp_path, monkeypatch):
    def failing(path, *arguments, save=checkpoints.ocp.save, **options):
        if path.name == "14":
            path.with_name("14.orbax-checkpoint-tmp").mkdir()
            raise OSError(28, "No space left on device")
        save(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.ocp, "save", failing)
        with pytest.raises(UserError, match="Could not save step 14.*No space left"):
            qcnn_jax.train(create_tiny_config(), tmp_path)
    assert qcnn_jax.evaluate(tmp_path)["checkpoint_step"] == 7
    qcnn_jax.train(create_tiny_config(), tmp_path)
    chex.assert_trees_all_equal(load_last_state(tmp_path), load_last_state(finished_run))
    assert read_metric_lines(tmp_path) == read_metric_lines(finished_run)
