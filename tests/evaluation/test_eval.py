"""Running cases, resuming, flips, and the `eval` command, with fake deciders."""

import json
import re
import stat
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

from engine.cli.commands import app
from engine.datafiles import progress
from engine.errors import EngineError, SettingError, TooLongError
from engine.evaluation import run
from engine.evaluation.cases import read_cases, rows_of
from engine.evaluation.journal import journal_folder
from engine.evaluation.report.flips import reordered, run_with_flips
from engine.evaluation.run import run_cases
from engine.readout import answer_from, softmax
from engine.readout.calibration import Calibration
from engine.receipts import log as journal
from engine.receipts.records import Receipts
from engine.schema import Response, Setup, Usage, option_keys, parse_request

EXAMPLES = Path(__file__).parents[2] / "examples"
CASES = read_cases(EXAMPLES / "cases.jsonl")
SETUP = Setup(revision="r", precision="float32", prompt="1")


class Fake:
    """Favours the option that `pick` names, and stops like a killed process after `calls` requests."""

    name = "fake"

    def __init__(
        self, pick=lambda keys: keys[0], calls=None, setup=SETUP, calibration=None, calibrated=False
    ):
        self.pick, self.calls, self.setup = pick, calls, setup
        self.digest = calibration and calibration.digest  # as with a server, only the replies tell
        self.calibrated, self.asked = calibrated or calibration is not None, []

    def system_one(self, state, questions):
        if len(self.asked) == self.calls:
            raise KeyboardInterrupt
        if state == "too long":
            raise TooLongError("it does not fit")
        self.asked.append(state)
        answers = {}
        for name, question in parse_request({"state": state, "questions": questions}).questions.items():
            keys = option_keys(question)
            scores = [(1 + len(str(state)) / 50) * (key == self.pick(keys)) for key in keys]
            answers[name] = answer_from(question, softmax(scores))
        facts = {"x_setup": self.setup, "x_calibrated": self.calibrated, "x_calibration": self.digest}
        return Response(model="fake", usage=Usage(input_tokens=1), answers=answers, **facts)

    def close(self):
        pass


class Batching(Fake):
    batched = 0

    def system_one_many(self, requests):
        for request in requests:
            self.batched += 1
            yield self.system_one(request.state, request.questions)


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def killed(decider, cases=CASES):
    with pytest.raises(KeyboardInterrupt):
        run_cases(decider, cases)


def with_state(case, state):
    return replace(case, request=case.request.model_copy(update={"state": state}), state_hash=state)


def test_batches_give_the_same_answers_and_only_lone_requests_are_timed():
    decider = Batching()
    batched, alone = run_cases(decider, CASES * 2), run_cases(Fake(), CASES * 2)
    assert rows_of(batched) == rows_of(alone)
    assert [answer.case for answer in batched] == CASES * 2
    timed = [at for at, answer in enumerate(batched) if answer.seconds is not None]
    assert len(timed) == run.TIMED_CASES == 2 * len(CASES) - decider.batched - 1
    assert timed[0] > 0 and len(CASES) - 5 < timed[-1] < len(CASES)  # not the warm-up, nor a repeated state
    assert all(answer.seconds > 0 for answer in alone[1:])


@pytest.mark.parametrize("kind", [Fake, Batching])
def test_a_run_resumes_after_kills_that_tear_a_line(kind, capsys):
    expected = rows_of(run_cases(kind(), CASES))
    for _ in range(2):
        earlier = set(journal_folder().iterdir())
        killed(kind(calls=21))
        [file] = set(journal_folder().iterdir()) - earlier
        file.write_bytes(file.read_bytes()[:-9])
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    assert CASES[0].request.state not in file.read_text()

    decider = kind()
    assert rows_of(run_cases(decider, CASES)) == expected
    assert len(decider.asked) == len(CASES) - 2 * 19
    assert "Resuming: 39 of 72" in capsys.readouterr().err
    assert not list(journal_folder().iterdir())


def test_other_runs_leave_a_stopped_runs_answers_alone():
    killed(Fake(calls=21, setup=None))
    run_cases(Fake(setup=None), CASES[:5])
    run_cases(Fake(max, setup=None), CASES)  # another model, which only its answers give away
    run_cases(decider := Fake(setup=None), CASES)
    assert len(decider.asked) == len(CASES) - 20
    assert not list(journal_folder().iterdir())


def tempered(temperature):
    return {"calibration": Calibration(setup=SETUP, temperatures={"noul:2": temperature})}


