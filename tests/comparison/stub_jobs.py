"""Jobs whose training only appends to a file. As a script, a task that blocks in its second job."""

import os
import sys
import threading
from pathlib import Path

from qcnn_jax.comparison import execution
from qcnn_jax.comparison.jobs import Job
from qcnn_jax.config import base_config, update_config
from qcnn_jax.runs.directory import RunDirectory


class StubBuilder:
    def __init__(self, *_):
        pass

    def build_job(self, job):
        return None


def create_jobs(root, program_keys):
    return [
        Job(
            update_config(base_config(), {"seed": n}),
            RunDirectory(root / str(n)),
            f"run {n}",
            x,
            100,
        )
        for n, x in enumerate(program_keys)
    ]


def list_trainers(job):
    """Returns the ID of each process that has trained `job`."""
    path = job.run_directory.path / "trainers"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def train_stub(job, experiment):
    if not list_trainers(job):
        with (job.run_directory.path / "trainers").open("a") as file:
            print(os.getpid(), file=file)


def _train_or_block(job, experiment):
    if job.config.seed == 1:
        print("blocked", flush=True)
        threading.Event().wait(300)
    train_stub(job, experiment)


if __name__ == "__main__":
    execution.train_job = _train_or_block
    with execution.JobRunner(1, builder=StubBuilder()) as runner:
        runner.run(create_jobs(Path(sys.argv[1]), "aaaa"))
