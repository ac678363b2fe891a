"""Files as each format version wrote them. They are never regenerated: users have such files."""

from pathlib import Path

import torch

from engine.checkpoint.fingerprint import fingerprint, sampled_fingerprint
from engine.checkpoint.source import ModelSource
from engine.digest import digest
from engine.harness import Calibration, read_decisions
from engine.schema import wording_hash
from tests.support.scripted import HARM, RISKY, SETUP, TEAM

STORED = Path(__file__).parents[1] / "stored"


def test_a_calibration_of_version_1_applies_only_to_the_wordings_that_it_lists(caplog):
    calibration = Calibration.load(STORED / "calibration-1.json")
    calibration.require(SETUP)
    assert calibration.adjust(RISKY, [0.0, -1.0]) == [1.0, -2.0] and calibration.threshold(RISKY) == 0.9
    assert not calibration.applies_to(HARM)
    assert "calibrates only 'risky'. Its temperatures for score:3-5 are not applied" in caplog.text


def test_a_type_temperature_of_version_1_can_be_given_to_the_questions_that_it_was_fitted_on(
    tmp_path, caplog
):
    old = Calibration.load(STORED / "calibration-1.json")
    old.with_wordings({"harm": HARM, "risky": RISKY, "team": TEAM}).save(tmp_path / "new.json")
    caplog.clear()
    new = Calibration.load(tmp_path / "new.json")
    assert new.adjust(HARM, [0.0, -1.0, -2.0]) == [0.0, -0.5, -1.0]
    assert new.adjust(RISKY, [0.0, -1.0]) == [1.0, -2.0] and new.threshold(RISKY) == 0.9
    assert not new.applies_to(HARM.model_copy(update={"instructions": "How wet?"}))
    assert not new.applies_to(TEAM) and not caplog.text


def test_a_calibration_of_version_1_loses_nothing_when_it_is_saved_again(tmp_path):
    old = Calibration.load(STORED / "calibration-1.json")
    old.save(tmp_path / "again.json")
    again = Calibration.load(tmp_path / "again.json")
    assert again.model_dump() == old.model_dump()
    assert list(again.by_digest) == [old.digest, "92456349767c29193113aab5133ac829"]


def test_a_calibration_of_version_2():
    calibration = Calibration.load(STORED / "calibration-2.json")
    calibration.require(SETUP)
    assert calibration.adjust(RISKY, [0.0, -1.0]) == [1.0, -2.0] and calibration.threshold(RISKY) == 0.9
    assert calibration.adjust(HARM, [0.0, -1.0, -2.0]) == [0.0, -0.5, -1.0]
    assert [calibration.applies_to(question) for question in (RISKY, HARM, TEAM)] == [True, True, False]
    # It changes answers just as the version 1 sample once did, so they are logged under one name.
    assert calibration.digest == "92456349767c29193113aab5133ac829"


def test_receipts_and_labels_of_version_1():
    gated, kept = read_decisions(STORED / "receipts-1.jsonl")
    risky = gated.answers["risky"]
    assert (gated.state_hash, gated.action, gated.context) == (digest("rm -r build"), "block", {"step": 1})
    assert (risky.wording, risky.probabilities["yes"], risky.label) == (wording_hash(RISKY), 0.75, "yes")
    assert gated.calibration in Calibration.load(STORED / "calibration-1.json").by_digest
    assert kept.state == {"note": "café"} and kept.state_hash == digest(kept.state)
    assert [answer.wording for answer in kept.answers.values()] == [wording_hash(TEAM), wording_hash(HARM)]


def test_the_fingerprint_that_calibrations_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    model = ModelSource("m", tmp_path), {"w": torch.arange(100.0)}
    assert sampled_fingerprint(*model) == "1a3ebeba15135dc4"  # in version 1 files
    assert fingerprint(*model) == "ca76bfc2f19a7a47"
