"""Case files, tables and receipts become the same cases, or name the line that is wrong."""

import gzip
import json
import os
import random
from pathlib import Path
from unicodedata import normalize

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine.datafiles.columns import Reading
from engine.datafiles.rows import read_questions, read_rows
from engine.digest import digest
from engine.errors import SettingError
from engine.evaluation.cases import logged_answers, read_cases
from engine.receipts import log as journal
from engine.receipts.records import Receipts
from engine.schema import wording_hash

EXAMPLES = Path(__file__).parents[2] / "examples"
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
    def read(text, name="cases.jsonl", questions=None, tell=None, **reading):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        if questions is None and name.endswith("jsonl"):
            return read_cases(path, None, Reading(**reading), tell)
        (tmp_path / "q.json").write_text(json.dumps(questions or QUESTIONS))
        return read_cases(path, tmp_path / "q.json", Reading(**reading), tell)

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


@pytest.mark.parametrize("number", [0, 1, 1.0])
@pytest.mark.parametrize(
    "question", [QUESTIONS["leak"], {"type": "choice", "criteria": {"yes": None, "no": None}}]
)
def test_a_bare_number_for_yes_or_no_is_refused_in_json(read, question, number):
    with pytest.raises(SettingError, match="could mean yes or no; write true or false"):
        read(line(questions={"safe": question}, gold={"safe": number}))


@pytest.mark.parametrize("levels", [["1", "2", "3", "4", "5"], [f"{n} stars" for n in range(1, 6)]])
def test_a_number_that_could_be_two_levels_is_refused_and_can_be_spelt_out(read, levels):
    def gold(label):
        return read(line(questions={"n": {"type": "score", "criteria": levels}}, gold={"n": label}))[0].gold[
            "n"
        ]

    assert [gold(label) for label in ("level:3", "index:3", 0, 5, "5")] == [2, 3, 0, 4, 4]
    for label in (3, "3", 3.0):
        with pytest.raises(SettingError, match=r"'level:3' .* 'index:3'"):
            gold(label)
    for label in ("level:0", "index:5", 6):
        with pytest.raises(SettingError, match="not one of"):
            gold(label)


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
            "index or a level's own number",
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
    monkeypatch.setattr("engine.datafiles.text.MAX_LINE_CHARS", 1000)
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
        TABLE.replace("harm", "harm,guess,minutes").replace("damp", "damp,roof,12"),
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
    path.write_bytes(b"id,state\na,\n" + b"b,x\n" * 200 + b"\xff\n")
    stream = iter(read_rows(path, read_questions(EXAMPLES / "questions.json")))
    assert str(next(stream).request) == "the state is empty"
    assert [next(stream).line for _ in range(200)] == list(range(3, 203))
    with pytest.raises(SettingError, match="line 203: this is not UTF-8"):
        next(stream)


def states(cases):
    return [case.request.state for case in cases]


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("Ticket,Message\n1,Hello\n3,Leak\n4,Bye\n", "message", ["Hello", "Leak", "Bye"]),
        ("Field,Topic\n1,Hello\nState,Leak\n4,Bye\n", "Topic", ["Hello", "Leak", "Bye"]),
        ("Ticket\tMessage\n3\tState, leak\n4\tBye\n", "Message", ["State, leak", "Bye"]),
        ("Message\nHello\nState\nMessage\n", "Message", ["Hello", "State", "Message"]),
        (
            "Number,State,Short description,Priority\n7,New,VPN is down,1\n",
            "short_description",
            ["VPN is down"],
        ),
        (
            "Number,State,Summary\n1,In Progress,VPN down\n2,Awaiting user,No wifi\n",
            "Summary",
            ["VPN down", "No wifi"],
        ),
        ("Number,State,Summary\n1,Resolved,无法登录\n", "Summary", ["无法登录"]),
        (
            "State,Summary\n" + "Waiting for the customer to respond,VPN down\n" * 2,
            "Summary",
            ["VPN down"] * 2,
        ),
        ("number,state,description\n7,In progress,The printer jams\n", "state", ["In progress"]),
        (
            "Ticket,Leak\n1001,The tap drips\n1002,no\n1003,Wet roof\n",
            "Leak",
            ["The tap drips", "no", "Wet roof"],
        ),
        ("Ticket,leak\n1001,yes\n", "Ticket", ["1001"]),
        ("Exported,today\ntext,leak\nDrips,yes\n", "text", ["Drips"]),
    ],
)
def test_a_table_with_two_readings_is_refused_until_the_column_is_named(read, text, column, expected):
    with pytest.raises(SettingError, match="--state-column"):
        read(text, "a.csv")
    assert states(read(text, "a.csv", state_columns=(column,))) == expected


def test_a_state_that_is_long_and_varied_is_read_beside_any_other_column(read):
    texts = [f"The tap in flat {n} has been dripping all week" for n in range(3)]
    table = "state,notes\n" + "".join(f"{text},{text} and longer\n" for text in texts)
    assert states(read(table, "a.csv")) == texts


def test_a_column_of_mostly_no_may_be_the_text_where_labels_are_not_read(tmp_path):
    (path := tmp_path / "a.csv").write_text("Ticket,Refund\nT-1,No\nT-2,No\nT-3,I want my money back\n")
    with pytest.raises(SettingError, match="cannot tell which column of 'Ticket', 'Refund'"):
        read_rows(path, read_questions(EXAMPLES / "questions.json"))


