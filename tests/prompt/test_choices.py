"""A calibration keeps the prompt that it was fitted under. The stored files are release 0.1.0's."""

import json
from pathlib import Path

import pytest
from pytest import approx
from typer.testing import CliRunner

from engine import Engine, Noul, SettingError
from engine.cli.commands import app
from engine.evaluation.cases import read_cases
from engine.evaluation.fitting.uncalibrated import logged
from engine.files import load_prompter
from engine.harness import Gate, Recorded
from engine.readout.calibration import Calibration
from engine.receipts.labels import add_labels
from engine.receipts.records import read_decisions
from engine.schema import probabilities_of
from engine.schema.prompt_choices import DEFAULT_CHOICES
from tests.conftest import SMOL

pytestmark = [pytest.mark.hub, pytest.mark.slow]

STORED = Path(__file__).parents[1] / "stored"
OLD = STORED / "calibration-1-built-in.json"
RELEASED = json.loads((STORED / "calibration-1-answers.json").read_bytes())
STATE, FITTED = RELEASED["request"]["state"], RELEASED["request"]["questions"]
UNFITTED = Noul(instructions="Is it about money?")


def load(calibration, **options):
    return Engine.load(SMOL, dtype="float32", tune=False, calibration=calibration, **options)


def numbers(reply, name):
    return list(probabilities_of(reply.answers[name]).values())


@pytest.fixture(scope="module")
def with_old():
    with load(OLD) as engine:
        yield engine


def test_a_released_file_gives_its_old_numbers_and_leaves_other_questions_alone(with_old, smol):
    reply = with_old.system_one(STATE, FITTED | {"money": UNFITTED})
    for name, expected in RELEASED["built-in"].items():
        assert numbers(reply, name) == approx(expected, abs=1e-4)
        assert reply.answers[name].x_calibrated
    plain = smol.system_one(STATE, {"money": UNFITTED})
    assert numbers(reply, "money") == approx(numbers(plain, "money"), abs=1e-4)
    assert not reply.answers["money"].x_calibrated and reply.x_setup == plain.x_setup


def test_a_gate_acts_on_a_released_files_threshold(tmp_path, smol):
    stored = json.loads(OLD.read_bytes())
    for entry in stored["questions"].values():
        entry["threshold"] = 0.5
    (path := tmp_path / "old.json").write_text(json.dumps(stored))
    fitted, urgent = Calibration.load(path), Noul(instructions=FITTED["urgent"]["instructions"])
    table = [("yes", fitted, "page"), ("no", fitted, "queue")]
    with load(path) as engine:
        verdict = Gate(engine, "urgent", urgent, table, on_error="review").decide(STATE)
    assert verdict.action == ("page" if RELEASED["built-in"]["urgent"][0] > 0.5 else "queue")
    assert Gate(smol, "urgent", urgent, table, on_error="review").decide(STATE).action == "review"


def test_a_released_file_gives_its_old_numbers_under_a_template(tmp_path):
    (tmp_path / "own.jinja").write_text(RELEASED["template source"])
    expected = RELEASED["template"]
    with load(STORED / "calibration-1-template.json", template=tmp_path / "own.jinja") as engine:
        reply = engine.system_one(STATE, {name: FITTED[name] for name in expected})
    for name in expected:
        assert numbers(reply, name) == approx(expected[name], abs=1e-4)


def test_saved_again_it_records_the_choices_and_still_loads(tmp_path):
    Calibration.load(OLD).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes())["prompt"]["read_names"] is True
    with load(tmp_path / "again.json") as engine:
        reply = engine.system_one(STATE, {"team": FITTED["team"]})
    assert numbers(reply, "team") == approx(RELEASED["built-in"]["team"], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"revision": "0" * 16}, "model '0000"), ({"prompt": "2/orders=1"}, "prompt '2/orders=1'")],
)
def test_a_released_file_of_another_setup_is_refused(tmp_path, change, words):
    stored = json.loads(OLD.read_bytes())
    (tmp_path / "other.json").write_text(json.dumps(stored | {"setup": stored["setup"] | change}))
    with pytest.raises(SettingError, match=words):
        load(tmp_path / "other.json")


def test_a_new_file_records_the_choices_and_is_refused_if_they_are_edited(smol, tmp_path):
    new = Calibration(setup=smol.setup)
    assert new.prompt == DEFAULT_CHOICES
    Calibration(setup=smol.setup, prompt=DEFAULT_CHOICES.model_copy(update={"cue": "So"})).save(
        tmp_path / "c"
    )
    with pytest.raises(SettingError, match="fitted for prompt"):
        load(tmp_path / "c")


def test_the_version_that_stored_calibrations_name():
    assert load_prompter(SMOL).version == "3/orders=default/4d3602773da4"


def test_logged_answers_of_two_prompts_are_never_fitted_together(with_old, tmp_path):
    log = tmp_path / "receipts.jsonl"
    Recorded(with_old, log).system_one(STATE, {"urgent": FITTED["urgent"], "money": UNFITTED})
    (decision,) = read_decisions(log)
    add_labels(log, [(decision.id, "yes", "urgent"), (decision.id, "no", "money")])
    old = Calibration.load(OLD)
    with pytest.raises(SettingError, match="--setup N"):
        logged(read_cases(log), None, old)
    parts = [logged(read_cases(log), number, old) for number in (1, 2)]
    assert [([row.question for row in answer.rows], setup) for (answer,), setup in parts] == [
        (["urgent"], old.setup),
        (["money"], with_old.setup),
    ]


def test_show_prompt_shows_what_a_calibrated_model_reads():
    ask = ["ask", "--model", SMOL, "--state", "x", "--noul", "u=Is it urgent?", "--show-prompt"]
    assert "Is it urgent?\nAnswer Yes or No." in CliRunner().invoke(app, ask).stdout
    assert "Is it urgent?\nA. Yes\nB. No" in CliRunner().invoke(app, [*ask, "--calibration", str(OLD)]).stdout
