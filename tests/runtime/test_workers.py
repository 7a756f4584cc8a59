import os
import signal
import subprocess
import sys

import loky
import psutil
import pytest

from qcnn_jax.runtime import workers
from tests.tiny import ROOT

# It has no main guard, and its worker saves a checkpoint when it is interrupted.
SCRIPT = """
import os, pathlib, signal, sys, time
from qcnn_jax.runtime.signals import defer_interrupts
from qcnn_jax.runtime.workers import Worker, stop_workers

def train(path):
    with defer_interrupts() as signals:
        print(os.getpid(), flush=True)
        while not signals:
            time.sleep(0.01)
        time.sleep(0.2)
        pathlib.Path(path).write_text("saved")

signal.signal(signal.SIGINT, signal.default_int_handler)
worker = Worker(1)
with defer_interrupts() as signals:
    worker.submit(train, sys.argv[1])
    while not signals:
        time.sleep(0.01)
    stop_workers([worker])
"""


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [
        (os.killpg, signal.SIGINT),
        (os.killpg, signal.SIGTERM),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_signal_saves_the_checkpoint_and_leaves_no_orphan(tmp_path, send_signal, signal_number):
    parent = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, tmp_path / "checkpoint"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    worker_id = int(parent.stdout.readline())
    assert worker_id in [child.pid for child in psutil.Process(parent.pid).children()]
    send_signal(parent.pid, signal_number)
    # Each descendant inherits the pipes, so they close when the last one has exited.
    _, errors = parent.communicate(timeout=60)
    assert parent.returncode == -signal_number
    assert (tmp_path / "checkpoint").read_text() == "saved"
    assert signal_number == signal.SIGKILL or "leaked" not in errors


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_worker_is_pinned_and_its_death_is_reported():
    core = max(os.sched_getaffinity(0))
    worker = workers.Worker(1, [core])
    assert worker.submit(os.sched_getaffinity, 0).result() == {core}
    assert worker.submit(os.getenv, "PJRT_NPROC").result() == "1"
    with pytest.raises(loky.BrokenProcessPool, match="SIGKILL"):
        worker.submit(signal.raise_signal, signal.SIGKILL).result()
    workers.stop_workers([worker])


@pytest.mark.parametrize(
    ("worker_count", "core_count", "expected"),
    [
        (2, 6, [[0, 3, 1], [4, 2, 5]]),
        (3, 6, [[0, 3], [1, 4], [2, 5]]),
        (4, 6, [[0], [3], [1], [4]]),
        (7, 6, [[]] * 7),
        (2, 4, [[], []]),
    ],
)
def test_cores_are_disjoint_and_unassigned_under_a_quota(
    monkeypatch, worker_count, core_count, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(workers, "_locate_core", lambda core: (core % 3, core))
    assert workers.assign_cores(worker_count, core_count) == expected
