"""forkscore batch: one line per row, whatever goes wrong on the way."""

import datetime
import json
import random
import subprocess
import sys
from contextlib import nullcontext
from itertools import count, islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scripted import SETUP, lines
from serving import QUESTIONS, load_tiny, serving, tiny_engine, tiny_folder, url
from typer.testing import CliRunner

from engine.batch.items import Item, read_items
from engine.batch.replies import origin_of, reply_lines
from engine.batch.run import run_batch
from engine.cli import app
from engine.errors import (
    BusyError,
    EngineError,
    ModelError,
    NumericalError,
    OutOfMemoryError,
    RequestError,
    SettingError,
    TooLongError,
    UnavailableError,
)
from engine.evaluation.cases import read_cases
from engine.schema import NoulAnswer, Response, Usage, parse_request

ASKED = parse_request({"state": "", "questions": QUESTIONS}).questions
TOO_LONG = "a b " * 4200


class Echo:
    """Answers the state "row 7" with 0.007. `fault` may raise for a state."""

    name = "echo"

    def __init__(self, fault=lambda state: None, **reply):
        self.fault, self.reply, self.states = fault, {"model": "echo", "x_setup": SETUP} | reply, []

    def system_one(self, state, questions):
        self.fault(state)
        number = int(state[4:]) if state.startswith("row ") else 0
        if number:
            self.states.append(state)
        answers = {name: NoulAnswer(noul=number / 1000) for name in questions}
        return Response(usage=Usage(input_tokens=1), answers=answers, **self.reply)


