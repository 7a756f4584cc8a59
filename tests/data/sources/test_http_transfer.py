import hashlib
import random
import signal
import subprocess
import sys

import pytest

from qcnn_jax.data.sources import http_transfer
from qcnn_jax.data.sources.http_transfer import DownloadError, download_file

CONTENT = random.Random(0).randbytes(20_000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def download(server, tmp_path):
    """A function that downloads `CONTENT`, and asserts that it is the only resulting file."""
    server.files["file"] = CONTENT

    def download_and_check():
        download_file(f"{server.url}file", tmp_path / "file", size=len(CONTENT), sha256=SHA256)
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": CONTENT}

    return download_and_check


def test_interrupted_connections_resume_without_limit(server, download):
    server.failures = [("close", 1000)] * 19
    download()
    assert server.offsets == list(range(0, 20_000, 1000))


@pytest.mark.parametrize("action", ["reset", "stall"])
def test_resets_and_stalls_are_retried(server, download, monkeypatch, action):
    monkeypatch.setattr(http_transfer, "_TIMEOUT_SECONDS", 0.5)
    server.failures = [("close", 3000), (action, 4000), 503, 429]
    download()
    assert min(server.offsets[1:]) == 3000


def test_server_that_ignores_range(server, download):
    server.supports_range = False
    server.failures = [("close", 5000), ("close", 2000), ("close", 9000)]
    download()
    assert server.offsets == [0, 5000, 5000, 9000]


def test_later_call_resumes_after_retries_are_exhausted(server, download, tmp_path):
    server.failures = [("close", 5000), *[("close", 0)] * 8]
    with pytest.raises(DownloadError):
        download()
    assert not (tmp_path / "file").exists()
    download()
    assert server.offsets == [0, *[5000] * 9]


@pytest.mark.parametrize("partial_content", [bytes(5000), bytes(30_000)], ids=["short", "long"])
def test_corrupt_partial_file_is_replaced(download, tmp_path, partial_content):
    (tmp_path / "file.partial").write_bytes(partial_content)
    download()


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("files", {"file": CONTENT[::-1]}, "wrong checksum"),
        ("files", {"file": CONTENT[:99]}, "has 99 bytes instead of 20000"),
        ("files", {}, "HTTP 404"),
        ("content_type", "text/html", "web page"),
    ],
)
def test_wrong_content_fails_without_retry(server, download, tmp_path, attribute, value, message):
    setattr(server, attribute, value)
    with pytest.raises(DownloadError, match=message):
        download()
    assert (server.offsets, list(tmp_path.iterdir())) == ([0], [])


def test_progress_is_logged_without_terminal(download, monkeypatch, capsys):
    monkeypatch.setattr(http_transfer, "_LOG_INTERVAL_SECONDS", 0)
    download()
    assert "Downloading file at 0.0 of 0.0 MB (100%)" in capsys.readouterr().err


def test_ctrl_c_exits_during_stall_and_keeps_received_bytes(server, download, tmp_path):
    server.failures = [("stall", 5000)]
    script = f"""
import pathlib, signal
from qcnn_jax.data.sources import http_transfer
signal.signal(signal.SIGINT, signal.default_int_handler)
http_transfer._TIMEOUT_SECONDS, http_transfer._LOG_INTERVAL_SECONDS = 600, 0
path = pathlib.Path({str(tmp_path / "file")!r})
http_transfer.download_file("{server.url}file", path, size={len(CONTENT)}, sha256="{SHA256}")
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any("(25%)" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    download()
    assert server.offsets == [0, 5000]
