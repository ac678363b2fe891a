"""Case files, tables and receipts become the same cases, or name the line that is wrong."""

import json
import os
from pathlib import Path
from unicodedata import normalize

import pytest

from engine.digest import digest
from engine.errors import SettingError
from engine.evaluation import rows
from engine.evaluation.cases import logged_answers, read_cases
from engine.evaluation.rows import BadRow, read_questions, read_rows
from engine.harness import journal
from engine.harness.receipts import Receipts
from engine.schema import wording_hash

EXAMPLES = Path(__file__).parent.parent / "examples"
QUESTIONS = {
    "leak": {"type": "noul", "instructions": "Is something leaking?"},
    "trade": {"type": "choice", "instructions": "Who?", "criteria": {"pipes": None, "roof": None}},
    "harm": {"type": "score", "instructions": "How wet?", "criteria": ["dry", "damp", "flooded"]},
}
REPLY = {
    "model": "recorded",
    "usage": {"input_tokens": 9},
    "answers": {
        "leak": {"type": "noul", "noul": 0.75},
        "trade": {
            "type": "choice",
            "choice": "roof",
            "confidence": 0.6,
            "probabilities": {"roof": 0.8, "pipes": 0.2},
        },
        "harm": {
            "type": "score",
            "score": 1.0,
            "confidence": 1.0,
            "legend": {"0": "dry", "1": "damp", "2": "flooded"},
            "probabilities": {"0": 0.0, "1": 1.0, "2": 0.0},
        },
    },
}
TABLE = 'id,state,leak,trade,harm\na,"Drips, café\nall day",yes,pipes,damp\nb,Dry,no,,dry\n'


def line(**fields):
    return json.dumps({"state": "Tap drips", "questions": QUESTIONS} | fields)


@pytest.fixture
def read(tmp_path):
    def read(text, name="cases.jsonl", questions=None):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        if questions is None and name.endswith("jsonl"):
            return read_cases(path)
        (tmp_path / "q.json").write_text(json.dumps(questions or QUESTIONS))
        return read_cases(path, tmp_path / "q.json")

    return read


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ({"leak": True, "trade": "roof", "harm": 2}, {"leak": 0, "trade": 1, "harm": 2}),
        ({"leak": False, "trade": 0, "harm": "1"}, {"leak": 1, "trade": 0, "harm": 1}),
        ({"leak": "no", "trade": "Roof", "harm": "flooded"}, {"leak": 1, "trade": 1, "harm": 2}),
        ({"leak": None, "harm": 1.0}, {"harm": 1}),
        (None, {}),
    ],
)
def test_gold_is_a_key_an_index_or_a_boolean(read, gold, expected):
    [case] = read(f"\ufeff# a comment\r\n\r\n{line(gold=gold)}\r\n")
    assert (case.line, case.id, case.gold) == (3, "line 3", expected)
    assert case.state_hash == digest("Tap drips")


