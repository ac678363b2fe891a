"""The `calibrate` command: from a decider, from receipts, and through a real engine."""

import json
import math
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from engine import Engine, Noul, SettingError
from engine.cli.commands import app
from engine.deciders import decider
from engine.evaluation.cases import read_cases, rows_of
from engine.evaluation.fitting import calibrated
from engine.evaluation.fitting.uncalibrated import logged
from engine.evaluation.run import run_cases
from engine.harness import Gate, Recorded
from engine.readout import softmax
from engine.readout.calibration import Calibration, Entry
from engine.receipts.labels import add_labels
from engine.receipts.records import Receipts, read_decisions
from engine.schema import wording_hash
from tests.support.scripted import HARM, RISKY, SETUP, Scripted
from tests.support.serving import load_tiny, serving, tiny_engine, tiny_folder, url

EXAMPLE = Path(__file__).parents[2] / "examples" / "cases.jsonl"
STORED = Path(__file__).parents[1] / "stored"
ANGRY = Noul(instructions="Is the customer angry?")
OTHER = SETUP.model_copy(update={"precision": "bfloat16"})


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def use(monkeypatch):
    """Choose what any model's name opens. Until then, opening one fails the test."""

    def choose(fake):
        monkeypatch.setattr(decider, "open_decider", lambda spec, **options: fake or pytest.fail("loaded"))
        return fake

    choose(None)
    return choose


def calibrate(*args):
    result = CliRunner().invoke(app, ["calibrate", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def risky(state):
    return int(state) % 2 == 0


def timid(state):
    """Ranks the states perfectly, and never says yes."""
    yes = random.Random(state).uniform(0.02, 0.06) + 0.2 * risky(state)
    return [yes, 1 - yes]


def shy(state):
    """Always right, and never far from one half."""
    return softmax([random.Random(state).uniform(0.2, 0.6) * (1 if risky(state) else -1), 0])


def write_cases(count, name="risky", question=RISKY):
    questions = {name: question.model_dump()}
    lines = [{"state": str(n), "questions": questions, "gold": {name: risky(n)}} for n in range(count)]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return "cases.jsonl"


def write_receipts(states, keep_state=False, risk=timid, **source):
    recorded = Recorded(Scripted(risky=risk, **source), Receipts("receipts.jsonl", keep_state=keep_state))
    for state in states:
        recorded.system_one(str(state), {"risky": RISKY})
    decisions = list(read_decisions("receipts.jsonl"))[-len(states) :]
    add_labels("receipts.jsonl", [(d.id, risky(state)) for d, state in zip(decisions, states, strict=True)])
    return "receipts.jsonl"


def test_a_bias_moves_answers_across_one_half_and_earns_a_threshold(use):
    fake = use(Scripted(risky=timid))
    report = json.loads(calibrate(write_cases(200), "--out", "c.json", "--json"))
    [found] = report["questions"]
    assert (found["before"]["accuracy"], found["after"]["accuracy"], found["kept"]) == (0.5, 1, "bias")
    assert Calibration.load("c.json").threshold(RISKY) == found["threshold"] > 0.5
    assert found["coverage"] > 0.9
    assert fake.closed


def test_the_table_says_how_many_labels_a_threshold_needs_and_keeps_names_as_text(use):
    name = "[red]\x1b[2J"
    use(Scripted(**{name: timid}))
    out = calibrate(write_cases(40, name), "--confidence", 0.99)
    assert "0.50 → 1.00" in out
    assert "at most 5% wrong among accepted, with 99% confidence" in out
    assert r"[red]\u001b[2J: none, too few labels. It needs roughly" in out
    assert "\x1b[2J" not in out
    assert "No skill" not in out


@pytest.mark.parametrize("count", [50, 100])
def test_a_model_that_knows_nothing_is_named_as_the_problem(use, count):
    use(Scripted(risky=[0.5, 0.5]))
    out = calibrate(write_cases(count))
    assert "No skill shown" in out
    assert "Nothing helped" in out
    assert "risky: none. The model is the problem" in out
    assert "It needs" not in out


def test_the_model_is_not_blamed_for_labels_that_cannot_judge_it(use):
    use(Scripted(risky=timid, rare=timid))
    lines = [
        {"state": str(n), "questions": {"risky": RISKY.model_dump()}, "gold": {"risky": False}}
        for n in range(1, 60, 2)
    ]
    lines += [
        {"state": str(n), "questions": {"rare": ANGRY.model_dump()}, "gold": {"rare": risky(n)}}
        for n in range(4)
    ]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, lines)))
    out = calibrate("cases.jsonl")
    assert "risky: none. Every label is the same" in out
    assert "rare: none, too few labels to judge the model" in out
    assert "The model is the problem" not in out and "No skill" not in out


