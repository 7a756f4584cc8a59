import concurrent.futures
import errno
import os
from pathlib import Path

import numpy as np
import pytest

from qcnn_jax.errors import UserError
from qcnn_jax.runtime.files import read_arrays, read_json, write_arrays, write_atomically


def test_concurrent_writers_never_leave_partial_file(tmp_path):
    path = tmp_path / "file"
    contents = [bytes([index]) * 100_000 * index for index in range(1, 5)]

    def write_and_read(content):
        for _ in range(25):
            write_atomically(path, content)
            assert path.read_bytes() in contents

    with concurrent.futures.ThreadPoolExecutor(len(contents)) as executor:
        list(executor.map(write_and_read, contents))
    assert os.listdir(tmp_path) == ["file"]


def test_file_name_of_maximum_length(tmp_path):
    path = tmp_path / ("n" * 255)
    write_atomically(path, b"content")
    assert path.read_bytes() == b"content"


def test_failed_write_names_target_and_keeps_old_content(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left") as raised:
        write_atomically(path, b"new")
    assert raised.value.filename == str(path)
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("read", [read_json, read_arrays])
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.EMFILE, errno.ESTALE])
def test_io_error_is_not_reported_as_corruption(tmp_path, monkeypatch, read, code):
    def raise_os_error(path):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "read_bytes", raise_os_error)
    with pytest.raises(OSError, match=os.strerror(code)) as raised:
        read(tmp_path / "file")
    assert raised.value.filename == str(tmp_path / "file")


def test_missing_file_or_array_raises(tmp_path):
    path = tmp_path / "arrays.npz"
    with pytest.raises(UserError, match="is missing"):
        read_arrays(path, "labels")
    write_arrays(path, images=np.ones(3))
    with pytest.raises(UserError, match="is corrupt"):
        read_arrays(path, "labels")


@pytest.mark.parametrize("content", [b"", b"[]", b'[["key", 1]]', b"null", b"\xff"])
def test_content_other_than_json_object_raises(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match="is corrupt"):
        read_json(tmp_path / "file")
