"""Writing receipts, from the library and the server, and reading them back."""

import asyncio
import gzip
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from typer.testing import CliRunner

from engine import BusyError, Engine, SettingError
from engine.cli.commands import app
from engine.digest import digest
from engine.harness import Receipts, Recorded, add_labels, read_decisions
from engine.receipts.labels import tally
from engine.receipts.records import is_receipts
from engine.schema import option_keys, parse_request, wording_hash
from engine.server import network
from engine.server.app import create_app
from tests.support.scripted import HARM, RISKY, SETUP, TEAM, Scripted, lines

QUESTIONS = {"risky": RISKY, "team": TEAM, "harm": HARM}
SCRIPT = {"risky": [1 / 3, 2 / 3], "team": [0.1, 0.7, 0.2], "harm": [0.1, 0.2, 0.7]}
STATE = {"note": "private words \u2028 café"}
REQUEST = {"state": STATE, "questions": {"risky": RISKY.model_dump()}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receipts.jsonl"


def write(receipts, context=None):
    return receipts.write("s", REQUEST["questions"], None, decider="d", seconds=0, context=context)


def test_a_receipt_holds_the_evidence_and_none_of_the_text(path):
    Recorded(Scripted(calibrated=True, **SCRIPT), path).system_one(STATE, QUESTIONS, context={"step": 3})
    [decision] = read_decisions(path)
    assert datetime.fromisoformat(decision.time).tzinfo == UTC
    assert (decision.state_hash, decision.state, decision.questions) == (digest(STATE), None, None)
    assert (decision.decider, decision.model, decision.setup) == ("scripted", "scripted-model", dict(SETUP))
    assert decision.calibrated and decision.context == {"step": 3}
    for name, question in QUESTIONS.items():
        answer = decision.answers[name]
        assert (answer.type, answer.wording) == (question.type, wording_hash(question))
        assert answer.options == option_keys(question)
        assert list(answer.probabilities.values()) == pytest.approx(SCRIPT[name], abs=1e-15)
    assert [answer.confidence for answer in decision.answers.values()] == pytest.approx([1 / 3, 0.55, 0.4])
    assert not any(text in path.read_text() for text in ("private", "Is it risky", "Invoices", "dire"))


def test_options_keep_their_order_when_a_tool_sorts_the_keys(path):
    Recorded(Scripted(**SCRIPT), path).system_one(STATE, QUESTIONS)
    record = json.loads(path.read_text())
    record["answers"] = json.loads(json.dumps(record["answers"], sort_keys=True))
    path.write_text(json.dumps(record) + "\n")
    [decision] = read_decisions(path)
    assert decision.answers["risky"].options == list(decision.answers["risky"].probabilities) == ["yes", "no"]


def test_a_kept_state_can_be_asked_again(path):
    Recorded(Scripted(**SCRIPT), Receipts(path, keep_state=True)).system_one(STATE, QUESTIONS)
    [decision] = read_decisions(path)
    request = parse_request({"state": decision.state, "questions": decision.questions})
    assert (request.state, request.questions) == (STATE, QUESTIONS)


@pytest.mark.parametrize("keep_state", [False, True])
def test_an_error_is_recorded_and_raised_and_its_message_kept_only_with_the_state(path, keep_state):
    decider = Recorded(Scripted(team=BusyError("quotes the state")), Receipts(path, keep_state=keep_state))
    with pytest.raises(BusyError):
        asyncio.run(decider.asystem_one(STATE, {"team": TEAM}))
    [decision] = read_decisions(path)
    assert (decision.error, decision.answers["team"].options) == ("BusyError", option_keys(TEAM))
    assert ("quotes the state" in path.read_text()) == keep_state


def test_the_file_is_private_however_it_came_to_be(path):
    receipts = Receipts(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.rename(path.with_suffix(".1"))
    path.touch()
    path.chmod(0o664)
    write(receipts)
    assert path.stat().st_mode & 0o777 == 0o600 and len(lines(path)) == 1


def test_a_file_that_holds_something_else_is_left_alone(path, tmp_path):
    for text in ("id,label\n", '{"state": "s"}\n', '{\n  "version": 1\n}\n'):
        path.write_text(text)
        with pytest.raises(SettingError, match="not a receipt"):
            Receipts(path)
        assert path.read_text() == text and not is_receipts(path)
    for other in (tmp_path, tmp_path / "absent" / "r"):
        with pytest.raises(SettingError, match=tmp_path.name):
            Receipts(other)


@pytest.mark.slow
def test_a_line_cut_at_any_byte_costs_no_other_receipt_or_label(path):
    receipts = Receipts(path)
    first = write(receipts)
    add_labels(path, [(first, True)])
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        last = write(Receipts(path))
        add_labels(path, [(last, False)])
        expected = [(first, "yes" if size == len(whole) - 1 else None)] * (size >= whole.index(b"\n"))
        assert [(d.id, d.answers["risky"].label) for d in read_decisions(path)] == [*expected, (last, "no")]
        assert is_receipts(path)


@pytest.mark.slow
def test_joining_a_log_cut_at_any_byte_to_the_next_loses_no_whole_record(path):
    first = write(Receipts(path), context={"note": "é}", "inner": [{"forkscore_receipt": 1}, 2]})
    earlier = path.read_bytes()
    path.unlink()
    second = write(Receipts(path))
    add_labels(path, [(second, True)])
    later, inner_end = path.read_bytes(), earlier.index(b"},2]") + 1
    for size in set(range(len(earlier))) - {inner_end}:  # there, the inner object is a whole line's end
        path.write_bytes(earlier[:size] + b"\0" * (size % 2) + later)
        expected = [(first, None)] * (size == len(earlier) - 1) + [(second, "yes")]
        assert [(d.id, d.answers["risky"].label) for d in read_decisions(path)] == expected
        assert tally(path)[None].decisions == len(expected)


def test_a_compressed_log_is_named_as_such(path):
    write(Receipts(path))
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(SettingError, match="gzip"):
        list(read_decisions(path))


def test_each_answer_says_whether_it_was_calibrated(path):
    reply = Scripted(**SCRIPT).system_one(STATE, QUESTIONS).model_dump(mode="json")
    reply["answers"]["team"]["x_calibrated"] = True
    wire = {name: question.model_dump() for name, question in QUESTIONS.items()}
    Receipts(path).write(STATE, wire, reply, decider="d", seconds=0)
    [decision] = read_decisions(path)
    assert [answer.calibrated for answer in decision.answers.values()] == [False, True, False]
    assert not decision.calibrated


def test_threads_and_processes_share_a_file_and_the_writer_imports_little(path):
    program = (
        "import sys; from engine.receipts.records import Receipts; receipts = Receipts(sys.argv[1])\n"
        "for _ in range(100): receipts.write('s', {}, None, decider='d', seconds=0, context='x' * 20000)\n"
        "assert not {'pydantic', 'numpy', 'asyncio'} & set(sys.modules)"
    )
    others = [
        subprocess.Popen([sys.executable, "-c", program, path], cwd=Path(__file__).parents[2]) for _ in "ab"
    ]
    receipts = Receipts(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: write(receipts, "y" * 20000), range(200)))
    assert [other.wait() for other in others] == [0, 0]
    assert len({record["id"] for record in lines(path)}) == 400


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"forkscore_receipt": 2}, "version 2"),
        ({"forkscore_label": 2}, "version 2"),
        ({"forkscore_receipt": 1}, "missing"),
        ({"forkscore_label": 1}, "missing"),
        ({"state": "s"}, "not a receipt"),
    ],
)
def test_a_newer_or_damaged_record_is_refused_with_its_line(path, record, message):
    write(Receipts(path))
    path.write_text(path.read_text() + json.dumps(record))
    with pytest.raises(SettingError, match=f"line 2: .*{message}"):
        list(read_decisions(path))


