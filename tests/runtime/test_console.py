import errno
import io
import os
import sys

import pytest

from qcnn_jax.runtime.console import ProgressBar, log_info


class Terminal(io.StringIO):
    def isatty(self):
        return True


class FailingTerminal(Terminal):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def write(self, text):
        raise OSError(self.code, os.strerror(self.code))

    def flush(self):
        self.write("")


def create_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize(
    "stream",
    [None, create_closed_stream(), FailingTerminal(errno.EPIPE), FailingTerminal(errno.ENOSPC)],
    ids=["none", "closed", "broken_pipe", "full"],
)
def test_unwritable_stderr_is_ignored(capsys, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        items = []
        for item in ProgressBar(range(3), mininterval=0):
            log_info("message")
            items.append(item)
    assert items == [0, 1, 2]
    assert capsys.readouterr().out == ""


def test_message_clears_and_redraws_progress_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with ProgressBar(total=2, bar_format="bar"):
        log_info("message")
        assert terminal.getvalue() == "\rbar\r   \rmessage\n\rbar"