@pytest.mark.slow
def test_whatever_the_cells_hold_a_table_gives_all_its_rows_or_is_refused(read):
    rng, outcomes = random.Random(0), set()
    words = ["state", "ID", "Leak", "harm", "text", "7", "Hello", "state, leak", "yes"]
    for _ in range(300):
        header = rng.choice([["Ticket", "Message"], ["id", "Message"], ["id", "state"], ["state", "Ticket"]])
        rows = [rng.choices(words, k=2) for _ in range(4)]
        if any([cell.lower() for cell in row] == [name.lower() for name in header] for row in rows):
            continue
        text = "\n".join(map("\t".join, [header, *rows]))
        at = header.index("state") if "state" in header else 1
        assert states(read(text, "a.tsv", state_columns=(header[at],))) == [row[at] for row in rows]
        try:
            outcomes.add(states(read(text, "a.tsv")) == [row[at] for row in rows])
        except SettingError as error:
            outcomes.add("--state-column" in str(error) and "refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("text", ['id\tstate\n1\t"Hello\n2\tx\n3\t15"\n', 'state\n"Hello\nx\n15"\n'])
def test_quotation_marks_never_merge_the_rows_of_a_plain_tsv(read, text):
    with pytest.raises(SettingError, match="line 2: quotation marks join this line and line 4"):
        read(text, "a.tsv")


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize(
    "text", ['id,state\n9,"Hello\n10,x\n11,15"\n', 'id,state,leak\nT-1,"Hello,no\nT-2,x,yes\nT-3,15",no\n']
)
def test_nor_those_of_a_csv_that_was_written_without_quoting(read, text, separator):
    with pytest.raises(SettingError, match="line 2: quotation marks join this line and line 4"):
        read(text.replace(",", separator), "a.csv")


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ('id,state\n1,"Hello\nThanks, Bo"\n', "Hello\nThanks, Bo"),
        ('"id","state"\n"1","It cost\n3,50"\n', "It cost\n3,50"),
        ('id;state;leak;harm\n1;"Drips; a lot\nall day";yes;damp\n', "Drips; a lot\nall day"),
        ('state\n"1\n2"\n', "1\n2"),
    ],
)
def test_a_quoted_text_may_hold_lines_and_separators(read, text, state):
    assert states(read(text, "a.csv")) == [state]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.xlsx", b"PK\x03\x04\x14\x00\xff", "xlsx"),
        ("a.csv", b"PK\x03\x04\x14\x00\xff", "xlsx"),
        ("a.csv.gz", gzip.compress(TABLE.encode()), "gzip"),
        ("a.csv", TABLE.encode("utf-16"), "give --encoding utf-16"),
        ("a.csv", TABLE.encode("utf-16-le"), "not UTF-8"),
        ("a.csv", b"\n", "is empty"),
        ("a.txt", TABLE, "a table is named .csv"),
        ("a.json", '[\n{"state": "a"},\n{"state": "b"}\n]', "a JSON array"),
        ("a.json", '{"rows": [\n{"state": "a"},\n{"state": "b"}\n]}', "over several lines"),
        ("a.json", '{\n  "state": "a"\n}', "over several lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_form_is_refused_by_cause(read, name, data, cause):
    with pytest.raises(SettingError, match=cause) as refusal:
        read(data, name)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig", "mac_roman"])
def test_a_named_encoding_gives_the_same_cases(read, encoding):
    assert read(TABLE.encode(encoding), "a.csv", encoding=encoding) == read(TABLE, "a.csv")


@pytest.mark.parametrize(
    ("text", "reading", "reason"),
    [
        (TABLE, {"encoding": "hex"}, "not known"),
        (TABLE, {"encoding": "utf-16"}, "not UTF-16"),
        ("\ufeff" + TABLE, {"encoding": "cp1252"}, "is UTF-8 text"),
        (TABLE, {"state_columns": ("body",)}, "no column 'body' for --state-column"),
        ("id,text\n1,Body\n2,x\n", {"state_columns": ("body",)}, "no column 'body' for --state-column"),
        (TABLE, {"state_columns": ("state", "state")}, "twice"),
        (TABLE, {"id_column": "ticket"}, "no column 'ticket' for --id-column"),
    ],
)
def test_an_option_that_does_not_fit_the_file_is_refused(read, text, reading, reason):
    with pytest.raises(SettingError, match=reason):
        read(text, "a.csv", **reading)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Ticket,Body,Subject,leak\n7,Drips,Tap,yes\n"),
        ("a.jsonl", '{"Ticket": 7, "Body": "Drips", "Subject": "Tap", "gold": {"leak": true}}'),
    ],
)
def test_named_columns_make_the_state_and_the_id(read, name, text):
    told = []
    [case] = read(text, name, QUESTIONS, told.append, state_columns=("Subject", "Body"), id_column="Ticket")
    assert list(case.request.state.items()) == [("Subject", "Tap"), ("Body", "Drips")]
    assert (case.id, case.gold) == ("7", {"leak": 0})
    assert "state from 'Subject', 'Body'; id from 'Ticket'" in told[0]


def test_a_misspelt_or_missing_column_of_labels_is_named(read):
    with pytest.raises(SettingError, match=r"'trdae' seems to hold the labels of the question 'trade'"):
        read(TABLE.replace("trade", "trdae"), "a.csv")
    told = []
    read(TABLE.replace("trade", "who"), "a.csv", tell=told.append)
    assert told[0].endswith("labels from 'leak', 'harm'; no column of labels for 'trade'; not used: 'who'.")


def test_parquet_gives_the_cases_of_the_same_csv(read, tmp_path):
    expected = read(TABLE, "a.csv")
    columns = {"id": ["a", "b"], "state": states(expected), "leak": [True, False], "trade": ["pipes", None]}
    pq.write_table(pa.table(columns | {"harm": [1.0, 0.0]}), path := tmp_path / "a.parquet")
    cases = read_cases(path, tmp_path / "q.json")
    assert [(c.id, c.request, c.gold) for c in cases] == [(c.id, c.request, c.gold) for c in expected]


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