@pytest.mark.parametrize(
    ("before", "after", "resumes"),
    [
        *(({}, {"setup": SETUP.model_copy(update={field: "2"})}, False) for field in Setup.model_fields),
        ({}, tempered(2.0), False),
        (tempered(2.0), tempered(2.001), False),
        (tempered(2.0), tempered(2.0), True),
        ({"calibrated": True}, {"calibrated": True}, False),
        ({"setup": None}, {"setup": None, "pick": max}, False),
        ({"setup": None}, {"setup": None}, True),
    ],
)
def test_only_the_same_decider_resumes(before, after, resumes):
    killed(Fake(calls=5, **before))
    decider = Fake(**after)
    run_cases(decider, CASES[:8])
    assert len(decider.asked) == (4 if resumes else 8)


def test_a_case_that_fails_is_named_and_mending_it_keeps_the_other_answers():
    cases = [*CASES[:5], with_state(CASES[5], "too long")]
    with pytest.raises(EngineError, match=f"line {CASES[5].line}: it does not fit"):
        run_cases(Fake(), cases)
    cases[2], cases[5] = with_state(cases[2], "edited"), with_state(cases[5], "short")
    cases[3] = replace(reordered(cases[3]), gold={"team": 2})
    decider = Fake()
    answers = run_cases(decider, cases)
    assert decider.asked == [cases[at].request.state for at in (0, 2, 3, 5)]
    assert rows_of(answers) == rows_of(run_cases(Fake(), cases, resume=False))


