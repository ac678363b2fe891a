"""Decide, label, calibrate, gate: the whole loop, on a real engine."""

import json
from contextlib import closing
from itertools import cycle

import pytest
from typer.testing import CliRunner

from engine import SettingError
from engine.cli.commands import app
from engine.harness import Calibration, Gate, open_decider, read_decisions
from tests.support.scripted import RISKY
from tests.support.serving import load_tiny, serving, tiny_engine, url


def forkscore(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def cases():
    """(state, is it risky). Random weights know nothing of risk, so the truth is made to follow them."""
    states = [f"run job {number}" for number in range(360)]
    ranked = sorted(states, key=lambda state: tiny_engine().system_one(state, {"q": RISKY}).nouls["q"].noul)
    return [(state, False) for state in ranked[:120]] + [(state, True) for state in ranked[-120:]]


@pytest.mark.hub
@pytest.mark.slow
def test_labelled_receipts_turn_an_unsure_gate_into_one_that_acts(tmp_path):
    receipts, outcomes, fitted = (tmp_path / name for name in ("r.jsonl", "outcomes.csv", "calibration.json"))

    def gate_of(engine, threshold):
        table = [("yes", threshold, "block"), ("no", threshold, "auto")]
        return Gate(engine, "risky", RISKY, table, on_error="review", receipts=receipts)

    seen = cases()
    unseen = seen[::6]
    del seen[::6]

    gate = gate_of(tiny_engine(), 0.9999)
    verdicts = [(gate.decide(state), risky) for state, risky in seen]
    assert {verdict.branch for verdict, _ in verdicts} == {"abstain"}

    outcomes.write_text("id,label\n" + "".join(f"{verdict.receipt},{risky}\n" for verdict, risky in verdicts))
    forkscore("label", receipts, "--from", outcomes)
    forkscore("calibrate", receipts, "--out", fitted)

    calibration = Calibration.load(fitted)
    refused = gate_of(tiny_engine(), calibration).decide("run job 0")
    assert refused.action == "review" and isinstance(refused.error, SettingError)
    with (
        load_tiny(calibration=fitted) as engine,
        serving(engine) as server,
        closing(open_decider(url(server))) as remote,
    ):
        gates = cycle([gate_of(engine, calibration), gate_of(remote, calibration)])
        fresh = [(risky, next(gates).decide(state).action) for state, risky in unseen]
    acted = {(risky, action) for risky, action in fresh if action}
    assert acted == {(True, "block"), (False, "auto")}

    *_, last = read_decisions(receipts)
    assert last.calibrated and last.calibration == calibration.digest
    assert last.answers["risky"].threshold == calibration.threshold(RISKY)
    [summary] = json.loads(forkscore("label", receipts, "--json"))
    assert (summary["decisions"], summary["labelled"], summary["errors"]) == (241, 200, 1)
    assert summary["acted"] == sum(action is not None for _, action in fresh) > 20
