"""The command with closed or full standard streams, and its report of an `OSError`."""

import contextlib
import dataclasses
import errno
import json
import os
import subprocess
import sys

import pytest

from qcnn_jax.cli import main
from qcnn_jax.cli.commands import SUBCOMMANDS
from tests.tiny import ROOT, create_tiny_flags, start_command

needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@contextlib.contextmanager
def open_broken_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as pipe:
        yield pipe


def wait_for_exit(process):
    try:
        return *process.communicate(timeout=300), process.returncode
    finally:
        process.kill()


@pytest.mark.parametrize("redirection", ["", "2>&-"], ids=["broken_pipe", "closed"])
def test_training_finishes_without_stderr(tmp_path, redirection):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    arguments = create_tiny_flags(tmp_path, {"train.epochs": 1})
    command = [*shell, sys.executable, "-m", "qcnn_jax", *arguments]
    with open_broken_pipe() as pipe:
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=pipe)
        stdout, _, status = wait_for_exit(process)
    assert status == 0
    assert json.loads(stdout) == json.loads((tmp_path / "result.json").read_bytes())


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_broken_stdout_pipe_exits_silently(unbuffered):
    with open_broken_pipe() as pipe:
        process = start_command(["list"], variables={"PYTHONUNBUFFERED": unbuffered}, stdout=pipe)
        assert wait_for_exit(process) == (None, "", 141)


@needs_dev_full
def test_full_stdout_is_reported():
    with open("/dev/full", "w") as full_device:
        _, stderr, status = wait_for_exit(start_command(["list"], stdout=full_device))
    assert (stderr, status) == ("qcnn: <stdout>: No space left on device\n", 1)


@needs_dev_full
def test_full_stderr_preserves_exit_status():
    with open("/dev/full", "w") as full_device:
        assert wait_for_exit(start_command(["trian"], stderr=full_device)) == ("", None, 1)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.EACCES, "Permission denied", "/runs/a"), "/runs/a: Permission denied"),
        (OSError(errno.EXDEV, "Cross-device link", "a", None, "b"), "a -> b: Cross-device link"),
        (OSError(errno.EPIPE, "Broken pipe"), "Broken pipe"),
        (OSError("first line\nsecond line"), "first line second line"),
        (
            OSError(errno.EROFS, "Read-only file system", "/home/a/.cache"),
            "/home/a/.cache: Read-only file system. To use another cache directory, set "
            "XDG_CACHE_HOME.",
        ),
    ],
)
def test_os_error_is_one_line(monkeypatch, capsys, error, expected):
    def raise_error(*_):
        raise error

    monkeypatch.setenv("XDG_CACHE_HOME", "/home/a/.cache")
    subcommand = dataclasses.replace(SUBCOMMANDS["list"], run=raise_error)
    monkeypatch.setitem(SUBCOMMANDS, "list", subcommand)
    assert main(["list"]) == 1
    assert capsys.readouterr().err == f"qcnn: {expected}\n"