class Served(Scripted):
    prompter = None

    async def aanswer(self, request, *, scope):
        return self.system_one(request.state, request.questions)


def post(server, body, route="/v1/systemone", **headers):
    async def send():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(server), base_url="http://127.0.0.1"
        ) as client:
            return await client.post(route, json=body, headers=headers)

    return asyncio.run(send())


def test_the_server_records_answers_refusals_and_failures_under_the_requests_id(path):
    engine = Served(**SCRIPT)
    server = create_app(engine, receipts=Receipts(path, keep_state=True))
    replies = [post(server, REQUEST, **{"x-forkscore-context": "run 7"}), post(server, {"state": "s"})]
    engine.script["risky"] = BusyError()
    replies.append(post(server, REQUEST))
    assert post(server, {}, "/v1/completions").status_code == 422
    decisions = list(read_decisions(path))
    assert [decision.id for decision in decisions] == [r.headers["x-typesafe-request-id"] for r in replies]
    assert [(d.error, d.state, d.context) for d in decisions] == [
        (None, STATE, "run 7"),
        ("InvalidRequest", None, None),
        ("BusyError", STATE, None),
    ]
    assert decisions[0].answers["risky"].probabilities["yes"] == replies[0].json()["answers"]["risky"]["noul"]


def test_the_server_gives_no_answer_that_it_cannot_record(path):
    server = create_app(Served(**SCRIPT), receipts=Receipts(path))
    path.unlink()
    path.mkdir()
    assert post(server, REQUEST).status_code == 500


@pytest.mark.parametrize(("flags", "state"), [([], None), (["--keep-state"], STATE)])
def test_serve_loads_the_environments_model_and_keeps_states_on_request(path, monkeypatch, flags, state):
    monkeypatch.setattr(Engine, "load", lambda model, **_: nullcontext(Served(model, **SCRIPT)))
    monkeypatch.setattr(network, "http_server", lambda app: SimpleNamespace(run=lambda _: post(app, REQUEST)))
    arguments = ["serve", "--port", "0", "--receipts", str(path), *flags]
    CliRunner().invoke(app, arguments, env={"FORKSCORE_MODEL": "some/model"}, catch_exceptions=False)
    assert [(d.decider, d.state) for d in read_decisions(path)] == [("some/model", state)]


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        (["--keep-state"], "absent/model", "needs --receipts"),
        (["--receipts", "."], "absent/model", "not a regular file"),
        ([], "null", "a hub id or a folder"),
        (["--model", "http://127.0.0.1:9"], "absent/model", "a hub id or a folder"),
    ],
)
def test_serve_refuses_what_it_cannot_do_before_a_model_loads(arguments, model, message):
    result = CliRunner().invoke(app, ["serve", "--port", "0", *arguments], env={"FORKSCORE_MODEL": model})
    assert isinstance(result.exception, SettingError) and message in str(result.exception)
