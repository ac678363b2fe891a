"""The label command."""

import json

import pytest
from typer.testing import CliRunner

from engine import BusyError, Score, SettingError
from engine.cli.commands import app
from engine.harness import Cascade, Gate, Receipts, Recorded, read_decisions
from tests.support.scripted import HARM, RISKY, TEAM, Scripted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receipts.jsonl"


@pytest.fixture
def ids(path):
    """A gate's receipt, and a cascade's with three questions."""
    cheap = Scripted("cheap", risky=[1, 0], team=[0.4, 0.3, 0.3], harm=[1, 0, 0])
    Gate(cheap, "risky", RISKY, [("yes", 0.9, "block")], on_error="ask", receipts=path).decide("s")
    decider = Recorded(Cascade(cheap, Scripted(team=[0, 1, 0]), 0.9), Receipts(path, keep_state=True))
    decider.system_one("s", {"risky": RISKY, "team": TEAM, "harm": HARM})
    return list(dict.fromkeys(decision.id for decision in read_decisions(path)))


def label(*arguments):
    return CliRunner().invoke(
        app, ["label", *map(str, arguments)], env={"COLUMNS": "120"}, catch_exceptions=False
    )


def labels(path):
    answers = ((d.line, *item) for d in read_decisions(path) for item in d.answers.items())
    return {(line, name): answer.label for line, name, answer in answers if answer.label}


def test_labels_are_appended_and_the_latest_counts(path, ids):
    before, inode = path.read_bytes(), path.stat().st_ino
    label(path, ids[0], "yes")
    label(path, ids[0], "FALSE")
    label(path, ids[1], "Sales", "--question", "team")
    label(path, ids[1], "dire", "--question", "harm")
    assert "changed: 0" in label(path, ids[1], "2", "--question", "harm").stderr
    assert labels(path) == {(1, "risky"): "no", (2, "team"): "sales", (2, "harm"): "2"}
    assert path.read_bytes().startswith(before) and path.stat().st_ino == inode


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,question,label\nONE,,yes\nTWO,harm,1\nTWO,team,\n"),
        (
            "a.CSV",
            '\ufeffMarch\r\n\r\nLabel;Note;"ID";Question\r\nTRUE;a,b;ONE\r\n;;;\r\n1.0;; TWO ;harm\r\n',
        ),
        ("a.tsv", "id\tlabel\tquestion\nONE\t1\t\nid\tlabel\tquestion\nTWO\tBad\tharm\nONE\ty\trisky"),
        ("a.jsonl", '{"id": "ONE", "label": true}\n\n{"id": "TWO", "question": "harm", "label": 1}\n'),
    ],
)
def test_labels_come_from_a_file_as_people_save_it(path, ids, name, text):
    source = path.with_name(name)
    source.write_bytes(text.replace("ONE", ids[0]).replace("TWO", ids[1]).encode())
    label(path, "--from", source)
    assert labels(path) == {(1, "risky"): "yes", (2, "harm"): "1"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,label\nONE,yes\nother,no", "line 3: no receipt"),
        ("a.csv", "id,label\nONE,yes\nONE,no", "line 3: .* two different labels"),
        ("a.csv", "id,label\nONE,yes\nTWO,no", "line 3: .* risky, harm, team"),
        ("a.csv", "id,label\nONE,block", "line 2: 'block' is not one of"),
        ("a.csv", "id,label\nONE,yes,no", "line 2: more cells"),
        ("a.csv", 'id,label\nONE,"yes', "line 2: .* quotation"),
        ("a.csv", "id,label,Label\nONE,yes,no", "line 1: two columns"),
        ("a.csv", "ONE,yes", "needs a header with the columns 'id' and 'label'"),
        ("a.csv", "id,outcome\nONE,yes", "needs a header with the columns 'id' and 'label'"),
        ("a.csv", "id,label\nONE,", "no labels"),
        ("a.txt", "id,label", "line 1: .* named .csv"),
        ("a.jsonl", '{"id": "ONE", "gold": true}', "line 1: .* 'label'"),
        ("a.jsonl", '{"id": ["ONE"], "label": true}', "line 1: 'id'"),
        ("a.jsonl", '{"id": "ONE", "label": 0}', "line 1: 0 could mean yes or no"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_added(path, ids, name, text, message):
    source, before = path.with_name(name), path.read_bytes()
    source.write_text(text.replace("ONE", ids[0]).replace("TWO", ids[1]))
    with pytest.raises(SettingError, match=message):
        label(path, "--from", source)
    assert path.read_bytes() == before


def test_the_file_may_name_its_ids_otherwise_and_the_columns_are_told(path, ids):
    source = path.with_name("a.csv")
    source.write_text(f"id,Reçu,Label\n7,{ids[0]},no\n", encoding="cp1252")
    result = label(path, "--from", source, "--id-column", "reçu", "--encoding", "cp1252")
    assert "id from 'Reçu'; label from 'Label'." in result.stderr
    assert labels(path) == {(1, "risky"): "no"}


@pytest.mark.parametrize("keep_state", [False, True])
@pytest.mark.parametrize("levels", [["1", "2", "3", "4", "5"], [f"{n} stars" for n in range(1, 6)]])
def test_a_level_means_the_same_with_and_without_the_wording(path, keep_state, levels):
    decider = Recorded(Scripted(stars=[0.2] * 5), Receipts(path, keep_state=keep_state))
    decider.system_one("s", {"stars": Score(instructions="How good?", criteria=levels)})
    [decision] = read_decisions(path)
    with pytest.raises(SettingError, match="3 could be an index or a level's own number"):
        label(path, decision.id, 3)
    for given, index in [("level:3", "2"), ("index:3", "3"), ("5", "4"), ("0", "0")]:
        label(path, decision.id, given)
        assert labels(path) == {(1, "stars"): index}


@pytest.mark.parametrize(
    "arguments", [["--id-column", "n"], ["id"], ["--question", "q"], ["id", "yes", "--from", "a.csv"]]
)
def test_incomplete_or_contradictory_arguments_are_refused(path, ids, arguments):
    with pytest.raises(SettingError, match="give"):
        label(path, *arguments)


def test_the_summary_counts_each_gates_branches(path, ids):
    decider = Scripted(risky=lambda state: state)
    gate = Gate(decider, "risky", RISKY, [("no", 0.9, "[red]\x1b[2J")], on_error="ask", receipts=path)
    for state in ([0, 1], [0.5, 0.5], [0.6, 0.4]):
        gate.decide(state)
    decider.script["risky"] = BusyError()
    label(path, gate.decide("s").receipt, "yes")
    label(path, ids[1], "sales", "--question", "team")
    gated, plain = json.loads(label(path, "--json").stdout)
    assert gated == {
        "gate": "risky",
        "decisions": 5,
        "acted": 2,
        "abstained": 2,
        "errors": 1,
        "labelled": 1,
        "actions": {"block": 1, "[red]\x1b[2J": 1},
    }
    assert (plain["gate"], plain["decisions"], plain["labelled"]) == (None, 1, 1)
    row = " ".join(label(path).stdout.splitlines()[1].split())
    assert row == r"risky 5 2 (40%) 2 (40%) 1 (20%) 1 block 1, [red]\u001b[2J 1"
