import contextlib
import errno
import os
import struct
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from qcnn_jax.runs.metrics import MetricsWriter, read_metrics


def write_losses(path, first_step, losses):
    with contextlib.closing(MetricsWriter(path, first_step - 1)) as writer:
        for step, loss in enumerate(losses, first_step):
            writer.write(step, 1, {"loss": loss})


def read_losses(path):
    return {record["step"]: record["loss"] for record in read_metrics(path)}


def read_event_losses(path):
    content, losses = path.read_bytes(), {}
    # A TFRecord is a length of 8 bytes, its CRC of 4, the data, and the data's CRC of 4.
    while content:
        (length,) = struct.unpack_from("Q", content)
        event = Event.FromString(content[12 : 12 + length])
        for value in event.summary.value:
            losses[event.step] = value.simple_value
        content = content[16 + length :]
    return losses


def test_resume_replaces_lines_after_checkpoint(tmp_path):
    path = tmp_path / "metrics.jsonl"
    write_losses(path, 1, [4.0, 3.0, 2.0, 1.0])
    write_losses(path, 3, [0.5])
    assert read_losses(path) == {1: 4.0, 2: 3.0, 3: 0.5}


def test_resume_preserves_lines_around_corrupt_line(tmp_path):
    path = tmp_path / "metrics.jsonl"
    write_losses(path, 1, [4.0, 3.0, 2.0])
    first, _, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + b"\0" * 40 + b"\n" + third + b'{"step": 4, "ep')
    write_losses(path, 4, [1.0])
    assert read_losses(path) == {1: 4.0, 3: 2.0, 4: 1.0}


@pytest.mark.parametrize("name", ["run[1]", "s3:", "a%20b#c|d\\e", "é日本"])
def test_events_are_written_under_any_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    write_losses(Path(name, "metrics.jsonl"), 1, [4.0, 3.0])
    (event_path,) = Path(name).glob("events.out.tfevents.*")
    assert read_event_losses(event_path) == {1: 4.0, 2: 3.0}


def test_missing_file_is_empty_and_io_error_raises(tmp_path, monkeypatch):
    def raise_io_error(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    assert read_metrics(tmp_path / "metrics.jsonl") == []
    monkeypatch.setattr(Path, "read_bytes", raise_io_error)
    with pytest.raises(OSError, match="metrics.jsonl"):
        read_metrics(tmp_path / "metrics.jsonl")
