import io
import logging
import sys

import pytest

from engine.datafiles.progress import progress, with_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_both_kinds_of_progress_draw_a_bar_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with progress("Capturing graphs", 3) as advance:
        advance()
    assert list(with_progress("ab", done=5, total=7)) == ["a", "b"]
    assert all(text in screen.getvalue() for text in ("Capturing graphs", "1/3", "7/7", "requests"))


@pytest.mark.parametrize("stderr", [io.StringIO(), None], ids=["redirected", "closed"])
def test_a_task_logs_its_start_and_end_without_a_terminal(stderr, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", stderr)
    with caplog.at_level(logging.INFO, "engine"), progress("Capturing graphs", 3) as advance:
        advance()
    assert caplog.messages[0] == "Capturing graphs..."
    assert caplog.messages[1].startswith("Capturing graphs took ")