def write(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def numbered(folder, size=6):
    return write(folder / "in.jsonl", [{"id": n, "state": f"row {n}"} for n in range(1, size + 1)])


def run(source, decider=None, questions=ASKED, concurrency=3):
    out = source.with_name("out.jsonl")
    run_batch(source, out, questions, lambda: nullcontext(decider or Echo()), concurrency)
    return out


def command(*arguments):
    return CliRunner().invoke(app, ["batch", *map(str, arguments)], catch_exceptions=False)


def summary(out):
    return [
        (line["id"], line["error"]["error_type"] if "error" in line else line["answers"]["leak"]["noul"])
        for line in lines(out)
    ]


def refused(source, match, *arguments):
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    with pytest.raises(SettingError, match=match):
        run(source, *arguments)
    assert {path: path.read_bytes() for path in before} == before


def test_bad_lines_keep_their_place_and_their_id(tmp_path):
    rows = [
        {"id": 7, "state": "row 1"},
        "",
        '{"id": "torn", "sta',
        {"id": "stateless"},
        "[1]",
        '{"id": "twice", "state": "a", "state": "b"}',
        {"state": "row 2"},
        {"id": ["\ud800\u2028", 1.5], "state": "row 3"},
        '{"id": NaN, "state": "row 4"}',
    ]
    out, bad = run(write(tmp_path / "in.jsonl", rows)), "api_usage_error"
    ids = [7, None, "stateless", None, "twice", None, ["\ud800\u2028", 1.5], None]
    assert summary(out) == list(zip(ids, [0.001, bad, bad, bad, bad, 0.002, 0.003, 0.004], strict=True))
    error = {"error_type": bad, "message": "state: Field required"}
    assert lines(out)[2] == {"id": "stateless", "error": error, "line": 4}


def test_csv_rows_keep_their_ids(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text('Tickets\nState;ID\nrow 1;007\n\n;empty\n"a\nb";wide;extra\nrow 2;last\n')
    bad = "api_usage_error"
    assert summary(run(source)) == [("007", 0.001), ("empty", bad), ("wide", bad), ("last", 0.002)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", '{"id":"a","state":"row 1"}\n{"id":"b","state":"café"}\n{"id":"c","state":"row 2"}'),
        ("in.csv", 'id,state\na,row 1\nb,"café\nau lait"\nc,row 2'),
    ],
)
def test_a_row_that_is_not_utf8_fails_alone(tmp_path, name, text):
    (source := tmp_path / name).write_text(text, encoding="cp1252")
    assert summary(out := run(source)) == [("a", 0.001), ("b", "api_usage_error"), ("c", 0.002)]
    assert "UTF-8" in lines(out)[1]["error"]["message"]
    with pytest.raises(SettingError, match="UTF-8"):
        read_cases(source, write(tmp_path / "questions.json", [QUESTIONS]))


@pytest.mark.parametrize("size", [101, 102, 201, 202, 1000])
def test_an_oversize_line_fails_alone(tmp_path, monkeypatch, size):
    monkeypatch.setattr("engine.evaluation.rows.MAX_LINE_CHARS", 100)
    source = write(tmp_path / "in.jsonl", ["x" * (size - 1), {"id": 2, "state": "row 2"}, {"id": 3}])
    assert summary(out := run(source)) == [(None, "api_usage_error"), (2, 0.002), (3, "api_usage_error")]
    assert "at most 100 characters" in lines(out)[0]["error"]["message"]
    assert lines(out)[2]["line"] == 3


@pytest.mark.parametrize(
    ("match", "data", "questions"),
    [
        ("UTF-8", '{"state": "a"}\n{"state": "b"}\n'.encode("utf-16"), ASKED),
        ("one whole JSON object", b'[\n {\n  "state": "a"\n }\n]', ASKED),
        ("questions", b'{"state": "a"}\n', None),
    ],
)
def test_a_file_with_no_usable_row_is_refused(tmp_path, match, data, questions):
    (source := tmp_path / "in.jsonl").write_bytes(data)
    refused(source, f"no usable row. Line 1: .*{match}", None, questions)
    assert list(tmp_path.iterdir()) == [source]


def test_parquet_rows_cross_row_groups(tmp_path):
    states = [None if n == 300 else f"row {n}" for n in range(600)]
    table = pa.table({"ID": range(600), "text": states, "leak": [True] * 600})
    pq.write_table(table, source := tmp_path / "in.parquet", row_group_size=250)
    assert summary(run(source)) == [(n, "api_usage_error" if n == 300 else n / 1000) for n in range(600)]


def test_parquet_values_keep_their_types(tmp_path):
    day, chat = datetime.date(2026, 1, 2), [{"role": "user", "content": "Hi"}]
    columns = {
        "state.day": [day] * 2,
        "state.chat": [chat] * 2,
        "state.n": [0, 1],
        "state.raw": [b"a", b"\xff"],
    }
    pq.write_table(pa.table(columns | {"note": ["unread"] * 2}), source := tmp_path / "in.parquet")
    good, bad = read_items(source, ASKED)
    assert good.request.state == {"day": "2026-01-02", "chat": chat, "n": 0, "raw": "a"}
    assert isinstance(bad.request, RequestError)
    refused(source, "needs a questions file", None, None)
    source.write_text("id,state\n")
    refused(source, r"in\.parquet: .*[Pp]arquet")


def test_a_run_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    rows = [{"id": "a", "state": "row 1"}, {"id": "bad"}, {"id": "a", "state": "row 2"}]
    out = run(source := write(tmp_path / "in.jsonl", rows))
    whole, rng = out.read_bytes(), random.Random(0)
    ends = [at + 1 for at, byte in enumerate(whole) if byte == 10]
    for cut in {0, 1, *ends, *(end - 1 for end in ends), *rng.sample(range(len(whole)), 30)}:
        out.write_bytes(whole[:cut] + b"\0" * rng.choice([0, 9]) * (cut < len(whole)))
        run(source, decider := Echo())
        assert out.read_bytes() == whole
        assert sorted(decider.states) == ["row 1"] * (cut < ends[0]) + ["row 2"] * (cut < ends[2])


def test_a_killed_process_leaves_its_lines_and_no_lock(tmp_path):
    source, out = numbered(tmp_path, 50), tmp_path / "out.jsonl"
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    arguments = [source, "--out", out, "--questions", questions, "--model", "null"]
    script = (
        "import os, sys, engine.cli, engine.batch.output as o\n"
        "add = o.Tally.add\n"
        "o.Tally.add = lambda t, bad: os.kill(os.getpid(), 9) if t.rows == 19 else add(t, bad)\n"
        "import engine.batch.run; assert 'torch' not in sys.modules; engine.cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", script, "batch", *arguments]).returncode == -9
    assert len(lines(out)) == 20
    assert command(*arguments).stderr == f"Resuming: 20 of 50 rows are done.\n{out}: 50 answered, 0 failed.\n"
    assert summary(out) == [(n, 0.5) for n in range(1, 51)]