def test_a_fit_across_wordings_is_made_only_on_request(use):
    use(Scripted(q=shy))
    lines = [
        {
            "state": str(n),
            "questions": {"q": {"type": "noul", "instructions": f"Is {n} even?"}},
            "gold": {"q": risky(n)},
        }
        for n in range(40)
    ]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "Left alone, as no one wording has 10 labels: q. --across-wordings" in calibrate("cases.jsonl")
    assert not Calibration.load("calibration.json").applies_to(RISKY)
    assert "labelled or not: noul:2" in calibrate("cases.jsonl", "--across-wordings")
    assert Calibration.load("calibration.json").applies_to(RISKY)


def test_labels_of_a_support_question_do_not_move_a_gate(use):
    use(Scripted(angry=shy))
    calibrate(write_cases(40, "angry", ANGRY))
    calibration = Calibration.load("calibration.json")
    assert calibration.has_fit(ANGRY) and calibration.adjust(ANGRY, [0.0, -0.3])[1] < -2

    decider = Scripted(calibration=calibration, raw=True, risky=[0.42, 0.58], angry=[0.42, 0.58])
    table = [("yes", 0.9, "block"), ("yes", 0.6, "review"), ("no", 0.95, "auto")]
    verdict = Gate(decider, "risky", RISKY, table, on_error="review").decide({"command": "rm -rf /"})
    assert (verdict.action, verdict.calibrated) == (None, False)
    assert verdict.probabilities["yes"] == pytest.approx(0.42)
    assert Gate(decider, "angry", ANGRY, table, on_error="review").decide("Thanks!").calibrated


def test_receipts_from_before_and_after_version_1_stopped_applying_type_temperatures_are_both_undone(use):
    shutil.copy(STORED / "calibration-1.json", "old.json")
    old = Calibration.load("old.json")

    def mild(state):
        return softmax([random.Random(state).uniform(0, 1) + 3 * risky(state), 2.0, 0.0])

    def halved(state):  # by the file's temperature of 2 for scores of this size
        return softmax([math.log(probability) / 2 for probability in mild(state)])

    then = Scripted(calibration=SimpleNamespace(digest="92456349767c29193113aab5133ac829"), harm=halved)
    now = Scripted(calibration=old, raw=True, harm=mild)
    for state in range(40):
        Recorded(then if state < 20 else now, "receipts.jsonl").system_one(str(state), {"harm": HARM})
    decisions = list(read_decisions("receipts.jsonl"))
    assert len({decision.calibration for decision in decisions}) == 2
    answers, _ = logged(read_cases("receipts.jsonl"), old=old)
    for state, row in enumerate(rows_of(answers)):
        assert row.probabilities == pytest.approx(mild(str(state)))
    assert len(answers) == 40


def test_receipts_need_neither_states_nor_a_model(use):
    calibrate(write_receipts(range(100)), "--out", "logged.json")
    use(Scripted(risky=timid))
    calibrate(write_cases(100), "--out", "asked.json")
    assert Calibration.load("logged.json") == Calibration.load("asked.json")


def test_calibrated_receipts_are_left_out_unless_a_model_is_asked_again(use, caplog):
    file = write_receipts(range(30), keep_state=True, calibrated=True)
    with pytest.raises(SettingError, match="already calibrated"):
        calibrate(file)
    write_receipts(range(30, 50))
    write_receipts(range(50, 55), setup=None)
    assert json.loads(calibrate(file, "--json"))["overall"]["labels"] == 20
    assert "left out 35 labels" in caplog.text
    use(Scripted(risky=timid))
    assert json.loads(calibrate(file, "--json", "--model", "any"))["overall"]["labels"] == 30
    assert "left out 25 labelled receipts" in caplog.text


