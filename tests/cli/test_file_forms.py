"""A refusal names the form of a file that cannot be read."""

import bz2
import gzip
import io
import json
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from engine import SettingError
from engine.cli.commands import app
from engine.evaluation.cases import read_cases
from engine.harness.hook.measure import read_calls
from engine.harness.hook.policy import read_policy
from engine.readout.calibration import Calibration
from engine.receipts.labels import tally
from engine.receipts.records import Receipts
from tests.support.remote import QUESTIONS, STATE, plain_environment  # noqa: F401

CASE = json.dumps({"state": STATE, "questions": QUESTIONS, "gold": {"leak": True}})


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return data.getvalue()


FORMS = {"xlsx": workbook(), "gzip": gzip.compress(CASE.encode()), "bzip2": bz2.compress(CASE.encode())}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    Path("cases.jsonl").write_text(CASE)
    Receipts("receipts.jsonl", keep_state=True).write(STATE, QUESTIONS, None, decider="null", seconds=0)


def failure(command, piped=None):
    result = CliRunner().invoke(app, command.split(), piped)
    assert result.exit_code == 1
    return f"{result.exception} {result.output}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["in.bin", "in.jsonl", "in.csv", "in.parquet"])
def test_every_command_names_a_workbook_or_a_compressed_file(form, name):
    Path(name).write_bytes(FORMS[form])
    for command in ("eval", "calibrate", "replay", "batch --out out.jsonl"):
        assert form in failure(f"{command} {name} --questions questions.json --model null")
        assert form in failure(f"{command} cases.jsonl --questions {name} --model null")
    assert form in failure(f"ask {name} --model null")
    assert form in failure("ask --model null", FORMS[form])
    assert form in failure(f"label {name}")
    assert form in failure(f"label receipts.jsonl --from {name}")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("read", [Calibration.load, read_policy, read_calls])
def test_so_do_the_readers_of_other_files(form, read):
    Path("in.bin").write_bytes(FORMS[form])
    with pytest.raises(SettingError, match=form):
        list(read(Path("in.bin")))


def test_receipts_in_another_encoding_or_among_cases_are_not_taken_for_cases():
    receipts = Path("receipts.jsonl").read_text()
    Path("wide.jsonl").write_text(receipts, encoding="utf-16")
    with pytest.raises(SettingError, match="UTF-16"):
        tally("wide.jsonl")
    assert "this is a receipt" in failure("eval wide.jsonl --encoding utf-16")
    Path("mixed.jsonl").write_text(f"{CASE}\n{receipts}")
    with pytest.raises(SettingError, match="line 2: this is a receipt"):
        read_cases("mixed.jsonl")