@pytest.mark.parametrize(
    ("match", "reply"),
    [
        ("model", {"x_setup": SETUP.model_copy(update={"revision": "r2"})}),
        ("precision", {"x_setup": SETUP.model_copy(update={"precision": "bfloat16"})}),
        ("prompt", {"x_setup": SETUP.model_copy(update={"prompt": "p2"})}),
        ("calibration", {"x_calibrated": True, "x_calibration": "c1"}),
        ("model", {"x_setup": None}),
    ],
)
def test_another_decider_is_refused(tmp_path, match, reply):
    out = run(source := numbered(tmp_path))
    refused(source, f"different {match}", Echo(**reply))
    out.write_bytes(out.read_bytes()[:-20])
    refused(source, f"different {match}", Echo(**reply))
    assert len(lines(run(source, Echo(model="the same weights, moved")))) == 6


def test_other_rows_or_questions_are_refused_until_the_output_is_deleted(tmp_path):
    out = run(source := numbered(tmp_path))
    reworded = {"leak": ASKED["leak"].model_copy(update={"instructions": "Wet?"})}
    refused(source, "different questions", None, reworded)
    source.write_text(source.read_text().replace("row 6", "row 9"))
    refused(source, "different input")
    out.unlink()
    assert summary(run(source))[-1] == (6, 0.009)


def test_files_of_others_are_left_alone(tmp_path):
    source, out, record = numbered(tmp_path), tmp_path / "out.jsonl", tmp_path / "out.jsonl.run"
    out.write_text("my notes")
    refused(source, "shows that batch wrote it")
    out.rename(record)
    refused(source, "in the way")
    record.write_text('{"forkscore_batch": 2}')
    refused(source, "version 2")
    record.unlink()
    own = run(source).read_text().splitlines(keepends=True)
    edits = [own[1:], own + own[-1:], [*own, "x"], [*own[:2], "note"], [own[0].replace("r1", "r2")]]
    for text in ("my notes", source.read_text(), *map("".join, edits)):
        out.write_text(text)
        refused(source, "not what batch wrote")


def test_a_second_run_on_the_same_output_is_refused(tmp_path):
    source, checked = numbered(tmp_path, 1), []
    out = run(source, Echo(lambda state: checked.append(refused(source, "another run"))))
    assert checked and summary(out) == [(1, 0.001)]


def test_an_input_that_changes_during_the_run_is_reported(tmp_path):
    source = numbered(tmp_path)
    with pytest.raises(SettingError, match="changed during the run"):
        run(source, Echo(lambda state: state == "row 6" and numbered(tmp_path, 7)))


@pytest.mark.parametrize("kind", [UnavailableError, BusyError, SettingError, ModelError, RequestError])
def test_a_decider_that_breaks_stops_the_run(tmp_path, kind):
    def fault(state):
        if len(decider.states) == 3:
            raise kind("broken")

    source, decider = numbered(tmp_path), Echo(fault)
    with pytest.raises(EngineError, match="broken\nStopped after 3 of 6 rows"):
        run(source, decider, concurrency=1)
    assert summary(run(source)) == [(n, n / 1000) for n in range(1, 7)]


