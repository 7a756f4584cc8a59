import concurrent.futures
import json
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import psutil
import pytest
from flax import linen
from loky.process_executor import TerminatedWorkerError

import qcnn_jax
from qcnn_jax.comparison import execution, job_queue, pool
from qcnn_jax.comparison.capacity import JobCost, Machine
from qcnn_jax.comparison.execution import Job, JobRunner
from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.comparison.jobs import claim_job
from qcnn_jax.comparison.progress import ComparisonProgress
from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import FORMAT_VERSION, RunDirectory
from qcnn_jax.runtime.console import log_info, log_progress
from qcnn_jax.training.trainer import prepare_config
from tests.comparison.stub_jobs import StubBuilder, create_jobs, list_trainers, train_stub
from tests.tiny import ROOT, read_all_files

ARRAYS = {"x": np.random.default_rng(0).normal(size=(90, 7, 5)), "y": np.arange(90) % 3}


class ThreadWorker:
    def __init__(self, *_):
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        self.submit = self._executor.submit

    def request_stop(self):
        pass

    def join(self, kill=False):
        self._executor.shutdown()


@pytest.fixture
def use_stub(monkeypatch):
    """Replaces processes by threads. Returns a function that sets what trains a job."""
    monkeypatch.setattr(pool, "Worker", ThreadWorker)
    monkeypatch.setattr(pool, "_worker_state", None)
    monkeypatch.setattr(pool, "_get_jax_options", lambda *_: {})
    monkeypatch.setattr(job_queue, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(JobCost, "estimate", lambda _: JobCost(1, 1000))
    monkeypatch.setattr(Machine, "detect", lambda: Machine(2, 2**40))

    def set_train_function(train, train_in_process=None):
        for module, function in ((pool, train), (execution, train_in_process or train)):
            monkeypatch.setattr(module, "ExperimentBuilder", StubBuilder)
            monkeypatch.setattr(module, "train_job", function)

    return set_train_function


@pytest.fixture
def notebook_jobs(tmp_path, monkeypatch):
    """Returns a function that creates jobs of a model that exists only in `__main__`."""

    class Network(linen.Module):
        num_classes: int

        @linen.compact
        def __call__(self, x):
            assert jax.config.jax_numpy_rank_promotion == "raise"
            return linen.Dense(self.num_classes)(x.reshape(len(x), -1))

    monkeypatch.setattr(sys.modules["__main__"], "Network", Network, raising=False)
    changes = {"model.name": "__main__:Network", "train.epochs": 3, "train.batch_size": 16}
    changes["train.select"] = "last"
    config = prepare_config(update_config(qcnn_jax.base_config(), changes), ARRAYS)

    def create_notebook_jobs(name):
        directories = [RunDirectory(tmp_path / name / str(seed)) for seed in range(3)]
        return [
            Job(update_config(config, {"seed": seed}), directory, str(seed), "key", 15, seed == 0)
            for seed, directory in enumerate(directories)
        ]

    return create_notebook_jobs


def test_workers_reproduce_the_calling_process(notebook_jobs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qcnn_jax.comparison.jobs._MIN_SAVE_SECONDS", float("inf"))
    serial_jobs, parallel_jobs = notebook_jobs("serial"), notebook_jobs("parallel")
    for worker_count, jobs in ((None, serial_jobs), (2, parallel_jobs)):
        with JobRunner(worker_count, ARRAYS | {"notes": [None]}) as runner:
            runner.run(jobs)
        lines = [x for x in capsys.readouterr().err.splitlines() if "%" not in x]
        expected = ["Skipped the arrays notes.", f"Training 3 runs, {worker_count or 1} at a time."]
        assert sorted(lines) == expected
    assert not [x for x in psutil.Process().children() if "--process-name" in x.cmdline()]

    for serial, parallel in zip(serial_jobs, parallel_jobs, strict=True):
        expected, result = (job.run_directory.read_result() for job in (serial, parallel))
        assert len(result["devices"]) == 1
        assert serial.run_directory.checkpoints.list_steps() == [15, 5]
        assert ("test_loss" in result) == parallel.run_directory.report_path.exists()
        assert ("test_loss" in result) == parallel.is_tested
        for key in ("test_loss", "validation_accuracy"):
            assert result.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-4)

    before = read_all_files(tmp_path)
    with JobRunner(2, ARRAYS) as runner:
        runner.run(parallel_jobs)
    assert "Training" not in capsys.readouterr().err
    assert read_all_files(tmp_path) == before


def test_worker_rejects_custom_code_that_differs_from_the_callers(notebook_jobs):
    job = notebook_jobs("runs")[0]
    custom = pool.describe_custom_program(job, ExperimentBuilder(FORMAT_VERSION, ARRAYS))
    state = pool._WorkerState(pool._WorkerSetup({}, ARRAYS, FORMAT_VERSION))
    with pytest.raises(pool.WorkerSetupError, match="custom code differs"):
        state.build(job, custom._replace(program_hash="other"))


def test_each_program_stays_on_one_worker_in_all_batches(use_stub, tmp_path):
    barrier, keys_by_thread = threading.Barrier(2), {}

    def train(job, _):
        keys_by_thread.setdefault(threading.get_ident(), set()).add(job.program_key)
        barrier.wait(timeout=60)

    use_stub(train)
    with JobRunner() as runner:
        runner.run(create_jobs(tmp_path / "tuning", "aaabbb"))
        runner.run(create_jobs(tmp_path / "reported", "bbaa"))
    assert sorted(map(sorted, keys_by_thread.values())) == [["a"], ["b"]]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_notices_appear_once_and_routine_lines_never(use_stub, tmp_path, capsys, worker_count):
    use_stub(lambda *_: (log_info("Dropped 3 examples."), log_progress("Epoch 1")))
    with JobRunner(worker_count) as runner:
        runner.run(create_jobs(tmp_path, "aab"))
    expected = f"Training 3 runs, {worker_count} at a time.\nDropped 3 examples.\n"
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UserError("The disk is full."), "^The disk is full.$"),
        (TerminatedWorkerError("{SIGKILL(-9)}"), "for run . was killed.*memory.*--jobs=1"),
        (TerminatedWorkerError("{SIGSEGV(-11)}"), "for run . exited unexpectedly"),
    ],
)
def test_failure_in_a_worker_is_a_user_error(use_stub, tmp_path, error, message):
    def train(*_):
        raise error

    use_stub(train)
    with pytest.raises(UserError, match=message), JobRunner() as runner:
        runner.run(create_jobs(tmp_path, "ab"))


