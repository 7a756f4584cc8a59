"""A resumable, verified HTTP download of one file."""

import hashlib
import re
import time
from http import HTTPStatus
from pathlib import Path

import requests
import tenacity
import urllib3

from qcnn_jax.runtime.console import ProgressBar, log_info
from qcnn_jax.runtime.files import attach_path_to_os_error

_TIMEOUT_SECONDS = 20.0
_BACKOFF = tenacity.wait_exponential(max=30)
# Consecutive attempts without progress, before and after the host has sent any data.
_MAX_INITIAL_ATTEMPTS = 3
_MAX_ATTEMPTS = 8
_LOG_INTERVAL_SECONDS = 30.0
_CHUNK_BYTES = 2**18
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class DownloadError(Exception):
    """The host did not deliver the expected file."""


class _TransientError(DownloadError):
    """A failure that a later attempt may not have."""


def download_file(url: str, path: Path, *, size: int, sha256: str) -> None:
    """Downloads `url` to `path`, which appears only when complete and verified.

    Received bytes are appended to "<path>.partial", from which a later call resumes. The caller
    must prevent concurrent calls with the same `path`.
    """
    partial_path = path.with_name(f"{path.name}.partial")
    if path.exists():
        path.replace(partial_path)
    is_resumed = partial_path.exists() and partial_path.stat().st_size > 0
    with attach_path_to_os_error(partial_path):
        _Transfer(url, partial_path, size).run()
    with partial_path.open("rb") as file:
        actual_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if actual_sha256 == sha256:
        partial_path.replace(path)
        return
    partial_path.unlink()
    if not is_resumed:
        raise DownloadError(f"{url} has the wrong checksum, {actual_sha256}, instead of {sha256}")
    log_info(f"The resumed download of {url} has the wrong checksum. Starting again.")
    download_file(url, path, size=size, sha256=sha256)


class _Transfer:
    """Appends to a partial file until it has `size` bytes, over as many connections as needed."""

    def __init__(self, url: str, path: Path, size: int) -> None:
        self._url, self._path, self._size = url, path, size
        self._name = url.rpartition("/")[2]
        self._offset = path.stat().st_size if path.exists() else 0
        self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def run(self) -> None:
        initial_offset = self._offset
        if 0 < initial_offset < self._size:
            log_info(f"Resuming {self._format_progress()}")
        with ProgressBar(
            desc=self._name,
            initial=initial_offset,
            total=self._size,
            unit="B",
            unit_scale=True,
            leave=False,
        ) as bar:
            # Each connection that makes progress resets the attempt count and the backoff.
            while self._offset < self._size:
                has_data = self._offset > initial_offset
                retrying = tenacity.Retrying(
                    retry=tenacity.retry_if_exception_type(_TransientError),
                    stop=tenacity.stop_after_attempt(
                        _MAX_ATTEMPTS if has_data else _MAX_INITIAL_ATTEMPTS
                    ),
                    wait=_BACKOFF,
                    before_sleep=_log_retry,
                    reraise=True,
                )
                retrying(self._request_remainder, bar)

    def _request_remainder(self, bar: ProgressBar) -> None:
        """Makes one request. Raises `_TransientError` if the connection adds no bytes."""
        start, reason = self._offset, "the connection closed early"
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        try:
            with requests.get(
                self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                self._append_body(response, bar)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            reason = _describe_error(error)
        if self._offset == start:
            raise _TransientError(f"{self._url}: {reason}")
        if self._offset < self._size:
            log_info(f"Resuming {self._format_progress()}, after: {reason}")

    def _append_body(self, response: requests.Response, bar: ProgressBar) -> None:
        position = self._get_body_offset(response)
        # `read1` and flushing keep every received byte after a stall or a kill.
        with self._path.open("ab") as file:
            while position < self._size:
                count = min(_CHUNK_BYTES, self._size - position)
                if not (chunk := response.raw.read1(count, decode_content=False)):
                    break
                # A server that ignores Range resends bytes that the file already has.
                self._offset += file.write(chunk[self._offset - position :])
                file.flush()
                position += len(chunk)
                bar.update(self._offset - bar.n)
                if bar.disable and time.monotonic() >= self._next_log_time:
                    log_info(f"Downloading {self._format_progress()}")
                    self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def _get_body_offset(self, response: requests.Response) -> int:
        """Returns the file offset of the response's first byte, after validating its headers."""
        status, headers = response.status_code, response.headers
        if status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            is_transient = status in _TRANSIENT_STATUSES or status >= 500
            error_type = _TransientError if is_transient else DownloadError
            raise error_type(f"{self._url}: HTTP {status} {response.reason}")
        if headers.get("Content-Type", "").startswith("text/html"):
            raise DownloadError(f"{self._url} returned a web page, such as a proxy's login form")
        start, total = 0, headers.get("Content-Length", "*")
        if status == HTTPStatus.PARTIAL_CONTENT:
            match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
            if not match or int(match[1]) > self._offset:
                raise DownloadError(f"{self._url} returned another range than the requested one")
            start, total = int(match[1]), match[2]
        if total not in ("*", str(self._size)):
            raise DownloadError(f"{self._url} has {total} bytes instead of {self._size}")
        return start

    def _format_progress(self) -> str:
        megabytes = f"{self._offset / 1e6:,.1f} of {self._size / 1e6:,.1f} MB"
        return f"{self._name} at {megabytes} ({self._offset / self._size:.0%})"


def _describe_error(error: BaseException) -> str:
    """Returns the root cause, which requests and urllib3 wrap in several layers."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error) or type(error).__name__


def _log_retry(state: tenacity.RetryCallState) -> None:
    assert state.outcome
    log_info(f"{state.outcome.exception()}. Retrying in {state.upcoming_sleep:.0f} s.")
