"""Gates and cascades."""

import asyncio
import math
import random
import time

import pytest

from engine import BusyError, Choice, RequestError, SettingError
from engine.harness import Calibration, Cascade, Gate, Recorded, open_decider, read_decisions
from engine.readout.calibration import Entry
from engine.schema import option_keys, wording_hash
from tests.support.scripted import HARM, RISKY, SETUP, TEAM, Hanging, Scripted, lines

TABLE = [("yes", 0.9, "block"), ("yes", 0.6, "review"), ("no", 0.75, "auto")]


@pytest.fixture(params=["sync", "async"])
def awaited(request):
    return request.param == "async"


@pytest.fixture
def decide(awaited):
    return lambda gate, state="rm -rf": asyncio.run(gate.adecide(state)) if awaited else gate.decide(state)


@pytest.fixture
def ask(awaited):
    return lambda decider, questions: (
        asyncio.run(decider.asystem_one("s", questions)) if awaited else decider.system_one("s", questions)
    )


def gate_of(decider, table=TABLE, question=RISKY, **settings):
    return Gate(decider, "q", question, table, **{"on_error": "escalate"} | settings)


def calibration_of(question, threshold, temperature=1):
    entry = Entry(id="q", temperature=temperature, threshold=threshold)
    return Calibration(setup=SETUP, questions={wording_hash(question): entry})


@pytest.mark.parametrize("deadline", [None, 60])
@pytest.mark.parametrize(
    ("yes", "action", "threshold"),
    [
        (0.9, "block", 0.9),
        (math.nextafter(0.9, 0), "review", 0.6),
        (0.59, None, 0.6),
        (0.26, None, 0.75),
        (0.25, "auto", 0.75),
    ],
)
def test_the_first_row_met_acts_and_the_receipt_says_so(decide, tmp_path, deadline, yes, action, threshold):
    verdict = decide(gate_of(Scripted(q=[yes, 1 - yes]), deadline=deadline, receipts=tmp_path / "r"))
    [receipt] = read_decisions(tmp_path / "r")
    assert (verdict.action, verdict.branch) == (action, "act" if action else "abstain")
    assert (receipt.id, receipt.gate, receipt.action) == (verdict.receipt, "q", action)
    assert receipt.branch == verdict.branch
    assert verdict.threshold == receipt.answers["q"].threshold == threshold
    assert verdict.probabilities == receipt.answers["q"].probabilities == {"yes": yes, "no": 1 - yes}


def test_a_row_may_add_up_options_or_act_on_an_unlikely_one():
    assert gate_of(Scripted(q=[0.25, 0.5, 0.25]), [((1, 2), 0.75, "page")], HARM).decide("s").action == "page"
    assert gate_of(Scripted(q=[0.25, 0.5, 0.25]), [(1, 0.75, "page")], HARM).decide("s").action is None
    for yes in (0.2, 0.5):  # a real model's tie is an answer like any other
        assert gate_of(Scripted(q=[yes, 1 - yes]), [("yes", 0.2, "block")]).decide("s").action == "block"


def test_under_null_a_gate_never_acts(decide):
    rng, null = random.Random(0), open_decider("null")
    for _ in range(40):
        question = rng.choice([RISKY, TEAM, HARM, Choice(criteria={"only": None})])
        table = [(rng.choice(option_keys(question)), rng.choice([0, 0.5, 1, rng.random()]), "act")]
        decider = rng.choice([null, Cascade(null, null, 0)])
        verdict = decide(gate_of(decider, table, question))
        assert (verdict.action, verdict.branch) == (None, "abstain")
    assert decide(gate_of(null), state=object()).action is None


def test_a_deny_only_gate_abstains_in_place_of_any_other_action():
    decider = Scripted(q=lambda state: state)
    gate = gate_of(decider, on_error="review", deny_only=["block", "review"])
    assert [gate.decide([yes, 1 - yes]).action for yes in (1, 0.7, 0.5, 0)] == ["block", "review", None, None]