def test_receipts_logged_under_a_calibration_are_fitted_again_given_its_file(use, caplog):
    file = write_receipts(range(40))
    calibrate(file)
    old = Calibration.load("calibration.json")

    def adjusted(state):
        return softmax(old.adjust(RISKY, list(map(math.log, timid(state)))))

    Recorded(Scripted(risky=adjusted, calibration=old), Receipts(file)).system_one("0", {"risky": RISKY})
    with pytest.raises(SettingError, match="cannot be fitted without it"):  # even before it has a label
        calibrate(file)
    write_receipts(range(40, 120), risk=adjusted, calibration=old)
    write_receipts(range(120, 125), calibration=Calibration(setup=SETUP))
    calibrate(file, "--calibration", "calibration.json", "--out", "new.json")
    assert "left out 5 labels" in caplog.text
    use(Scripted(risky=timid))
    calibrate(write_cases(120), "--out", "asked.json")
    [new], [asked] = (Calibration.load(name).questions.values() for name in ("new.json", "asked.json"))
    assert [new.temperature, *new.bias, new.threshold] == pytest.approx(
        [asked.temperature, *asked.bias, asked.threshold], rel=1e-4
    )

    for args, message in [
        (["--calibration", "calibration.json"], "this command reads it"),
        (["--calibration", "new.json", "--out", "other.json"], "no labelled receipt was logged under"),
    ]:
        with pytest.raises(SettingError, match=message):
            calibrate(file, *args)
    assert Calibration.load("calibration.json") == old


def test_answers_that_a_calibration_left_alone_are_fitted_without_its_file(use):
    other = Calibration(setup=SETUP, questions={wording_hash(ANGRY): Entry(id="angry", temperature=0.1)})
    recorded = Recorded(Scripted(calibration=other, raw=True, risky=timid, angry=shy), "receipts.jsonl")
    for state in range(30):
        recorded.system_one(str(state), {"risky": RISKY, "angry": ANGRY})
    answers, _ = logged(read_cases("receipts.jsonl"))
    assert [(row.question, row.probabilities) for row in rows_of(answers)] == [
        ("risky", pytest.approx(timid(str(state)))) for state in range(30)
    ]
    answers, _ = logged(read_cases("receipts.jsonl"), old=other)
    assert [row.probabilities for row in rows_of(answers) if row.question == "angry"] == [
        pytest.approx(shy(str(state))) for state in range(30)
    ]


def test_a_partly_calibrated_reply_that_a_released_client_logged_is_not_taken_for_raw():
    fitted = Calibration(setup=OTHER, questions={wording_hash(ANGRY): Entry(id="angry", temperature=0.1)})
    recorded = Recorded(Scripted(calibration=fitted, raw=True, risky=timid, angry=shy), "receipts.jsonl")
    recorded.system_one("0", {"risky": RISKY, "angry": ANGRY})
    receipt = json.loads(Path("receipts.jsonl").read_text())
    for answer in receipt["answers"].values():
        del answer["calibrated"]
    Path("receipts.jsonl").write_text(json.dumps(receipt, separators=(",", ":")) + "\n")
    add_labels("receipts.jsonl", [(receipt["id"], True, name) for name in ("risky", "angry")])
    cases = read_cases("receipts.jsonl")
    assert not cases[0].logged.calibrated
    with pytest.raises(SettingError, match="already calibrated"):
        logged(cases)
    with pytest.raises(SettingError, match=r"1: .* of 'angry'\n  2: .* of 'risky'"):
        logged(cases, old=fitted)
    for number, expected in enumerate([(OTHER, "angry", shy("0")), (SETUP, "risky", timid("0"))], 1):
        answers, setup = logged(cases, number, fitted)
        [row] = rows_of(answers)
        assert (setup, row.question, pytest.approx(row.probabilities)) == expected


@pytest.mark.parametrize("args", [[], ["--url", "http://127.0.0.1:9"], ["--model", "any"]])
@pytest.mark.parametrize("logged_as", [0, 1])
def test_the_calibration_that_a_log_names_is_never_replaced(use, args, logged_as):
    shutil.copy(STORED / "calibration-1.json", "calibration.json")
    named = list(Calibration.load("calibration.json").by_digest)[logged_as]
    file = write_receipts(range(30), keep_state=True, calibration=SimpleNamespace(digest=named))
    with pytest.raises(SettingError, match="cannot be fitted without it"):
        calibrate(file, *args)
    assert Path("calibration.json").read_bytes() == (STORED / "calibration-1.json").read_bytes()


def test_a_log_that_is_not_being_read_is_not_replaced_either(use):
    log = Path(write_receipts(range(3)))
    before = log.read_bytes()
    with pytest.raises(SettingError, match="holds something else"):
        calibrate(write_cases(30), "--out", log)
    assert log.read_bytes() == before


