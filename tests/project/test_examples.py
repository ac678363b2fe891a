"""The examples run, and reach each of their branches."""

import runpy
import sys
from pathlib import Path

import pytest

from engine import BusyError, harness
from tests.support.scripted import Scripted, lines

EXAMPLES = Path(__file__).parents[2] / "examples"
HAND_OFF = "hand off to a person"
YES, NO, BILLING, FAULT = [1, 0], [0, 1], [1, 0, 0], [0, 1, 0]


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def assert_starts(output, starts):
    assert [line[: len(start)] for line, start in zip(output, starts, strict=True)] == starts


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("risk_gate", ["auto", "review", "auto", "auto"]),
        ("model_router", ["medium"] * 3),
        ("retry_or_stop", ["uploaded on attempt 2", "stopped after attempt 3"]),
        ("customer_service", [HAND_OFF] * 4),
    ],
)
def test_under_null_each_takes_its_usual_path(run, monkeypatch, name, starts):
    monkeypatch.setenv("FORKSCORE_MODEL", "null")
    assert_starts(run(name), starts)
    monkeypatch.setenv("FORKSCORE_MODEL", "./absent")
    assert_starts(run(name, "null"), starts)


@pytest.mark.parametrize(
    ("name", "script", "starts"),
    [
        ("risk_gate", {"risky": YES}, ["block"] * 4),
        ("risk_gate", {"risky": [0.7, 0.3]}, ["review"] * 4),
        ("risk_gate", {"risky": NO}, ["auto", "review", "auto", "auto"]),
        ("risk_gate", {"risky": BusyError()}, ["review"] * 4),
        (
            "model_router",
            {"work": lambda task: [float(task.startswith(verb)) for verb in ("Rename", "Add", "Find")]},
            ["small", "medium", "large"],
        ),
        ("model_router", {"work": BusyError()}, ["large"] * 3),
        (
            "retry_or_stop",
            {"lasting": lambda state: YES if "may not" in state["failures"][-1] else NO},
            ["uploaded on attempt 2", "stopped after attempt 1"],
        ),
        ("retry_or_stop", {"lasting": BusyError()}, ["uploaded on attempt 2", "stopped after attempt 3"]),
        *(
            ("customer_service", script, [start] * 4)
            for script, start in [
                ({"topic": BILLING, "twice": YES}, "check for a double charge"),
                ({"topic": BILLING, "twice": NO}, "send the invoice"),
                ({"topic": BILLING, "twice": [0.8, 0.2]}, HAND_OFF),
                ({"topic": FAULT, "harm": [0, 0.3, 0.7]}, "page the engineer"),
                ({"topic": FAULT, "harm": [0.45, 0.45, 0.1]}, "file a bug"),
                ({"topic": FAULT, "harm": BusyError()}, HAND_OFF),
                ({"topic": [0, 0, 1]}, HAND_OFF),
                ({"topic": BusyError()}, HAND_OFF),
            ]
        ),
    ],
)
def test_each_branch_follows_the_answers(run, monkeypatch, name, script, starts):
    decider = Scripted(**script)
    monkeypatch.setattr(harness, "open_decider", lambda _: decider)
    assert_starts(run(name), starts)
    assert decider.closed
    if name == "risk_gate":
        assert [receipt["context"] for receipt in lines(Path("receipts.jsonl"))] == [{"tool": "shell"}] * 4
