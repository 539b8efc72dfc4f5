"""The progress display, on a terminal and in a log."""

import io
import sys
import time

import pytest

from neurodl.runtime.reporting import progress
from neurodl.runtime.reporting.progress import Progress


class FakeStream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_task_shows_its_count(monkeypatch, is_terminal):
    stream = FakeStream(is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.05)
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0.05)
    monkeypatch.setenv("TERM", "xterm")
    with Progress(quiet=False).track_task("[bold]sorting", 1200) as advance:
        advance(7)
        for _ in range(2000):
            if "7 of 1,200" in stream.getvalue():
                break
            time.sleep(0.01)
    assert "[bold]sorting" in stream.getvalue() and "7 of 1,200" in stream.getvalue()
    assert ("\x1b" in stream.getvalue()) == is_terminal


def test_short_and_quiet_tasks_show_nothing(monkeypatch, capsys):
    with Progress(quiet=False).track_task("short"):
        pass
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)
    with Progress(quiet=True).track_task("quiet"):
        time.sleep(0.3)
    assert capsys.readouterr().err == ""
