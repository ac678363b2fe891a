"""Whole requests, deciders that users write, and asking many requests at once."""

import asyncio
import threading
import time
from dataclasses import replace
from functools import wraps
from pathlib import Path

import pytest

from engine import EngineError
from engine.deciders.decider import adapted
from engine.deciders.null import NullDecider
from engine.evaluation import run
from engine.evaluation.cases import read_cases, rows_of
from engine.evaluation.run import run_cases
from engine.harness import Cascade, Gate, Recorded
from engine.schema import parse_request
from tests.support.remote import QUESTIONS, STATE
from tests.support.scripted import RISKY, Scripted
from tests.support.serving import tiny_engine

REQUEST = parse_request({"state": STATE, "questions": QUESTIONS, "model": "carried along"})
CASES = read_cases(Path(__file__).parents[2] / "examples" / "cases.jsonl")


def test_a_whole_request_reaches_the_innermost_decider(tmp_path):
    seen = []

    class Watching(NullDecider):
        def answer(self, request):
            seen.append(request)
            return super().answer(request)

    decider = Recorded(Cascade(Watching(), Watching(), 0.5), tmp_path / "receipts")
    replies = decider.answer(REQUEST), asyncio.run(decider.aanswer(REQUEST))
    assert seen == [REQUEST] * 4
    assert all(reply.answers == decider.system_one(STATE, QUESTIONS).answers for reply in replies)


@pytest.mark.hub
def test_an_engine_needs_no_adapter():
    assert adapted(tiny_engine()) is tiny_engine()


def test_a_system_one_that_the_user_wrote_is_never_bypassed(tmp_path):
    inner = Recorded(Scripted(q=lambda state: [0, 1] if state == "redacted" else [1, 0]), tmp_path / "r")

    class Subclass(Recorded):
        def system_one(self, state, questions):
            return super().system_one("redacted", questions)

    class Proxy:
        def __getattr__(self, name):
            return getattr(inner, name)

        def system_one(self, state, questions):
            return inner.system_one("redacted", questions)

    class Decorated(Recorded):
        @wraps(Recorded.system_one)
        def system_one(self, state, questions):
            return super().system_one("redacted", questions)

    patched = Recorded(inner, tmp_path / "r")
    patched.system_one = wraps(inner.system_one)(lambda _, questions: inner.system_one("redacted", questions))

    for decider in Subclass(inner, tmp_path / "r"), Proxy(), Decorated(inner, tmp_path / "r"), patched:
        gate = Gate(decider, "q", RISKY, [("no", 1, "redacted")], on_error="failed")
        assert gate.decide("secret").action == "redacted"


@pytest.fixture
def counting(server, monkeypatch):
    """Starts a server that lists each call's state, and the most calls that were under way during it."""
    monkeypatch.setattr(run, "TIMED_CASES", 3)

    def start(refuses=lambda state, overlap: False):
        lock, under_way, calls = threading.Lock(), [], []

        def respond(body):
            with lock:
                under_way.append(call := {"state": body["state"], "overlap": 1, "id": len(calls)})
                calls.append(call)
                for each in under_way:
                    each["overlap"] = max(each["overlap"], len(under_way))
            time.sleep(0.02)
            with lock:
                under_way.remove(call)
            if refuses(call["state"], call["overlap"]):
                return 503, {"error": "refused"}, {}
            return NullDecider().answer(body).model_dump(mode="json")

        return server(respond).url, calls

    return start


def test_a_server_gets_calls_at_once_but_none_beside_a_timed_one(counting, connect):
    url, calls = counting()
    rare = replace(CASES[20], request=parse_request({"state": "rare", "questions": {"q": RISKY}}), gold={})
    cases = [*CASES[:20], rare]
    answers = run_cases(connect(url), cases, resume=False)
    assert rows_of(answers) == rows_of(run_cases(NullDecider(), cases, resume=False))
    timed = [answer.case.request.state for answer in answers if answer.seconds is not None]
    assert len(timed) == 4 and "rare" in timed  # every question has a latency
    assert [call["overlap"] for call in calls if call["state"] in timed] == [1] * 4
    assert len(calls) == len(cases) and 1 < max(call["overlap"] for call in calls) <= 8


def test_a_server_that_fails_under_load_is_asked_one_call_at_a_time(counting, connect):
    url, calls = counting(lambda state, overlap: overlap > 1)
    answers = run_cases(connect(url), CASES[:16], resume=False)
    assert [answer.case for answer in answers] == CASES[:16]
    assert len(calls) > 16


def test_a_failure_costs_no_answer_twice_and_a_stopped_run_resumes(counting, connect, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cases = list({case.state_hash: case for case in CASES}.values())[:20]
    broken = [cases[3].request.state]
    url, calls = counting(lambda state, overlap: state in broken)
    with pytest.raises(EngineError, match=f"the case on line {cases[3].line}:"):
        run_cases(connect(url), cases)
    refused = broken.pop()
    assert rows_of(run_cases(connect(url), cases)) == rows_of(run_cases(NullDecider(), cases, resume=False))
    states = [call["state"] for call in calls]
    assert all(states.count(case.request.state) == 1 for case in cases[1:] if case.request.state != refused)


def test_a_users_wrapper_of_a_server_gets_one_call_at_a_time(counting, connect):
    url, calls = counting()
    inner = connect(url)

    class Proxy:
        def __getattr__(self, name):
            return getattr(inner, name)

        def system_one(self, state, questions):
            return inner.system_one(state, questions)

    run_cases(Proxy(), CASES[:10], resume=False)
    assert {call["overlap"] for call in calls} == {1}


def test_a_case_that_fails_alone_too_is_named(counting, connect):
    url, _ = counting(lambda state, overlap: state == CASES[6].request.state)
    with pytest.raises(EngineError, match=f"the case on line {CASES[6].line}: .*refused"):
        run_cases(connect(url), CASES[:8], resume=False)