def test_a_server_that_changes_its_model_stops_the_run(tmp_path):
    decider = Echo(lambda state: state == "row 4" and decider.reply.update(model="new"), x_setup=None)
    with pytest.raises(EngineError, match=r"different model \(echo, now new\)\nStopped after 3 "):
        run(numbered(tmp_path), decider, concurrency=1)


def test_a_row_is_blamed_only_if_it_fails_twice(tmp_path):
    faults = {"row 1": [ModelError], "row 2": [OutOfMemoryError] * 2, "row 3": [TooLongError]}

    def fault(state):
        if faults.get(state):
            raise faults[state].pop()("no")

    out = run(numbered(tmp_path, 4), Echo(fault))
    assert summary(out) == [(1, 0.001), (2, "out_of_memory"), (3, "max_tokens_exceeded"), (4, 0.004)]


def test_an_engine_answers_each_row_as_it_would_alone(tmp_path, monkeypatch):
    engine, rng = tiny_engine(), random.Random(1)
    states = [rng.choice([f"Tap {n} drips"] * 6 + [None, TOO_LONG, f"overflow {n}"]) for n in range(60)]
    respond = engine._respond

    def overflowing(call, logits):
        if call.request.state.startswith("overflow"):
            raise NumericalError("not finite")
        return respond(call, logits)

    monkeypatch.setattr(engine, "_respond", overflowing)
    source = write(tmp_path / "in.jsonl", [{"id": n, "state": state} for n, state in enumerate(states)])
    errors = {"": "api_usage_error", "a b": "max_tokens_exceeded", "ove": "server_error"}
    expected = [
        errors.get((state or "")[:3])
        or pytest.approx(engine.system_one(state, QUESTIONS).nouls["leak"].noul, abs=1e-5)
        for state in states
    ]
    assert summary(run(source, engine)) == list(enumerate(expected))
    assert all(kind in expected for kind in errors.values())


def test_bad_rows_do_not_empty_the_engine():
    engine, drawn = tiny_engine(), []
    states = ["Drip", TOO_LONG, None] * 5
    results = engine.outcomes(
        drawn.append(state) or {"state": state, "questions": QUESTIONS} for state in states
    )
    assert next(results).answers and drawn == states
    assert [isinstance(result, RequestError) for result in results] == [True, True, False] * 4 + [True, True]


@pytest.mark.parametrize("bad", [False, True])
@pytest.mark.parametrize("opened", [Echo, tiny_engine])
def test_endless_rows_are_read_only_a_little_ahead(opened, bad):
    decider, numbers = opened(), count()
    request = RequestError("bad") if bad else parse_request({"state": "Drip", "questions": QUESTIONS})
    items = (Item(n, n, request) for n in islice(numbers, 10_000))
    stream = reply_lines(decider, items, origin_of(decider), 2)
    assert next(stream).failed == bad
    stream.close()
    assert next(numbers) <= 1000


def test_a_closed_engine_stops_the_run_and_its_server_finishes_it(tmp_path, monkeypatch):
    rows = [
        {"id": n, "state": TOO_LONG if n == 18 else f"Tap {n}", "questions": QUESTIONS} for n in range(20)
    ]
    source, out, engine = (
        write(tmp_path / "in.jsonl", rows),
        tmp_path / "out.jsonl",
        load_tiny(token_budget=64),
    )
    respond = engine._respond
    monkeypatch.setattr(
        engine,
        "_respond",
        lambda call, logits: (call.request.state == "Tap 3" and engine.close()) or respond(call, logits),
    )
    with pytest.raises(EngineError, match="closed\nStopped after 4 of 20"):
        run(source, engine, None)
    with pytest.raises(SettingError, match="different prompt"):
        command(
            source, "--out", out, "--model", tiny_folder(), "--dtype", "float32", "--no-tune", "--orders", 5
        )
    with serving(tiny_engine()) as client:
        assert "19 answered, 1 failed" in command(source, "--out", out, "--url", url(client)).stderr
    assert [line["id"] for line in lines(out)] == list(range(20))
    assert summary(out)[18] == (18, "max_tokens_exceeded")