@pytest.mark.parametrize("command", ["calibrate", "replay"])
def test_a_tables_columns_are_named_and_so_is_a_misspelt_label_column(use, command):
    def run(header):
        rows = [f"t{n},{n},{'yes' if risky(n) else 'no'},yes" for n in range(30)]
        Path("cases.csv").write_text("\n".join([header, *rows]), "cp1252")
        options = "--questions q.json --state-column Détail --id-column Ticket --encoding cp1252"
        result = CliRunner().invoke(app, [command, "cases.csv", *options.split()])
        return result.exit_code, result.stderr + str(result.exception)

    fake = use(Scripted(risky=timid, angry=shy))
    Path("q.json").write_text(json.dumps({"risky": RISKY.model_dump(), "angry": ANGRY.model_dump()}))
    status, said = run("Ticket,Détail,risky,angry")
    assert status == 0 and fake.asked
    assert all(column in said for column in ("Ticket", "Détail", "risky", "angry"))
    assert "angyr" in run("Ticket,Détail,risky,angyr")[1]


def test_setups_are_never_mixed(use):
    write_receipts(range(20))
    file = write_receipts(range(30), setup=OTHER)
    for choice in ([], ["--setup", 3]):
        with pytest.raises(SettingError, match=r"1: .*float32.*20 labels.*\n  2: .*bfloat16.*30 labels"):
            calibrate(file, *choice)
    assert json.loads(calibrate(file, "--setup", 2, "--json"))["overall"]["labels"] == 30
    assert Calibration.load("calibration.json").setup == OTHER


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"calibrated": True}, "already calibrated"),
        ({"calibration": Calibration(setup=SETUP), "raw": True}, "already calibrated"),
        ({"setup": None}, "do not name"),
    ],
)
def test_an_unfit_server_is_refused_after_one_request(use, source, message):
    fake = use(Scripted(risky=timid, **source))
    with pytest.raises(SettingError, match=message):
        calibrate(write_cases(30))
    assert len(fake.asked) == 1
    assert not Path("calibration.json").exists()


def test_a_server_that_changes_during_the_run_is_refused(use):
    def restarting(state):
        fake.setup = OTHER if state == "20" else fake.setup
        return timid(state)

    fake = use(Scripted(risky=restarting))
    with pytest.raises(SettingError, match="changed its model"):
        calibrate(write_cases(30))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "cases.jsonl"], "this command reads it"),
        (["--out", "missing/c.json"], "cannot write"),
        (["--out", "."], "cannot write"),
        (["--calibration", "c.json"], "leave out --calibration"),
        (["--max-error", 5], "between 0 and 1"),
        (["--setup", 1], "a model is asked"),
    ],
)
def test_bad_settings_are_refused_before_a_model_loads(use, args, message):
    with pytest.raises(SettingError, match=message):
        calibrate(write_cases(30), *args)


@pytest.mark.hub
@pytest.mark.slow
def test_an_engine_answers_as_the_fit_foresaw():
    plain, cases = tiny_engine(), read_cases(EXAMPLE)[:30]
    lines = [json.loads(line) for line in EXAMPLE.read_text().splitlines() if line.startswith("{")][:30]
    rarely = [line | {"gold": line["gold"] | {"refund": at % 15 == 0}} for at, line in enumerate(lines)]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rarely)))
    with serving(plain) as client:
        calibrate("cases.jsonl", "--url", url(client))
    calibration = Calibration.load("calibration.json")
    assert any(entry.bias for entry in calibration.questions.values())

    unseen = {"q": Noul(instructions="Is this new?")}
    with load_tiny(calibration="calibration.json") as engine:
        answers, reply = run_cases(engine, cases[:4]), engine.system_one("hello", unseen)
        fitted = {"refund": cases[0].request.questions["refund"]}
        mixed, only_fitted = engine.system_one("hello", fitted | unseen), engine.system_one("hello", fitted)
    expected = calibrated(rows_of(run_cases(plain, cases[:4])), calibration)
    for ours, theirs in zip(rows_of(answers), expected, strict=True):
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-4)
    before = plain.system_one("hello", unseen)
    assert reply.nouls["q"].noul == pytest.approx(before.nouls["q"].noul, abs=1e-5)
    assert (reply.nouls["q"].x_calibrated, reply.x_calibrated) == (False, False)
    assert reply.x_calibration == calibration.digest
    assert {name: answer.x_calibrated for name, answer in mixed.answers.items()} == {
        "refund": True,
        "q": False,
    }
    assert (mixed.x_calibrated, only_fitted.x_calibrated) == (False, True)

    with pytest.raises(SettingError, match="precision 'float32', not 'bfloat16'"):
        Engine.load(tiny_folder(), device="cpu", dtype="bfloat16", tune=False, calibration="calibration.json")
