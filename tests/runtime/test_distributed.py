"""Two processes of two devices each on loopback, compared with one process of four devices."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from unittest import mock

import chex
import jax
import pytest

import qcnn_jax
from qcnn_jax.cli import main
from tests.tiny import (
    create_tiny_config,
    create_tiny_flags,
    list_saved_steps,
    load_last_state,
    read_metric_lines,
    start_command,
)

# Plain SGD, because Adam would amplify the rounding error of gradients that batch norm cancels.
OVERRIDES = {"model.norm": "batch", "optimizer.name": "sgd", "logging.checkpoint_seconds": 0}
EXPLICIT_FLAGS = "--coordinator_address=127.0.0.1:7777 --num_processes=2 --process_id=1"


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def create_launcher_variables(cluster, world_size, rank):
    if cluster == "slurm":
        values = {"SLURM_NTASKS": world_size, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    else:
        values = {"SIZE": world_size, "RANK": rank, "LOCAL_RANK": rank}
        values = {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}
    return {name: str(value) for name, value in values.items()}


@contextlib.contextmanager
def start_processes(*commands, cluster=None):
    address, processes = find_free_address(), []
    try:
        for rank, command in enumerate(commands):
            if cluster:
                flags = [f"--cluster={cluster}"]
                variables = create_launcher_variables(cluster, len(commands), rank)
            else:
                flags, variables = [f"--num_processes={len(commands)}", f"--process_id={rank}"], {}
            arguments = [*command, f"--coordinator_address={address}", *flags]
            processes.append(start_command(arguments, 2, variables))
        yield processes
    finally:
        for process in processes:
            process.kill()


def wait_for_exit(processes):
    """Returns the stdout, stderr and exit status of each process."""
    return [(*process.communicate(timeout=300), process.returncode) for process in processes]


def wait_for_new_checkpoint(workdir, previous_step, processes):
    deadline = time.monotonic() + 300
    while list_saved_steps(workdir)[-1] == previous_step:
        assert all(process.poll() is None for process in processes), wait_for_exit(processes)
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_two_processes_match_one_across_signals_and_layout_changes(tmp_path):
    reference, unused = tmp_path / "reference", tmp_path / "unused"
    workdir = tmp_path / "run[1] a\\b"
    expected = qcnn_jax.train(create_tiny_config(OVERRIDES | {"train.epochs": 8}), reference)
    qcnn_jax.train(create_tiny_config(OVERRIDES | {"train.epochs": 1}), workdir)
    commands = [
        create_tiny_flags(directory, OVERRIDES | {"train.epochs": 7})
        for directory in (workdir, unused)
    ]

    for rank, signal_number, message in [
        (1, signal.SIGKILL, "Lost the connection"),
        (0, signal.SIGKILL, ""),
        (1, signal.SIGTERM, "Stopped and saved"),
    ]:
        previous_step = list_saved_steps(workdir)[-1]
        with start_processes(*commands) as processes:
            wait_for_new_checkpoint(workdir, previous_step, processes)
            processes[rank].send_signal(signal_number)
            _, stderr, status = wait_for_exit(processes)[1 - rank]
        assert status != 0
        assert "Traceback" not in stderr
        assert message in stderr

    with start_processes(*commands, cluster="slurm") as processes:
        primary, secondary = wait_for_exit(processes)
    (stdout, stderr, status), (other_stdout, other_stderr, other_status) = primary, secondary
    assert (status, other_status) == (0, 0), stderr + other_stderr
    assert "4 x cpu, in 2 processes" in stderr
    assert "Resuming" in stderr
    assert "Epoch" not in other_stderr
    assert not other_stdout
    assert not unused.exists()
    assert json.loads(stdout)["test_loss"] == pytest.approx(
        qcnn_jax.evaluate(workdir)["test_loss"], rel=1e-5
    )

    result = qcnn_jax.train(create_tiny_config(OVERRIDES | {"train.epochs": 8}), workdir)
    assert result["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-4)
    # The test helpers call Orbax directly, which needs a path without special characters.
    workdir = workdir.rename(tmp_path / "moved")
    assert "batch_stats" in load_last_state(workdir)["variables"]
    chex.assert_trees_all_close(load_last_state(workdir), load_last_state(reference), atol=1e-4)
    chex.assert_trees_all_close(read_metric_lines(workdir), read_metric_lines(reference), atol=1e-4)


def test_config_mismatch_stops_all_processes(tmp_path):
    commands = create_tiny_flags(tmp_path), create_tiny_flags(tmp_path, {"seed": 5})
    with start_processes(*commands, cluster="ompi") as processes:
        for _, stderr, status in wait_for_exit(processes):
            assert status == 1
            assert "In process 1: seed is 5, but 0 in process 0." in stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_COORDINATOR_", "JAX_LOCAL_DEVICE_IDS")):
            monkeypatch.delenv(name)


@pytest.mark.usefixtures("no_launcher")
@pytest.mark.parametrize(
    ("flags", "expected_device_ids"),
    [
        (EXPLICIT_FLAGS, None),
        (f"{EXPLICIT_FLAGS} --local_device_ids=2,3", [2, 3]),
        ("--coordinator_address=127.0.0.1:7777 --cluster=ompi", [1]),
        ("--coordinator_address=127.0.0.1:7777 --cluster=ompi --local_device_ids=0", [0]),
    ],
)
def test_flags_reach_jax(monkeypatch, flags, expected_device_ids):
    for name, value in create_launcher_variables("ompi", 2, 1).items():
        monkeypatch.setenv(name, value)
    with mock.patch.object(jax.distributed, "initialize", side_effect=KeyboardInterrupt) as connect:
        assert main(["train", *flags.split()]) == 130
    assert connect.call_args.args == ("127.0.0.1:7777", 2, 1, expected_device_ids)
    assert connect.call_args.kwargs["cluster_detection_method"] == "deactivate"


@pytest.mark.usefixtures("no_launcher")
def test_open_mpi_5_without_mpi4py_asks_for_address(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mpi4py'] = None")
    variables = create_launcher_variables("ompi", 2, 1) | {
        "OMPI_VERSION": "5.0.7",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    process = start_command([*create_tiny_flags(tmp_path), "--cluster=ompi"], 1, variables)
    try:
        ((_, stderr, status),) = wait_for_exit([process])
    finally:
        process.kill()
    assert status == 1
    assert "Give --coordinator_address=HOST:PORT" in stderr
    assert "Traceback" not in stderr


@pytest.mark.usefixtures("no_launcher")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_processes=2", "or all of --coordinator_address"),
        ("--local_device_ids=0", "or all of --coordinator_address"),
        ("--num_processes=2 --process_id=0 --coordinator_address=localhost", "HOST:PORT"),
        ("--num_processes=2 --process_id=0 --coordinator_address={used_address}", "cannot listen"),
        (f"{EXPLICIT_FLAGS} --local_device_ids=gpu0", "non-negative integers"),
        (f"{EXPLICIT_FLAGS} --local_device_ids=1,1", "distinct"),
        (f"{EXPLICIT_FLAGS} --local_device_ids=", "non-negative integers"),
        ("--cluster=k8s", "slurm|ompi"),
        ("--cluster=slurm", "SLURM_NTASKS"),
        ("--cluster=ompi", "OMPI_COMM_WORLD_SIZE"),
    ],
)
def test_invalid_flags_are_reported(flags, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        used_address = f"127.0.0.1:{server.getsockname()[1]}"
        assert main(["train", *flags.format(used_address=used_address).split()]) == 1
    assert message in capsys.readouterr().err
