"""What a server's receipts hold of a request and of its key, and health when they cannot be stored."""

import errno
import json
import shutil
import threading

import pytest

from engine import BusyError
from engine.datafiles import log
from engine.harness import Receipts, read_decisions
from engine.schema import MAX_NAME_CHARS, parse_request
from engine.server import limits, recording
from engine.server.access import Access, key_hash
from tests.support.serving import PATIENCE, QUESTIONS, REQUEST, ROUTE, StandIn, refusal, serving

NOUL = QUESTIONS["leak"]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "receipts"


def choice(*options):
    return {"type": "choice", "criteria": dict.fromkeys(options)}


def many_names(questions):
    return dict.fromkeys(map(str, range(questions)), choice(*(f"{n:1000}" for n in range(200))))


@pytest.mark.parametrize(
    "questions",
    [{"x" * (MAX_NAME_CHARS + 1): NOUL}, {"q": choice("x" * (MAX_NAME_CHARS + 1))}, many_names(6)],
    ids=["id", "option", "together"],
)
def test_long_names_are_refused_and_not_stored(path, questions):
    with serving(StandIn(), receipts=Receipts(path, keep_state=True)) as client:
        assert refusal(client.post(ROUTE, json=REQUEST | {"questions": questions})) == (422, "too_long")
        assert path.stat().st_size < 1024
        assert client.post(ROUTE, json=REQUEST | {"questions": {"é" * MAX_NAME_CHARS: NOUL}}).is_success
    assert parse_request(REQUEST | {"questions": questions})  # stored receipts may hold such names


@pytest.mark.parametrize(
    ("change", "error", "omitted"),
    [
        ({"state": "x" * 2**20}, None, None),
        ({"state": "x" * 2**22}, None, ["state", "questions"]),
        ({}, BusyError(), None),
        ({"state": "x" * 2**20}, BusyError(), ["state", "questions", "message"]),
        ({"questions": many_names(1)}, BusyError(), ["state", "questions", "message", "answers"]),
    ],
)
def test_a_receipt_over_its_limit_says_what_it_left_out(path, change, error, omitted):
    context = b"\xe9" * limits.MAX_CONTEXT_BYTES
    with serving(StandIn(error), receipts=Receipts(path, keep_state=True)) as client:
        client.post(ROUTE, json=REQUEST | change, headers={"x-forkscore-context": context})
    assert json.loads(path.read_text()).get("omitted") == omitted
    assert path.stat().st_size < (limits.UNANSWERED_RECEIPT_BYTES if error else limits.ANSWERED_RECEIPT_BYTES)
    (decision,) = read_decisions(path)
    assert decision.state_hash and (decision.state is None) == bool(omitted)


def test_a_long_context_is_refused_and_not_stored(path):
    with serving(StandIn(), receipts=Receipts(path)) as client:
        headers = {"x-forkscore-context": "x" * (limits.MAX_CONTEXT_BYTES + 1)}
        assert refusal(client.post(ROUTE, json=REQUEST, headers=headers)) == (431, "api_usage_error")
    assert [(decision.error, decision.context) for decision in read_decisions(path)] == [("Refusal", None)]


@pytest.mark.parametrize("checked", [True, False])
def test_receipts_name_the_key_and_never_hold_it(path, caplog, checked):
    keys = ["secret-1", "secret-2", "odd:secret"]
    access = Access(("billing: secret-1", "secret-1", *keys[1:]) if checked else ())
    with serving(StandIn(), access, receipts=Receipts(path, keep_state=True)) as client:
        for key in keys:
            client.post(ROUTE, json=REQUEST, headers={"authorization": f"Bearer {key}"})
        for wrong in ("billing", "billing: secret-1") if checked else ():
            assert client.get("/v1/models", headers={"authorization": f"Bearer {wrong}"}).status_code == 401
    expected = ["billing", "scrypt:d44fd8f78e17", key_hash("odd:secret")] if checked else [None] * 3
    assert [decision.key for decision in read_decisions(path)] == expected
    assert "secret" not in path.read_text() + caplog.text + repr(access)


def test_health_fails_without_the_receipts_folder_and_recovers(path, caplog):
    with serving(StandIn(), receipts=Receipts(path)) as client:
        shutil.rmtree(path.parent)
        assert refusal(health := client.get("/health")) == (503, "unavailable")
        assert str(path) not in health.text
        assert {client.post(ROUTE, json=REQUEST).status_code for _ in range(5)} == {500}
        path.parent.mkdir()
        assert client.head("/health").status_code == client.post(ROUTE, json=REQUEST).status_code == 200
    assert [record.levelname for record in caplog.records] == ["ERROR", "WARNING"]


def test_liveness_needs_no_key_and_fails_only_for_what_a_restart_cures(path):
    with serving(engine := StandIn(), Access(("secret",)), receipts=Receipts(path)) as client:
        shutil.rmtree(path.parent)
        assert [client.get(route).status_code for route in ("/health", "/health/live")] == [503, 200]
        engine.unavailable = "The device failed."
        assert refusal(client.get("/health/live")) == (503, "unavailable")


def test_health_fails_on_a_full_disk_and_recovers_with_no_request(path, monkeypatch):
    def full(file, lines):
        if lines:
            raise OSError(errno.ENOSPC, "No space left on device")

    with serving(StandIn(), receipts=Receipts(path)) as client:
        client.post(ROUTE, json=REQUEST)
        stored = path.read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(log, "append", full)
            assert client.post(ROUTE, json=REQUEST).status_code == 500
            assert [client.get("/health").status_code for _ in range(2)] == [503, 503]
        assert client.get("/health").status_code == 200
    assert path.read_bytes() == stored


def test_health_fails_on_a_disk_that_hangs(path, monkeypatch):
    receipts, thawed = Receipts(path), threading.Event()
    monkeypatch.setattr(recording, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(log, "append", lambda *_: thawed.wait(PATIENCE))
    with serving(StandIn(), receipts=receipts) as client:
        status = client.get("/health").status_code
        thawed.set()
    assert status == 503