def test_a_run_needs_no_writable_cache(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the way")
    assert len(run_cases(Fake(), CASES[:3])) == 3
    assert "cannot be resumed" in caplog.text


def test_progress_goes_to_stderr(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_EVERY", 0)
    run_cases(Fake(), CASES[:3])
    assert capsys.readouterr() == ("", "2 of 3 requests answered\n3 of 3 requests answered\n")


def test_reordering_moves_every_option_of_the_choices_only():
    for case in CASES:
        [(name, moved)] = reordered(case).request.questions.items()
        criteria = case.request.questions[name].criteria
        assert moved.criteria == criteria and list(moved.criteria) != list(criteria)[::-1]
        assert all(old != new for old, new in zip(criteria, moved.criteria, strict=True))


@pytest.mark.parametrize(("pick", "flipped"), [(lambda keys: keys[0], True), (max, False)])
def test_a_decider_that_goes_by_position_flips(pick, flipped):
    cases = [CASES[0], replace(CASES[1], gold={"refund": 0}), CASES[2]]
    answers, flips = run_with_flips(Batching(pick), cases)
    assert [answer.case for answer in answers] == cases
    assert flips == [{"team": flipped}, {}, {"team": flipped}]


@pytest.mark.hub
def test_a_real_engine_gives_the_same_answers_in_batches(smol, monkeypatch):
    monkeypatch.setattr(run, "TIMED_CASES", 1)
    question = {"wet": {"type": "noul", "instructions": "Wet?"}}
    requests = [parse_request({"state": state, "questions": question}) for state in ("Rain", "Sun", "Fog")]
    cases = [replace(CASES[0], request=request, state_hash=request.state) for request in requests]
    answers = run_cases(smol, cases)
    assert [answer.seconds is not None for answer in answers] == [False, True, False]
    assert answers[2].setup == smol.setup
    alone = smol.answer(requests[2]).answers["wet"].noul
    assert answers[2].rows[0].probabilities[0] == pytest.approx(alone, abs=1e-4)


@pytest.fixture
def opened(monkeypatch):
    deciders = []

    def open_decider(spec, **options):
        deciders.append(Fake())
        return deciders[-1]

    monkeypatch.setattr("engine.deciders.decider.open_decider", open_decider)
    return deciders


def evaluate(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_report_of_a_decider_that_always_takes_the_first_option(opened):
    report = json.loads(
        evaluate(EXAMPLES / "cases.csv", "--questions", EXAMPLES / "questions.json", "--json")
    )
    refund, team, urgency = (question["figures"] for question in report["questions"])
    assert (report["overall"]["answers"], report["overall"]["states"], report["overall"]["timed"]) == (
        216,
        72,
        71,
    )
    assert [team[key]["value"] for key in ("accuracy", "majority", "first_option", "flips")] == [
        0.25,
        0.25,
        1,
        1,
    ]
    assert (refund["accuracy"]["value"], refund["majority"]["value"]) == (28 / 72, 44 / 72)
    assert urgency["flips"] == {"value": None, "low": None, "high": None}
    assert all(
        figure["low"] <= figure["value"] <= figure["high"] for figure in team.values() if figure["low"]
    )
    sureness = [mistake["probability"] for mistake in report["mistakes"]]
    assert len(sureness) == 20 and sureness == sorted(sureness, reverse=True)
    assert report["sources"] == [
        {"model": "fake", "setup": dict(SETUP), "calibrated": False, "calibration": None, "cases": 72}
    ]

    table = evaluate(EXAMPLES / "cases.jsonl", "--no-flips")
    assert re.search(r"team +72 +0\.25 \.16.\.37 +0\.25", table)
    assert [len(decider.asked) for decider in opened] == [144, 72]


def test_the_columns_are_told_and_a_question_with_no_labels_is_pointed_out(opened):
    Path("a.csv").write_text("No,Text,refund,who,urgency\n1,Héllo,no,billing,0\n", encoding="cp1252")
    arguments = ["eval", "a.csv", "--questions", str(EXAMPLES / "questions.json"), "--encoding=cp1252"]
    result = CliRunner().invoke(app, [*arguments, "--state-column=text", "--id-column=no"])
    assert "No case has a label for: team." in result.stdout and opened[0].asked == ["Héllo"]
    assert "state from 'Text'; id from 'No'; labels from 'refund', 'urgency'" in result.stderr


def test_a_report_replaces_only_an_earlier_report(opened):
    Path("page.html").write_text("<title>My site</title>")
    with pytest.raises(SettingError, match="holds something else"):
        evaluate(EXAMPLES / "cases.jsonl", "--html", "page.html")
    assert not opened and Path("page.html").read_text() == "<title>My site</title>"
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).write_text(json.dumps(CASES[0].request.model_dump() | {"gold": {"refund": True}}))
        evaluate(name, "--html", "report.html")
        assert f"<title>{name}" in Path("report.html").read_text(encoding="utf-8")


def write_receipts(keep_state):
    receipts, wire = (
        Receipts("r.jsonl", keep_state=keep_state),
        json.loads((EXAMPLES / "questions.json").read_text()),
    )
    for number in range(4):
        reply = Fake(min).system_one(f"state {number}", wire).model_dump(mode="json") if number else None
        receipts.write(f"state {number}", wire, reply, decider="d", seconds=0.25, id=str(number))
    labels = [{"receipt": str(number), "question": "refund", "label": "no"} for number in range(3)]
    journal.append("r.jsonl", journal.LABEL, labels)


def test_receipts_are_scored_as_logged_and_load_nothing(opened):
    write_receipts(keep_state=False)
    report = json.loads(evaluate("r.jsonl", "--json", "--html", "r.html"))
    figures = report["overall"]["figures"]
    assert (report["overall"]["answers"], figures["accuracy"]["value"], figures["latency_ms"]["value"]) == (
        2,
        1,
        250,
    )
    assert sum(note.startswith("Left out: 1 of") for note in report["notes"]) == 2  # unlabelled, and failed
    with pytest.raises(SettingError, match="hold no state"):
        evaluate("r.jsonl", "--model", "fake")
    with pytest.raises(SettingError, match="no model options"):
        evaluate("r.jsonl", "--dtype", "float32")
    assert not opened


def test_receipts_with_states_can_be_put_to_another_model(opened):
    write_receipts(keep_state=True)
    overall = json.loads(evaluate("r.jsonl", "--json", "--model", "fake"))["overall"]
    assert (overall["answers"], overall["figures"]["accuracy"]["value"]) == (3, 0)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "has no labels"),
        (["--html", "cases.jsonl"], "should end in .html"),
        (["--html", "missing/report.html"], "cannot write"),
        (["--max-error", "5"], "a share"),
        (["--max-error", "nan"], "a share"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(opened, arguments, reason):
    Path("cases.jsonl").write_text(CASES[0].request.model_dump_json())
    with pytest.raises(SettingError, match=reason):
        evaluate("cases.jsonl", *arguments)
    assert not opened


def test_users_text_stays_text_on_the_page_and_the_terminal(opened):
    text = '"><img src=x><script>{{ 6 * 7 }}</script>[red]\x1b[2J'
    choice = {"type": "choice", "instructions": text, "criteria": {text: None, f"{text}2": None}}
    case = {"id": text + "\ud800", "state": text, "questions": {text: choice, "b": choice}}
    Path("cases.jsonl").write_text(json.dumps(case | {"gold": {text: 1, "b": 0}}))
    table = evaluate("cases.jsonl", "--html", "report.html")
    assert "\x1b" not in table and "[red]\\u001b[2J" in table

    tags, attributes, words = [], set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(dict(pairs)))
    parser.handle_data = words.append
    parser.feed(Path("report.html").read_text(encoding="utf-8"))
    assert tags.count("svg") == 6 and text in words
    assert not {"script", "img", "link"} & set(tags) and not {"src", "href"} & attributes
    assert stat.S_IMODE(Path("report.html").stat().st_mode) == 0o600
