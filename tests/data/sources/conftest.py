import http.server
import socket
import struct
import threading

import pytest
import tenacity

from qcnn_jax.data.sources import http_transfer


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, and applies the next of `server.failures` to each request.

    A failure is an HTTP status, or a pair of "close", "reset" or "stall" and a byte count.
    """

    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        server.offsets.append(start)
        failure = server.failures.pop(0) if server.failures else ("close", None)
        if isinstance(failure, int) or self.path[1:] not in server.files:
            self.send_error(failure if isinstance(failure, int) else 404)
            return
        content = body = server.files[self.path[1:]]
        if start and server.supports_range:
            body = content[start:]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", server.content_type)
        self.end_headers()
        action, byte_count = failure
        self.wfile.write(body[:byte_count])
        if action == "stall":
            server.is_stopped.wait()
        elif action == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """A loopback HTTP server, from which downloads retry without delay."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(http_transfer, "_BACKOFF", tenacity.wait_none())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        server.files, server.failures, server.offsets = {}, [], []
        server.supports_range, server.content_type = True, "application/octet-stream"
        server.is_stopped = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_stopped.set()
        server.shutdown()
