"""A run's metrics, as JSON lines and as TensorBoard events."""

import contextlib
import importlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qcnn_jax.runtime.files import attach_path_to_os_error, read_bytes


def _parse_records(content: bytes) -> Iterator[tuple[dict[str, float], int]]:
    """Yields the record and the end offset of each complete, well-formed line."""
    end_offset = 0
    for line in content.split(b"\n")[:-1]:
        end_offset += len(line) + 1
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if (
            isinstance(record, dict)
            and {"step", "epoch"} <= record.keys()
            and all(type(value) in (int, float) for value in record.values())
        ):
            yield record, end_offset


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Returns the records of a metrics file, which may be missing or still being written."""
    try:
        content = read_bytes(path)
    except FileNotFoundError:
        return []
    return [record for record, _ in _parse_records(content)]


class MetricsWriter:
    """Appends to the metrics of a run that starts or resumes after `step`."""

    def __init__(self, path: Path, step: int) -> None:
        """Truncates the lines after `step`, which the run will write again."""
        # Imported lazily, because tensorboardX imports PyTorch if it is installed, and before the
        # first line, so that the import does not compete with the timed steps.
        importlib.import_module("tensorboardX")
        self._path = path
        self._first_step = step + 1
        self._event_writer: Any = None
        self._file = path.open("ab")
        records = _parse_records(read_bytes(path))
        end_offsets = (offset for record, offset in records if record["step"] <= step)
        with attach_path_to_os_error(path):
            self._file.truncate(max(end_offsets, default=0))

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        """Records `values` at the end of `step`, which belongs to `epoch`."""
        with attach_path_to_os_error(self._path.parent):
            self._file.write(json.dumps({"step": step, "epoch": epoch, **values}).encode() + b"\n")
            self._file.flush()
            self._write_event(step, values)

    def sync(self) -> None:
        """Flushes the lines to disk. Call it before saving a checkpoint of their steps."""
        with attach_path_to_os_error(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Closes both files. Every write was flushed, so any I/O error has already been raised."""
        for file in (self._event_writer, self._file):
            if file is not None:
                with contextlib.suppress(OSError):
                    file.close()

    def _write_event(self, step: int, values: dict[str, float]) -> None:
        # The thread of `SummaryWriter` would die on a full disk and leave `flush` blocked.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        if self._event_writer is None:
            # Absolute, because tensorboardX reads a leading "s3:" or "gs:" as a URL scheme.
            prefix = self._path.absolute().with_name("events")
            # The suffix keeps a restart within the same second from overwriting earlier events.
            suffix = f".{self._first_step:010}.{os.getpid()}"
            self._event_writer = EventsWriter(str(prefix), suffix)
            # A START event makes TensorBoard discard earlier events from this step on.
            start_event = Event(step=self._first_step, session_log={"status": "START"})
            self._event_writer.write_event(start_event)
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._event_writer.write_event(
            Event(wall_time=time.time(), step=step, summary={"value": scalars})
        )
        self._event_writer.flush()
