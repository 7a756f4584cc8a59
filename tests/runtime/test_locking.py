import contextlib
import errno
import fcntl
import os
import select
import subprocess
import sys

import pytest

from qcnn_jax.runtime import locking
from qcnn_jax.runtime.locking import LockHeldError, acquire_lock, is_foreign_lock_file
from tests.tiny import ROOT

LEASE_SECONDS = 3.0
HOLDER_SCRIPT = f"""
import fcntl, pathlib, socket, sys

def raise_unsupported(*_):
    raise OSError(int(sys.argv[2]), "flock is not supported")

if int(sys.argv[2]):
    fcntl.flock = raise_unsupported
socket.gethostname = lambda: "other-node"

from qcnn_jax.runtime import locking

locking.LEASE_SECONDS = {LEASE_SECONDS}
with locking.acquire_lock(pathlib.Path(sys.argv[1])):
    print("acquired", flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def start_holder(path, flock_errno):
    command = [sys.executable, "-c", HOLDER_SCRIPT, path, str(flock_errno)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as holder:
        try:
            assert select.select([holder.stdout], [], [], 60)[0]
            assert holder.stdout.readline() == "acquired\n"
            yield holder
        finally:
            holder.kill()


def disable_flock(monkeypatch, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.mark.parametrize("flock_errno", [0, errno.ENOSYS], ids=["flock", "lease"])
def test_lock_excludes_live_holder_but_not_killed_one(tmp_path, monkeypatch, flock_errno):
    path = tmp_path / ".lock"
    if flock_errno:
        disable_flock(monkeypatch, flock_errno)
    with start_holder(path, flock_errno):
        if flock_errno:
            assert "other-node" in (tmp_path / ".lock.lease").read_text()
        with pytest.raises(LockHeldError), acquire_lock(path, blocking=False):
            pass
    assert not is_foreign_lock_file(path)
    with acquire_lock(path, blocking=False):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lease_is_exclusive_and_removed_on_release(tmp_path, monkeypatch, code):
    disable_flock(monkeypatch, code)
    path = tmp_path / ".lock"
    with acquire_lock(path), pytest.raises(LockHeldError), acquire_lock(path, blocking=False):
        pass
    assert not (tmp_path / ".lock.lease").exists()


def test_holder_exits_when_lease_is_lost(tmp_path):
    with start_holder(tmp_path / ".lock", errno.ENOSYS) as holder:
        (tmp_path / "replacement").touch()
        (tmp_path / "replacement").replace(tmp_path / ".lock.lease")
        assert holder.wait(timeout=60) == 1
        assert "was lost" in holder.stderr.read()


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"", False), (b"4242\nnode7\n981\n", False), (b"4242\n", True), (b'{"a": 1}', True)],
)
def test_is_foreign_lock_file(tmp_path, content, expected):
    assert not is_foreign_lock_file(tmp_path / ".lock")
    (tmp_path / ".lock").write_bytes(content)
    assert is_foreign_lock_file(tmp_path / ".lock") == expected
    assert is_foreign_lock_file(tmp_path)
