"""forkscore batch: one line per row, whatever goes wrong on the way."""

import csv
import datetime
import json
import random
import shutil
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine.batch.items import Input
from engine.batch.replies import origin_of, reply_lines
from engine.cli.commands import app
from engine.datafiles.rows import Row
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
from engine.schema import parse_request
from tests.support.batch import ASKED, TOO_LONG, Echo, run, summary, write
from tests.support.scripted import HARM, RISKY, SETUP, TEAM, Scripted, lines
from tests.support.serving import QUESTIONS, load_tiny, serving, tiny_engine, tiny_folder, url


def numbered(folder, size=6):
    return write(folder / "in.jsonl", [{"id": n, "state": f"row {n}"} for n in range(1, size + 1)])


def failing(*states):
    def fault(state):
        if state in states:
            raise OutOfMemoryError("full")

    return Echo(fault)


def stopping(at):
    def fault(state):
        if state == at:
            raise BusyError("busy")

    return Echo(fault)


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def command(*arguments):
    return CliRunner().invoke(app, ["batch", *map(str, arguments)], catch_exceptions=False)


def refused(source, match, *arguments, **options):
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    with pytest.raises(SettingError, match=match):
        run(source, *arguments, **options)
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before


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
    assert [line["line"] for line in lines(out)] == [1, *range(3, 10)]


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
def test_another_encoding_is_refused_whole_until_it_is_named(tmp_path, name, text):
    (source := tmp_path / name).write_text(text, encoding="cp1252")
    refused(source, r"line [23]: this is not UTF-8 text.* --encoding")
    asked = []
    out = run(source, Echo(asked.append), encoding="Windows-1252")
    assert summary(out) == [("a", 0.001), ("b", 0), ("c", 0.002)]
    assert any(state.startswith("café") for state in asked)
    refused(source, "different --state-column or --encoding", encoding="cp850")
    assert len(lines(run(source, encoding="cp1252"))) == 3


@pytest.mark.parametrize("size", [101, 102, 201, 202, 1000])
def test_an_oversize_line_fails_alone(tmp_path, monkeypatch, size):
    monkeypatch.setattr("engine.datafiles.text.MAX_LINE_CHARS", 100)
    source = write(tmp_path / "in.jsonl", ["x" * (size - 1), {"id": 2, "state": "row 2"}, {"id": 3}])
    assert summary(out := run(source)) == [(None, "api_usage_error"), (2, 0.002), (3, "api_usage_error")]
    assert "at most 100 characters" in lines(out)[0]["error"]["message"]
    assert lines(out)[2]["line"] == 3


def test_a_file_with_no_usable_row_or_of_another_form_is_refused_whole(tmp_path):
    source = write(tmp_path / "in.jsonl", [{"state": "a"}])
    refused(source, "no usable row. Line 1: .*questions", None, None)
    refused(write(source, ["[", '{"state": "a"},', '{"state": "b"}', "]"]), "a JSON array")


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
    good, bad = Input(source, ASKED).rows()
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
        assert sorted(decider.states) == ["row 1"] * (cut < ends[0] - 1) + ["row 2"] * (cut < ends[2] - 1)