@pytest.mark.parametrize(
    ("answer", "state", "error"),
    [
        (BusyError("secret"), "s", "BusyError"),
        (TimeoutError(), "s", "TimeoutError"),
        ([math.nan, math.nan], "s", "NumericalError"),
        ([1.5, -0.5], "s", "NumericalError"),
        ([0, 1], {"when": object()}, "InvalidRequest"),
    ],
)
def test_an_error_takes_the_stated_action(decide, tmp_path, caplog, answer, state, error):
    verdict = decide(gate_of(Scripted(q=answer), deadline=60, receipts=tmp_path / "r"), state)
    [receipt] = read_decisions(tmp_path / "r")
    assert (verdict.action, verdict.branch, type(verdict.error).__name__) == ("escalate", "error", error)
    assert (receipt.action, receipt.branch, receipt.error) == ("escalate", "error", error)
    assert receipt.answers["q"].probabilities is None
    assert error in caplog.text and "secret" not in caplog.text + (tmp_path / "r").read_text()


def test_a_missed_deadline_is_an_error_and_cancels_the_work(decide):
    decider = Hanging()
    verdict = decide(gate_of(decider, deadline=0.2))
    assert verdict.action == "escalate" and isinstance(verdict.error, TimeoutError)
    assert decider.cancelled.wait(60)


def test_work_that_another_party_cancels_is_an_error():
    assert gate_of(Scripted(q=asyncio.CancelledError()), deadline=60).decide("s").action == "escalate"


def test_a_late_answer_from_a_decider_that_blocks_is_not_used(decide):
    decider = Scripted(q=lambda _: time.sleep(0.3) or [0, 1])
    assert decide(gate_of(decider, deadline=0.01)).action == "escalate"


def test_a_caller_that_is_cancelled_leaves_a_receipt_and_takes_no_action(tmp_path):
    gate = gate_of(Hanging(), receipts=tmp_path / "r")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(gate.adecide("s"), 0.05))
    [receipt] = lines(tmp_path / "r")
    assert (receipt["error"], receipt["action"]) == ("CancelledError", None)


@pytest.mark.parametrize("context", [{"loss": math.nan}, {(1, 2): "cell"}])
def test_a_context_that_is_not_json_costs_neither_the_action_nor_the_receipt(tmp_path, context):
    verdict = gate_of(Scripted(q=[1, 0]), receipts=tmp_path / "r").decide("s", context)
    [receipt] = read_decisions(tmp_path / "r")
    assert (verdict.action, receipt.action, receipt.context) == ("block", "block", str(context))


def test_a_receipt_that_cannot_be_written_is_an_error(decide, tmp_path):
    gate = gate_of(Scripted(q=[0, 1]), receipts=tmp_path / "r")
    (tmp_path / "r").unlink()
    (tmp_path / "r").mkdir()
    verdict = decide(gate)
    assert (verdict.action, verdict.receipt) == ("escalate", None) and isinstance(verdict.error, OSError)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decider": "null"}, "open_decider"),
        ({"question": {"type": "noul"}}, "needs instructions"),
        ({"table": []}, "no rows"),
        ({"table": {"yes": "block"}}, "option, threshold, action"),
        ({"table": [("true", 0.9, "block")]}, "yes, no"),
        ({"table": [((), 0.9, "block")]}, "not an option"),
        ({"table": [("yes", 0.9, None)]}, "name of an action"),
        ({"table": [TABLE[1], TABLE[0]]}, "never reached"),
        *(({"table": [("yes", bad, "block")]}, "0 to 1") for bad in (90, -0.1, math.nan, "0.9", True, None)),
        ({"table": [("yes", calibration_of(RISKY, None), "block")]}, "no threshold"),
        ({"table": [("yes", calibration_of(TEAM, 0.9), "block")]}, "no threshold"),
        ({"table": [(("yes", "no"), calibration_of(RISKY, 0.9), "block")]}, "one option"),
        ({"on_error": None}, "on_error"),
        *(({"deadline": bad}, "deadline") for bad in (0, -1, math.nan, math.inf, "3")),
        *(({"deny_only": bad}, "must list") for bad in (True, "block", [], ["escalate"])),
        ({"deny_only": ["block", "reveiw", "escalate"]}, "reveiw"),
        ({"deny_only": ["block"], "on_error": "auto"}, "cannot take 'auto'"),
    ],
)
def test_an_invalid_setting_is_reported(settings, message):
    with pytest.raises(SettingError, match=message):
        gate_of(**{"decider": Scripted()} | settings)