def test_index_zero_of_a_noul_is_yes_and_is_pointed_out_once(read, caplog):
    cases = read("\n".join(line(gold={"leak": label}) for label in (True, 0, 1)))
    assert [case.gold["leak"] for case in cases] == [0, 0, 1]
    [warning] = caplog.messages
    assert "line 2" in warning and "0 means yes" in warning


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (line()[:-5], "Invalid JSON"),
        ("[1]", "one whole JSON object"),
        (line(state=None), "state"),
        (line(gold=[1]), "'gold' should be an object"),
        (line(gold={"lek": True}), "no such question"),
        (line(gold={"leak": "1"}), "not one of 'yes', 'no'"),
        (line(gold={"trade": True}), "not one of 'pipes', 'roof'"),
        (line(gold={"harm": 3}), "from 0 to 2"),
        (line(gold={"harm": -1}), "from 0 to 2"),
        (line(gold={"harm": 0.5}), "from 0 to 2"),
        (line(gold={"harm": True}), "from 0 to 2"),
        (
            line(questions={"n": {"type": "choice", "criteria": {"1": None, "2": None}}}, gold={"n": 1}),
            "an index or a name",
        ),
        (
            line(questions={"n": {"type": "score", "criteria": ["1", "2", "3"]}}, gold={"n": "2"}),
            "index or its text",
        ),
        (line(logged=REPLY | {"latency_ms": -1}), "latency_ms"),
        (line(logged=7), "not a wire response"),
        (line(logged=REPLY | {"answers": {}}), "one probability for each"),
        (line(logged=REPLY | {"answers": {"leak": {"type": "noul", "noul": 1.5}}}), "outside 0 to 1"),
        pytest.param('{"state":' + "[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_line_is_named(read, bad, reason):
    with pytest.raises(SettingError, match=f"line 2: .*{reason}"):
        read(f"{line()}\n{bad}\n{line()}")


def test_the_first_ten_bad_lines_are_named_together(read):
    with pytest.raises(SettingError) as refusal:
        read("{}\n" * 50)
    assert [f"line {n}:" in text for n, text in enumerate(str(refusal.value).splitlines(), 1)] == [True] * 10


def test_another_encoding_or_an_endless_line_is_refused_at_its_line(read, monkeypatch):
    with pytest.raises(SettingError, match=r"line 2: .*UTF-8"):
        read(TABLE.encode("cp1252"), "cases.csv")
    monkeypatch.setattr(rows, "MAX_LINE_CHARS", 1000)
    with pytest.raises(SettingError, match=r"line 2: .*at most 1,000"):
        read(f"{line()}\n{line(state='x' * 1000)}")


def test_logged_probabilities_follow_the_questions_order(read):
    runs = [REPLY | {"latency_ms": 250}, REPLY | {"model": "second"}]
    [answer] = logged_answers(read(f"{line(gold={'trade': 'roof'}, jev_responses=runs)}\n{line()}"))
    assert (answer.model, answer.seconds) == ("recorded", 0.25)
    assert [(row.options, row.probabilities, row.gold) for row in answer.rows] == [
        (["yes", "no"], [0.75, 0.25], None),
        (["pipes", "roof"], [0.2, 0.8], 1),
        (["0", "1", "2"], [0, 1, 0], None),
    ]


def test_a_questions_file_serves_lines_that_have_none(read):
    [case] = read('{"state": "x", "gold": {"harm": 1}}', questions={"state": "", "questions": QUESTIONS})
    assert list(case.request.questions) == list(QUESTIONS)
    with pytest.raises(SettingError, match="its own questions"):
        read(line(), questions=QUESTIONS)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace("Drips;", "Drips,"),
        TABLE.replace(",", "\t").replace("Drips\t", "Drips,"),
        "State\nExported, 2 rows\n\n" + TABLE + ",,,,\n\n",
        TABLE.replace("id,state,leak", " ID , State ,LEAK").replace("pipes", " Pipes "),
        TABLE.replace("state", "message"),
        TABLE.replace("yes", "1").replace("no", "0").replace("damp", "1").replace("dry", "0.0"),
        TABLE.replace("yes", "TRUE").replace("no", "False"),
        TABLE.replace("harm", "harm,notes").replace("damp", "damp,it is pipes"),
        TABLE.replace("\nb,", "\nid,state,leak,trade,harm\nb,"),
    ],
)
def test_a_table_as_people_save_it(read, text):
    assert [(case.id, case.request.state, case.gold) for case in read(text, "cases.csv")] == [
        ("a", "Drips, café\nall day", {"leak": 0, "trade": 0, "harm": 1}),
        ("b", "Dry", {"leak": 1, "harm": 0}),
    ]


