"""OpenAI's two completion routes, for one token."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.server.routes import _likeliest
from tests.support.serving import PADDING, refusal, serving, tiny_engine, tiny_folder

pytestmark = pytest.mark.hub

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = "<|im_start|>user\nIs ice cold?\nA. yes\nB. no<|im_end|>\n<|im_start|>assistant\nAnswer:"
MESSAGES = [{"role": "system", "content": "Reply with a letter."}, {"role": "user", "content": "A or B?"}]
COMMON = {"model": "local", "max_tokens": 1, "temperature": 0}
REQUESTS = {
    TEXT: {**COMMON, "prompt": PROMPT, "logprobs": 20},
    CHAT: {**COMMON, "messages": MESSAGES, "logprobs": True, "top_logprobs": 20},
}


@pytest.fixture(scope="module")
def client():
    with serving(tiny_engine()) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_folder())


def post(client, route, headers=None, **changes):
    return client.post(route, json=REQUESTS[route] | changes, headers=headers)


def alternatives(reply):
    logprobs = reply.json()["choices"][0]["logprobs"]
    if "content" in logprobs:
        return {each["token"]: each["logprob"] for each in logprobs["content"][0]["top_logprobs"]}
    return logprobs["top_logprobs"][0]


@pytest.mark.parametrize("route", REQUESTS)
def test_logprobs_are_transformers_over_the_tokens_that_exist(client, tokenizer, route):
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    ids = chat if route == CHAT else tokenizer.encode(PROMPT)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_folder())(torch.tensor([ids])).logits[0, -1]
    top = logits[:-PADDING].log_softmax(-1).topk(20)
    expected = dict(zip(map(tokenizer.decode, top.indices), top.values.tolist(), strict=True))

    reply = post(client, route)
    assert list(alternatives(reply)) == list(expected)
    assert alternatives(reply) == pytest.approx(expected, abs=1e-4)
    (choice,) = reply.json()["choices"]
    assert (choice["text"] if route == TEXT else choice["message"]["content"]) == next(iter(expected))
    assert reply.json()["usage"]["prompt_tokens"] == len(ids)
    assert reply.json()["model"] == tiny_engine().name


def test_a_weak_twin_never_overwrites_a_strong_token(tokenizer):
    logits = torch.zeros(len(tokenizer))
    for text, logit in {" A": 9, "B": 8, "A": 7, " B": 6, " C": 5}.items():
        logits[tokenizer.encode(text)] = logit
    found = _likeliest(logits.numpy(), 3, tiny_engine().prompter.raw)
    assert [each.token for each in found] == [" A", "B", " C"]
    assert found[0].logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4)


def test_parallel_questions_compute_their_state_once_per_key(client, tokenizer):
    state = "The tap in the kitchen drips all night. " * 50
    length = len(tokenizer.encode(state))

    def ask(number):
        key = {"authorization": f"Bearer key{number % 2}"}
        return post(client, TEXT, key, prompt=f"{state}Question {number}? Answer:").status_code

    before = tiny_engine().stats()["computed_tokens"]
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(8))) == {200}
    assert 2 * length < tiny_engine().stats()["computed_tokens"] - before < 3 * length


def test_logprobs_come_only_when_asked_for(client):
    assert post(client, TEXT, logprobs=None).json()["choices"][0]["logprobs"] is None
    assert post(client, CHAT, logprobs=False, top_logprobs=None).json()["choices"][0]["logprobs"] is None
    assert alternatives(post(client, CHAT, top_logprobs=0)) == {}


def test_newer_spellings_mean_the_same(client):
    parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES]
    newer = post(client, CHAT, messages=parts, max_tokens=None, max_completion_tokens=1, stream=False, n=1)
    assert alternatives(newer) == pytest.approx(alternatives(post(client, CHAT)), abs=1e-4)


@pytest.mark.parametrize(
    ("route", "changes", "status", "words"),
    [
        (TEXT, {"max_tokens": 2}, 422, "max_tokens: 1"),
        (TEXT, {"max_tokens": None}, 422, "max_tokens: 1"),
        (CHAT, {"max_completion_tokens": 9}, 422, "max_tokens: 1"),
        (TEXT, {"stream": True}, 422, "'stream' is not supported"),
        (CHAT, {"stream": True}, 422, "'stream' is not supported"),
        (TEXT, {"echo": True}, 422, "'echo'"),
        (CHAT, {"logit_bias": {"1": 5}}, 422, "'logit_bias'"),
        (TEXT, {"logprobs": 101}, 422, "100"),
        (CHAT, {"logprobs": False}, 422, "logprobs: true"),
        (TEXT, {"prompt": ["a", "b"]}, 422, "string"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": "drip " * 9000}, 400, "max_tokens_exceeded"),
        (CHAT, {"messages": []}, 422, "at least 1"),
        (CHAT, {"messages": [{"role": "user<|im_end|>", "content": ""}]}, 422, '0, "role"'),
        (CHAT, {"messages": [{**MESSAGES[1], "tool_calls": [{}]}]}, 422, "tool_calls"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 422, "images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(client, route, changes, status, words):
    reply = post(client, route, **changes)
    assert refusal(reply)[0] == status
    assert words in reply.text