def test_a_calibrated_threshold_is_on_the_top_answer():
    fitted = calibration_of(TEAM, 0.4)
    gate = gate_of(Scripted(calibration=fitted, q=lambda state: state), [("support", fitted, "route")], TEAM)
    states = ([0.3, 0.4, 0.3], [0.31, 0.39, 0.3], [0.55, 0.45, 0])
    assert [gate.decide(state).action for state in states] == ["route", None, None]


@pytest.mark.parametrize(
    "source",
    [
        {},
        {"calibrated": True},
        {"calibration": calibration_of(RISKY, 0.8, temperature=2)},
        {"calibration": calibration_of(RISKY, 0.8), "setup": None},
        {"calibration": calibration_of(RISKY, 0.8), "setup": SETUP.model_copy(update={"prompt": "p2"})},
    ],
)
def test_a_calibrated_threshold_refuses_other_probabilities(source):
    decider, calibration = Scripted(q=[0, 1], **source), calibration_of(RISKY, 0.8)
    verdict = gate_of(decider, [("no", calibration, "auto")]).decide("s")
    assert verdict.action == "escalate" and isinstance(verdict.error, SettingError)
    with pytest.raises(SettingError, match="calibration"):
        Cascade(decider, Scripted(), calibration).system_one("s", {"q": RISKY})


def test_a_cascade_sends_on_only_the_unsure_and_its_receipt_says_who_answered(ask, tmp_path):
    fitted = calibration_of(RISKY, 0.8)
    cheap = Scripted("cheap", calibration=fitted, team=[0.5, 0.3, 0.2], risky=[0.25, 0.75])
    strong = Scripted("strong", setup=None, team=[0, 0, 1])
    decider = Recorded(Cascade(cheap, strong, 0.75), tmp_path / "r")
    reply = ask(decider, {"team": TEAM, "risky": RISKY})
    assert strong.asked == [["team"]] and list(reply.answers) == ["team", "risky"]
    assert (reply.choices["team"].choice, reply.nouls["risky"].noul) == ("sales", 0.25)
    assert (reply.usage.input_tokens, reply.x_calibrated, reply.x_setup) == (20, False, None)
    assert [
        (*d.answers, d.decider, d.model, d.setup, d.calibration) for d in read_decisions(tmp_path / "r")
    ] == [
        ("team", "strong", "strong-model", None, None),
        ("risky", "cheap", "cheap-model", SETUP.model_dump(), fitted.digest),
    ]
    assert ask(decider, {"risky": RISKY}).model == "cheap-model" and len(strong.asked) == 1
    decider.close()
    assert cheap.closed and strong.closed


def test_cascades_nest_and_pass_on_what_null_or_a_calibration_cannot_vouch_for(ask):
    fitted = calibration_of(RISKY, 0.8)
    cheap = Scripted("cheap", calibration=fitted, risky=[0.9, 0.1], team=[1, 0, 0])
    inner = Cascade(cheap, Scripted("strong", team=[0, 1, 0]), fitted)
    reply = ask(Cascade(open_decider("null"), inner, 0), {"risky": RISKY, "team": TEAM})
    assert [source["decider"] for source in reply.x_sources.values()] == ["cheap", "strong"]


def test_a_cascade_says_of_each_answer_whether_it_was_calibrated(ask):
    fitted = calibration_of(RISKY, 0.8)
    cheap = Scripted("cheap", calibration=fitted, raw=True, risky=[0.9, 0.1], team=[0.9, 0.05, 0.05])
    strong = Scripted("strong", calibrated=True, team=[0, 1, 0])
    for threshold, flags in [(0.5, [True, False]), (fitted, [True, True])]:
        reply = ask(Cascade(cheap, strong, threshold), {"risky": RISKY, "team": TEAM})
        assert [answer.x_calibrated for answer in reply.answers.values()] == flags
        assert [source["calibrated"] for source in reply.x_sources.values()] == flags
        assert reply.x_calibrated == all(flags)


def test_a_cascade_hides_no_error(ask):
    with pytest.raises(RequestError):
        ask(Cascade(Scripted(q=[0.5, 0.5]), Scripted(q=RequestError()), 0.9), {"q": RISKY})
    with pytest.raises(SettingError):
        Cascade(Scripted(), Scripted(), 90)