def test_several_columns_make_an_object(read):
    [case] = read("state.subject,notes,state.Body,leak\nTap,surely yes,Drips,y\n", "cases.csv")
    assert case.request.state == {"subject": "Tap", "Body": "Drips"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("title\n" + TABLE + "c,Wet,maybe,,\n", "line 6: label of 'leak'"),
        (TABLE + "c,Wet,,1,\n", "line 5: label of 'trade'"),
        (TABLE + "c,Wet, very,yes,roof,dry\n", "line 5: more cells"),
        (TABLE + 'c,"Wet,yes,,\nd,Dry,no,,\n', "line 5: .*quotation marks"),
        (TABLE + "c,,yes,,\n", "line 5: the state is empty"),
        ("id,text,lek\na,b,yes\n", "line 1: cannot tell which column"),
        ("state,leak,leak\na,yes,no\n", "two columns"),
        ("Drips,yes\n", "no header"),
        ("state,leak\n", "no cases"),
    ],
)
def test_a_bad_table_is_explained(read, text, reason):
    with pytest.raises(SettingError, match=reason):
        read(text, "cases.csv")


def test_a_number_among_numbered_levels_is_never_taken_for_an_index(read):
    def stars(*levels):
        return {"stars": {"type": "score", "criteria": levels}}

    assert read("state,stars\nx,1\n", "a.csv", stars("1", "2", "3"))[0].gold == {"stars": 0}
    with pytest.raises(SettingError, match="not one of '1 star'"):
        read("state,stars\nx,1\n", "a.csv", stars("1 star", "2 stars"))


def test_accents_match_however_they_are_encoded(read):
    questions = {"où": {"type": "choice", "criteria": {"bar": None, "café": None}}}
    table = normalize("NFD", "state,Où\nx,Café\n")
    assert read(table, "a.csv", questions)[0].gold == {"où": 1}
    assert read(line(questions=questions, gold={"où": normalize("NFD", "café")}))[0].gold == {"où": 1}


def test_rows_stream_and_go_on_after_a_bad_one(tmp_path):
    path = tmp_path / "cases.csv"
    path.write_bytes(b"id,state\na,\n" + b"b,x\n" * 100 + b"\xff\n")
    stream = read_rows(path, read_questions(EXAMPLES / "questions.json"))
    assert isinstance(next(stream), BadRow)
    assert [next(stream).line for _ in range(100)] == list(range(3, 103))
    assert [(row.line, row.reason) for row in stream] == [(103, rows.NOT_UTF8)]


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
def test_a_pipe_loses_no_line():
    reading, writing = os.pipe()
    os.write(writing, f"{line(id='a')}\n{line(id='b')}\n".encode())
    os.close(writing)
    assert [case.id for case in read_cases(f"/dev/fd/{reading}")] == ["a", "b"]
    os.close(reading)


@pytest.mark.parametrize("keep_state", [False, True])
def test_receipts_give_the_rows_of_a_case_file(read, tmp_path, keep_state):
    [written] = read(line(id="r", gold={"trade": "roof"}, logged=REPLY))
    path = tmp_path / "receipts.jsonl"
    receipts = Receipts(path, keep_state=keep_state)
    receipts.write("Tap drips", QUESTIONS, REPLY, decider="d", seconds=0.5, id="r")
    receipts.write("Other", QUESTIONS, None, decider="d", seconds=3, error="late", id="failed")
    receipts.write(None, {}, None, decider="d", seconds=0, error="unreadable")
    labels = [{"receipt": name, "question": "trade", "label": "roof"} for name in ("r", "failed")]
    journal.append(path, journal.LABEL, labels)

    case, failed = read_cases(path)
    assert case.logged.rows == written.logged.rows
    assert case.logged.rows[0].wording == wording_hash(written.request.questions["leak"])
    assert case.request == (written.request if keep_state else None)
    assert (failed.gold, failed.logged) == ({"trade": 1}, None)


def test_the_example_files_hold_the_same_cases():
    lines = read_cases(EXAMPLES / "cases.jsonl")
    table = read_cases(EXAMPLES / "cases.csv", EXAMPLES / "questions.json")
    assert [(c.id, c.request, c.gold) for c in lines] == [(c.id, c.request, c.gold) for c in table]
    assert [len(case.gold) for case in lines] == [3] * 72