@pytest.mark.parametrize("error", [pool.WorkerSetupError("No module."), UserError("No memory.")])
def test_calling_process_trains_what_gpu_workers_cannot(
    use_stub, monkeypatch, tmp_path, capsys, error
):
    def train(*_):
        raise error

    use_stub(train, train_stub)
    monkeypatch.setattr(Machine, "detect", lambda: Machine(8, 2**40, (0, 1)))
    monkeypatch.setattr(JobCost, "estimate", lambda _: JobCost(100, 1000))
    with JobRunner() as runner:
        runner.run(jobs := create_jobs(tmp_path, "ab"))
    assert list(map(list_trainers, jobs)) == [[os.getpid()]] * 2
    assert f"because a worker process failed: {error}" in capsys.readouterr().err


def test_gpu_workers_each_see_one_gpu_and_the_callers_settings():
    machine = Machine(8, 2**40, gpu_ids=(1, 3))
    with jax.default_matmul_precision("bfloat16"):
        options = [pool._get_jax_options(machine, index) for index in range(3)]
    assert [x["jax_cuda_visible_devices"] for x in options] == ["1", "3", "1"]
    assert options[0]["jax_default_matmul_precision"] == "bfloat16"


def test_tasks_share_the_jobs_and_take_over_from_a_dead_task(use_stub, tmp_path):
    jobs = create_jobs(tmp_path, "aaaa")
    command = [sys.executable, "-m", "tests.comparison.stub_jobs", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as other_task:

        def train(job, experiment):
            assert job.config.seed != 1 or other_task.poll() is not None
            train_stub(job, experiment)
            if job.config.seed == 3:
                other_task.kill()
                other_task.wait()

        try:
            assert other_task.stdout.readline() == "blocked\n"
            use_stub(train)
            with JobRunner(1) as runner:
                runner.run(jobs)
        finally:
            other_task.kill()
    assert list(map(list_trainers, jobs)) == [[other_task.pid], *[[os.getpid()]] * 3]


def test_workers_wait_for_a_job_that_another_process_holds(use_stub, tmp_path):
    jobs, labels = create_jobs(tmp_path, "aaa"), []
    claim = claim_job(jobs[0])

    def train(job, _):
        labels.append(job.label)

    def complete_job(job):
        if len(labels) == 2:
            claim.close()

    use_stub(train)
    with pool.WorkerPool(Machine(2, 2**40), 2, None, FORMAT_VERSION) as workers:
        workers.run(jobs, {"a": None}, complete_job)
    assert [*sorted(labels[:2]), *labels[2:]] == ["run 1", "run 2", "run 0"]


def test_progress_counts_all_batches_and_excludes_start_up_from_the_speed(tmp_path, monkeypatch):
    def log_step(job, step):
        job.run_directory.path.mkdir(exist_ok=True)
        job.run_directory.metrics_path.write_text(json.dumps({"step": step}) + '\n{"step": 9')

    clock = [0]
    monkeypatch.setattr("qcnn_jax.comparison.progress.time.monotonic", lambda: clock[0])
    resumed, stopped_early = create_jobs(tmp_path, "ab")
    log_step(resumed, 50)
    progress = ComparisonProgress(total_steps=400, total_jobs=4)
    progress.add_jobs([resumed, stopped_early])
    assert progress.measure() == (50 / 400, "0 of 4 runs")
    log_step(resumed, 55)
    clock[0] = 100
    assert progress.measure() == (pytest.approx(55 / 400), "0 of 4 runs")
    log_step(resumed, 65)
    log_step(stopped_early, 20)
    progress.complete_job(stopped_early)
    clock[0] = 115
    assert progress.measure() == (pytest.approx(165 / 400), "1 of 4 runs, 01:57 left")
