"""The official clients, pointed at a server on loopback."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import httpx2
import langchain_typesafe as langchain
import pytest
import typesafe_sdk as sdk

from engine.server.access import Access
from tests.support.serving import PATIENCE, serving, tiny_engine, url

pytestmark = pytest.mark.hub

KEY = "secret"
JS = Path(__file__).parents[1] / "js"
STATE = {"note": "The tap in the café drips all night. " * 30}  # long enough for the SDKs to compress it
QUESTIONS = {
    "leak": {"type": "noul", "instructions": "Is something leaking?"},
    "trade": {"type": "choice", "instructions": "Who comes?", "criteria": {"pipes": "Taps", "roof": None}},
    "harm": {"type": "score", "instructions": "How wet is it?", "criteria": ["dry", "damp", "flooded"]},
}


@pytest.fixture(scope="module")
def base_url():
    with serving(tiny_engine(), Access(keys=(KEY,))) as client:
        yield url(client)


def in_classes_of(module):
    return {name: getattr(module, fields["type"].title())(**fields) for name, fields in QUESTIONS.items()}


def assert_is_the_engines(reply):
    def numbers(answers):
        return [answers["leak"]["noul"], answers["trade"]["probabilities"]["pipes"], answers["harm"]["score"]]

    direct = tiny_engine().system_one(STATE, QUESTIONS).model_dump()
    assert numbers(reply["answers"]) == pytest.approx(numbers(direct["answers"]), abs=1e-4)
    assert reply["model"] == direct["model"]  # not the alias that the client asked for


def test_python_sdk(base_url):
    sent = []
    http = httpx2.Client(timeout=PATIENCE, trust_env=False, event_hooks={"request": [sent.append]})
    with sdk.TypeSafeClient(api_key=KEY, base_url=base_url, http_client=http) as client:
        reply = client.system_one(STATE, in_classes_of(sdk))
        assert [model.name for model in client.models.list().models] == [tiny_engine().name]
        with pytest.raises(sdk.TypeSafeBadRequestError, match="context"):
            client.system_one("drip " * 9000, QUESTIONS)
    assert sent[0].headers["content-encoding"] == "zstd"
    assert reply.request_id
    assert_is_the_engines(reply.model_dump())


def test_async_python_sdk(base_url):
    async def ask(key):
        async with sdk.AsyncTypeSafeClient(api_key=key, base_url=base_url, timeout=PATIENCE) as client:
            return await client.system_one(STATE, in_classes_of(sdk))

    assert_is_the_engines(asyncio.run(ask(KEY)).model_dump())
    with pytest.raises(sdk.TypeSafeAuthenticationError, match="the API key is wrong"):
        asyncio.run(ask("wrong"))


@pytest.mark.filterwarnings("ignore:.*is in beta")
def test_langchain(base_url, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # a developer's own setting would upload the run
    classifier = langchain.TypeSafeClassifier(api_key=KEY, base_url=base_url, timeout=PATIENCE)
    reply = classifier.invoke({"state": STATE, "questions": in_classes_of(langchain)})
    assert_is_the_engines(reply.model_dump())


@pytest.mark.skipif(
    not (shutil.which("node") and (JS / "node_modules").exists()),
    reason="needs node, and `npm install --prefix tests/js`",
)
def test_javascript_sdk(base_url):
    request = json.dumps({"state": STATE, "questions": QUESTIONS}).encode()
    seen = json.loads(subprocess.check_output(["node", JS / "ask.js", base_url, KEY], input=request))
    assert_is_the_engines(seen["reply"])
    assert [model["name"] for model in seen["models"]] == [tiny_engine().name]
    assert "the API key is wrong" in seen["refusal"]
