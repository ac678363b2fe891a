"""A refusal of a key says which key was sent, or why none was."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from engine import SettingError
from engine.cli.commands import app
from engine.server.access import Access
from tests.support.remote import KINDS, QUESTIONS, STATE
from tests.support.serving import serving, tiny_engine, url

CASE = json.dumps({"state": STATE, "questions": QUESTIONS, "gold": {"leak": True}})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("cases.jsonl").write_text(CASE)


def failure(command, piped=None):
    result = CliRunner().invoke(app, command.split(), piped)
    assert result.exit_code == 1
    return f"{result.exception} {result.output}"


@pytest.mark.hub
def test_a_right_key_that_is_kept_for_another_origin_is_not_called_wrong(monkeypatch):
    monkeypatch.setenv("FORKSCORE_API_KEY", "secret")
    with serving(tiny_engine(), Access(keys=("secret",))) as client:
        for command in ("ask", "eval", "calibrate", "replay", "batch --out out.jsonl"):
            said = failure(f"{command} cases.jsonl --url {url(client)}")
            assert "FORKSCORE_API_ORIGIN is unset" in said and f"FORKSCORE_API_ORIGIN={url(client)}" in said
            assert "wrong" not in said and "secret" not in said


@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_says_which_key_was_sent_or_why_none_was(server, connect, monkeypatch, kind):
    strict = server(lambda _: (401, {"error": "the API key is wrong"}, {}))

    def refusal(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SettingError) as refused:
            connect(kind + strict.url).system_one(STATE, QUESTIONS)
        return str(refused.value)

    assert "needs an API key. No key was sent; set FORKSCORE_API_KEY" in refusal()
    assert "FORKSCORE_API_ORIGIN is unset" in refusal(FORKSCORE_API_KEY="secret")
    assert "keeps it for http://localhost:1;" in refusal(FORKSCORE_API_ORIGIN="http://localhost:1")
    said = refusal(OPENAI_API_KEY="theirs", OPENAI_BASE_URL=strict.url)
    assert "key is wrong" in said and said.endswith("the one in OPENAI_API_KEY")


def test_a_refused_host_name_is_not_blamed_on_the_key(server, connect):
    detail = {"error_type": "permission_error", "message": "this server does not answer to 'h'"}
    with pytest.raises(SettingError, match="does not answer to") as refused:
        connect(server(lambda _: (403, {"detail": detail}, {})).url).system_one(STATE, QUESTIONS)
    assert "FORKSCORE_API" not in str(refused.value)