@pytest.mark.slow
def test_a_killed_process_leaves_its_lines_and_no_lock(tmp_path):
    source, out = numbered(tmp_path, 50), tmp_path / "out.jsonl"
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    arguments = [source, "--out", out, "--questions", questions, "--model", "null"]
    script = (
        "import os, sys, engine.cli, engine.batch.output as o\n"
        "add = o.Output.add\n"
        "o.Output.add = lambda to, line: os.kill(os.getpid(), 9) if to.counts.rows == 20 else add(to, line)\n"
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
    record.write_text('{"forkscore_batch": 3}')
    refused(source, "version 3")
    record.unlink()
    own = run(source).read_text().splitlines(keepends=True)
    edits = [
        [own[1].replace('"line":2', '"line":3')],
        own + own[-1:],
        [*own, "x"],
        [*own[:2], "note"],
        [own[0].replace("r1", "r2")],
    ]
    for text in ("my notes", source.read_text(), *map("".join, edits)):
        out.write_text(text)
        refused(source, "not what batch wrote")


@pytest.mark.parametrize("out", ["in.csv", "symbolic.csv", "hard.csv", "hard.jsonl"])
def test_the_input_is_never_the_output(tmp_path, out):
    (source := tmp_path / "in.csv").write_text("state\nrow 1\n")
    if out.startswith("symbolic"):
        (tmp_path / out).symlink_to(source)
    elif out.startswith("hard"):
        (tmp_path / out).hardlink_to(source)
    refused(source, "this command reads it", out=out)


def test_any_lines_may_be_deleted_or_moved_and_only_missing_rows_are_asked(tmp_path):
    source = write(tmp_path / "in.jsonl", [{"state": None if n == 3 else f"row {n}"} for n in range(1, 9)])
    whole, rng = (out := run(source)).read_text(), random.Random(0)
    for _ in range(20):
        kept = rng.sample(range(1, 9), rng.randrange(9))
        out.write_text("".join(whole.splitlines(keepends=True)[n - 1] for n in kept))
        run(source, decider := Echo())
        assert out.read_text() == whole
        assert sorted(decider.states) == [f"row {n}" for n in range(1, 9) if n not in (3, *kept)]


def test_failed_rows_are_asked_again_also_across_a_stop(tmp_path):
    source = write(tmp_path / "in.jsonl", [{"state": f"row {n}"} for n in range(1, 6)])
    out = run(source, failing("row 2", "row 4"))
    assert [answer for _, answer in summary(out)] == [0.001, "out_of_memory", 0.003, "out_of_memory", 0.005]
    with pytest.raises(EngineError, match="Stopped after 4 of 5"):
        run(source, stopping("row 4"), concurrency=1)
    run(source, decider := Echo(lambda state: refused(source, "another run")))
    assert decider.states == ["row 4"]
    assert summary(out) == [(None, n / 1000) for n in range(1, 6)]


def test_the_command_names_its_columns_and_its_status_shows_failed_rows(tmp_path):
    (source := tmp_path / "in.csv").write_text("Number,State,Subject,Body\n7,New,Tap,Drips\n8,New,,\n")
    questions = write(tmp_path / "questions.json", [QUESTIONS])
    common = [source, "--out", tmp_path / "o.jsonl", "--questions", questions, "--model", "null"]
    for _ in range(2):
        result = command(*common, "--id-column=number", "--state-column=subject", "--state-column=body")
        assert "state from 'Subject', 'Body'; id from 'Number'; not used: 'State'." in result.stderr
        assert result.exit_code == 3 and "1 answered, 1 failed" in result.stderr
    for other in ("Body", "State"):
        with pytest.raises(SettingError, match="different --state-column"):
            command(*common, "--id-column=number", "--state-column", other)


@pytest.fixture
def released(tmp_path):
    """A run as version 1 left it, with rows that have no id: its command, its output and its lines."""
    shutil.copytree((Path(__file__).parents[1] / "stored") / "batch-1", tmp_path, dirs_exist_ok=True)
    arguments = [
        tmp_path / "in.jsonl",
        "--questions",
        tmp_path / "questions.json",
        "--model",
        "null",
        "--out",
    ]
    return arguments, tmp_path / "out.jsonl", (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("done", [1, 3, 4])
def test_a_run_of_version_1_resumes_and_its_lines_gain_their_rows(released, name, done):
    arguments, out, old = released
    Path(f"{out}.run").rename(out.with_name(f"{name}.run"))
    (out := out.with_name(name)).write_text("".join(old[:done]) + "".join(old[done:])[:30])
    assert f"Resuming: {done} of 4" in command(*arguments, out).stderr
    assert [(line["id"], line["line"]) for line in lines(out)] == [(None, 1), (None, 3), (None, 4), ("d", 5)]
    assert all(
        json.loads(text).items() <= line.items() for text, line in zip(old[:done], lines(out), strict=False)
    )
    assert "Resuming: 4 of 4" in command(*arguments, out).stderr


def test_a_run_begun_under_the_released_prompt_is_refused_and_kept(released):
    arguments, out, old = released
    record = Path(f"{out}.run")
    record.write_text(before := record.read_text().replace('"prompt":null', '"prompt":"2/orders=default"'))
    out.write_text(stopped := old[0] + old[1][:30])
    with pytest.raises(SettingError, match=r"different prompt .* That release can still finish it"):
        command(*arguments, out)
    assert (out.read_text(), record.read_text()) == (stopped, before)


@pytest.mark.parametrize("kept", [[0, 2], [1, 2], [0, 1, 3]])
def test_lines_of_version_1_that_have_shifted_are_refused(released, kept):
    arguments, out, old = released
    out.write_text("".join(old[at] for at in kept))
    with pytest.raises(SettingError, match="not what batch wrote"):
        command(*arguments, out)


@pytest.mark.parametrize("out", ["out.csv", "out.tsv"])
def test_a_table_holds_the_inputs_columns_and_the_answers(tmp_path, out):
    (source := tmp_path / "in.csv").write_text('id;Text;team\n007;"Café, ""two""\nlines";sales\n8;;\n')
    decider = Scripted(open=[1, 0], risky=[0.25, 0.75], team=[0.125, 0.75, 0.125], harm=[0, 0.25, 0.75])
    answered, failed = table(run(source, decider, {"risky": RISKY, "team": TEAM, "harm": HARM}, out=out))
    assert answered == {
        "id": "007",
        "Text": 'Café, "two"\nlines',
        "team": "sales",
        "risky.answer": "no",
        "risky.p.yes": "0.25",
        "risky.p.no": "0.75",
        "team.answer": "support",
        "team.p.billing": "0.125",
        "team.p.support": "0.75",
        "team.p.sales": "0.125",
        "harm.answer": "dire",
        "harm.p.0": "0.0",
        "harm.p.1": "0.25",
        "harm.p.2": "0.75",
        "harm.score": "1.75",
        **{f"{name}.calibrated": "false" for name in ("risky", "team", "harm")},
        "batch.error": "",
        "batch.line": "2",
    }
    filled = {name: cell for name, cell in failed.items() if cell}
    assert filled == {"id": "8", "batch.error": "the state is empty", "batch.line": "4"}


def test_users_text_stays_text_in_a_table(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "-1+A1"]
    asked = {"=q": {"type": "choice", "criteria": {"=A1": None, "b": None}}}
    rows = [{"state": text, "questions": asked, "=key": -5, "n": "-1.5", "o": {"a": "é"}} for text in texts]
    source = write(tmp_path / "in.jsonl", [*rows, '{"torn'])
    *written, torn = table(run(source, Scripted(open=[1, 0], **{"=q": [1, 0]}), None, out="out.csv"))
    assert [row["state"] for row in written] == [f"'{text}" for text in texts]
    assert [written[0][name] for name in ("'=key", "n", "o", "'=q.answer")] == [
        "-5",
        "-1.5",
        '{"a": "é"}',
        "'=A1",
    ]
    assert "Invalid JSON" in torn["batch.error"] and "questions" not in torn


def test_a_table_resumes_retries_and_never_replaces_what_the_user_wrote(tmp_path):
    source, out = numbered(tmp_path, 4), tmp_path / "out.csv"
    out.write_text("my,table\n")
    refused(source, "holds something else", out=out.name)
    out.unlink()
    with pytest.raises(EngineError, match="Stopped after 2 of 4"):
        run(source, stopping("row 3"), concurrency=1, out=out.name)
    assert not out.exists()
    run(source, decider := failing("row 3"), out=out.name)
    assert [row["leak.p.yes"] for row in table(out)] == ["0.001", "0.002", "", "0.004"]
    assert decider.states == ["row 4"]
    assert table(run(source, out=out.name))[2]["leak.p.yes"] == "0.003"
    out.write_bytes(out.read_bytes() + b"my note\r\n")
    refused(source, "changed after batch wrote it", out=out.name)


def test_a_table_that_cannot_be_written_is_refused_before_the_run(tmp_path, monkeypatch):
    source = write(tmp_path / "in.jsonl", [{"state": "a", "leak.answer": "yes"}])
    refused(source, "'leak.answer' twice", out="out.csv")
    refused(source, "not .xlsx", out="out.xlsx")
    monkeypatch.setattr("engine.batch.table.MAX_COLUMNS", 20)
    refused(
        write(source, [{"state": "a", f"key {n}": n} for n in range(20)]), "over 20 columns", out="out.csv"
    )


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


@pytest.mark.hub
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


@pytest.mark.hub
def test_bad_rows_do_not_empty_the_engine():
    engine, drawn = tiny_engine(), []
    states = ["Drip", TOO_LONG, None] * 5
    results = engine.outcomes(
        drawn.append(state) or {"state": state, "questions": QUESTIONS} for state in states
    )
    assert next(results).answers and drawn == states
    assert [isinstance(result, RequestError) for result in results] == [True, True, False] * 4 + [True, True]


@pytest.mark.parametrize("bad", [False, True])
@pytest.mark.parametrize("opened", [Echo, pytest.param(tiny_engine, marks=pytest.mark.hub)])
def test_endless_rows_are_read_only_a_little_ahead(opened, bad):
    decider, numbers = opened(), count()
    request = RequestError("bad") if bad else parse_request({"state": "Drip", "questions": QUESTIONS})
    items = (Row(n, n, request, None) for n in islice(numbers, 10_000))
    stream = reply_lines(decider, items, origin_of(decider), 2)
    assert next(stream).failed == bad
    stream.close()
    assert next(numbers) <= 1000


@pytest.mark.slow
@pytest.mark.hub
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
