"""A chat model as a decider."""

import json
import sys

import pytest

from engine import ModelError, SettingError
from engine.deciders.decider import open_decider
from tests.support.remote import QUESTIONS, STATE, numbers


def chat(content, finish="stop"):
    choice = {"message": {"content": content}, "finish_reason": finish}
    return lambda _: {
        "model": "m-1",
        "choices": [choice],
        "usage": {"prompt_tokens": 7, "completion_tokens": 3},
    }


def test_a_chat_model_reads_the_questions_and_its_numbers_are_normalised(server, connect):
    written = {"leak": 0.9, "trade": {"roof": 0.1, "pipes": 0.3}, "harm": {"0": 0, "1": 0.5, "2": 0.5}}
    peer = server(chat(json.dumps({"answers": written})))
    questions = QUESTIONS | {"only": {"type": "choice", "criteria": {"one": None}}}
    reply = connect(f"chat:m@{peer.url}").system_one(STATE, questions)
    assert numbers(reply) == pytest.approx([0.9, 0.1, 0.75, 0.25, 0, 0.5, 0.5, 1])
    assert (reply.model, reply.usage.input_tokens, reply.scores["harm"].score) == ("m-1", 7, 1.5)
    (sent,) = peer.seen
    prompt = "".join(message["content"] for message in sent.body["messages"])
    assert all(text in prompt for text in ("Is something leaking?", "Taps", "café"))
    assert "<|" not in prompt
    assert (sent.path, sent.body["response_format"]["type"]) == ("/v1/chat/completions", "json_schema")


@pytest.mark.parametrize(
    "respond",
    [chat("Yes."), chat(None), chat('{"answers": {"leak": 2}}'), chat('{"answers": {"leak": 1}}', "length")],
)
def test_a_chat_reply_that_is_no_answer_is_an_error(server, connect, respond):
    with pytest.raises(ModelError):
        connect(f"chat:m@{server(respond).url}").system_one(STATE, {"leak": QUESTIONS["leak"]})


def test_chat_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "system_one_adapter", None)
    with pytest.raises(SettingError, match=r"forkscore\[chat\]"):
        open_decider("chat:m@http://127.0.0.1:1")
