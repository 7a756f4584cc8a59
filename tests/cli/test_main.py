import json
import os
import pty
import re
import subprocess
import sys

import pytest

from qcnn_jax.cli import main
from qcnn_jax.cli.commands import SUBCOMMANDS
from qcnn_jax.config import list_presets
from tests.tiny import ROOT, create_tiny_flags, four_devices, start_command


def test_demo_learns_and_suggests_cifar10(tmp_path):
    demo = subprocess.run(
        [sys.executable, ROOT / "train.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert demo.returncode == 0, demo.stderr
    assert json.loads(demo.stdout)["test_accuracy"] > 0.8
    assert json.loads(demo.stdout) == json.loads((tmp_path / "runs/demo/result.json").read_text())
    assert "Devices: " in demo.stderr
    assert "examples/s" in demo.stderr
    assert "\r" not in demo.stderr
    assert "--config=qcnn_cifar10" in demo.stderr.splitlines()[-1]


def test_terminal_shows_progress_bar(tmp_path):
    reader, terminal = pty.openpty()
    pty.tty.tcsetwinsize(terminal, (24, 120))
    process = start_command(create_tiny_flags(tmp_path), devices=1, stderr=terminal)
    process.communicate(timeout=120)
    output = os.read(reader, 4096).decode(errors="replace")
    os.close(reader), os.close(terminal)
    assert all(part in output for part in ("%|", "loss", "examples/s", "left"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --config=qcnn_cifar", "Did you mean qcnn_cifar10?"),
        ("train --config.train.epoch=1", "Did you mean train.epochs?"),
        ("train --config.augment.flip false", "--config.augment.flip=VALUE"),
        ("train --wordir=x", "Did you mean --workdir?"),
        ("train --config.model.algebra=quaternions", "Did you mean quaternion?"),
        ("train --config.optimizer.name=lion", "Choose from: adamw"),
        ("train --config.train.precision=float16", "train.precision"),
        ("train --config=fast_cifar10 --config.data.dir=absent", "absent"),
        ("train --config.model.kernel_size=9", "cannot run on 20x20x3 images"),
        ("train --config.augment.shift=20", "augment.shift=20"),
        ("train --config=resnet_cifar10 --config.model.dropout=0.25", "resnet does not read it"),
        ("export --workdir=absent --output=model.ONNX", "not a .ONNX file"),
        ("compare", "--config=PRESET"),
        ("compare absent", "not a run directory"),
        ("export --workdir=absent", "--output=FILE"),
        ("list all", "takes none"),
        ("eval", "--workdir=DIR"),
        ("eval --workdir=absent", "not a run directory"),
        ("eval --workdir=absent --checkpoint=first", "best|last"),
    ],
)
def test_user_error_prints_short_message_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    output, errors = capsys.readouterr()
    assert message in errors
    assert len(errors.splitlines()) <= 2
    assert not output
    assert not list(tmp_path.iterdir())


@four_devices
def test_batch_size_not_divisible_by_device_count_raises(tmp_path, capsys):
    assert main(create_tiny_flags(tmp_path, {"train.batch_size": 18})) == 1
    assert (
        "18 does not divide over 4 devices. Use a multiple of 4, such as 20"
        in capsys.readouterr().err
    )


def test_help_and_list_do_not_import_jax():
    calls = [["--help"], ["list"], *([name, "-h"] for name in SUBCOMMANDS)]
    code = (
        f"import sys, qcnn_jax.cli as c; [*map(c.main, {calls})]; assert 'jax' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=60)
    assert "--checkpoint" in output
    assert output.count("For example:") == 1 + len(SUBCOMMANDS)
    assert all(re.search(rf"^{name} +\w.*\.$", output, re.MULTILINE) for name in list_presets())
