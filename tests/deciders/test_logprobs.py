"""A logprobs server as a decider."""

from types import SimpleNamespace

import pytest

from engine import ModelError, SettingError, files
from engine.prompt import Prompt
from engine.readout.answers import Correction
from engine.readout.calibration import Calibration
from engine.schema import parse_request
from tests.support.remote import QUESTIONS, STATE, numbers
from tests.support.serving import tiny_engine

pytestmark = pytest.mark.hub


def completions(shape, favoured=(), heeds_bias=True, reports_bias=False, cut=0, shift=0):
    """The tiny model behind /v1/completions. Its labels are far from the top, unless they are `favoured`."""
    engine = tiny_engine()
    spell = engine.prompter.raw.spell

    def respond(body):
        logits = engine.next_token_logits([body["prompt"]], range(engine.prompter.raw.vocab))[0].double()
        logits[list(favoured)] += 20
        biased = logits.clone()
        for token, bias in body.get("logit_bias", {}).items() if heeds_bias else ():
            biased[int(token)] += bias
        logprobs, chosen = (biased if reports_bias else logits).log_softmax(0), int(biased.argmax())
        top = logprobs.topk(body["logprobs"]).indices.tolist()
        if shape == "llama-server":
            entries = [
                {"id": x + shift, "token": spell(x), "logprob": float(logprobs[x])} for x in [chosen, *top]
            ]
            listed = {"content": [entries[0] | {"top_logprobs": entries[1:]}]}
        else:
            name = spell if shape == "text" else "token_id:{}".format
            ranked = {name(x): float(logprobs[x]) for x in top}
            if shape == "text":  # a weak twin that differs only by a space
                ranked |= {x.strip() if x[0] == " " else f" {x}": -50.0 for x in map(spell, favoured)}
            listed = {
                "tokens": [name(chosen)],
                "token_logprobs": [float(logprobs[chosen])],
                "top_logprobs": [ranked],
            }
        usage = {"prompt_tokens": len(body["prompt"]) - cut}
        return {"model": "served", "choices": [{"logprobs": listed}], "usage": usage}

    return respond


@pytest.mark.parametrize("labels_on_top", [True, False])
@pytest.mark.parametrize("shape", ["llama-server", "vllm", "text"])
def test_a_logprobs_server_gives_the_engines_answers(server, connect, shape, labels_on_top):
    prompt = tiny_engine().prompter.encode(parse_request({"state": STATE, "questions": QUESTIONS}))
    labels = {label for each in prompt.labels for label in each}
    peer = server(completions(shape, labels if labels_on_top else ()))
    reply = connect(f"logprobs:m@{peer.url}").system_one(STATE, QUESTIONS)
    assert numbers(reply) == pytest.approx(numbers(tiny_engine().system_one(STATE, QUESTIONS)), abs=1e-5)
    assert (reply.model, peer.seen[0].path) == ("served", "/v1/completions")
    prompts = {(*prompt.prefix, *suffix) for suffix in prompt.suffixes}
    assert {tuple(each.body["prompt"]) for each in peer.seen} == prompts
    assert (len(peer.seen) == len(prompts)) == labels_on_top


def test_a_logprobs_reply_names_its_prompt_and_takes_only_its_own_calibration(server, connect, tmp_path):
    spec, path = f"logprobs:m@{server(completions('vllm')).url}", tmp_path / "calibration.json"
    questions = {"leak": QUESTIONS["leak"]}
    plain = connect(spec).system_one("s", questions)
    assert (plain.x_setup.revision, plain.x_setup.prompt) == ("named served", tiny_engine().setup.prompt)
    fitted = Calibration(setup=plain.x_setup, temperatures={"noul:2": 0.5})
    fitted.save(path)
    reply, (yes, no) = connect(spec, calibration=path).system_one("s", questions), numbers(plain)
    assert (plain.x_calibrated, reply.x_calibrated, reply.x_calibration) == (False, True, fitted.digest)
    assert reply.nouls["leak"].noul == pytest.approx(yes**2 / (yes**2 + no**2)) != yes
    Calibration(setup=tiny_engine().setup).save(path)
    with pytest.raises(SettingError, match="named served"):
        connect(spec, calibration=path).system_one("s", questions)


def test_a_logprobs_server_is_read_as_the_prompt_options_say(server, connect, monkeypatch):
    labels = list(range(100, 140))  # twice as many as a reply lists
    prompt = Prompt([1], [[2], [3]], [labels, labels[::-1]], [2], [Correction(temperature=0.5)], [])
    raw = tiny_engine().prompter.raw
    prompter = SimpleNamespace(encode=lambda _: prompt, raw=raw, version="v")
    monkeypatch.setattr(files, "load_prompter", lambda _, template, orders: prompter)
    peer = server(completions("vllm", labels))
    colours = {"colour": {"type": "choice", "criteria": dict.fromkeys(map(str, labels))}}
    reply = connect(f"logprobs:m@{peer.url}", template="t", orders=2).system_one("Grass is green", colours)
    first, second = tiny_engine().next_token_logits([[1, 2], [1, 3]], labels)
    assert numbers(reply) == pytest.approx((first + second.flip(0)).softmax(0).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"heeds_bias": False}, "logit_bias"),
        ({"reports_bias": True}, "before the bias"),
        ({"cut": 1}, "tokens of a prompt"),
        ({"shift": 1}, "vocabulary"),
    ],
)
def test_a_logprobs_server_that_would_give_wrong_numbers_is_an_error(server, connect, fault, cause):
    with pytest.raises(ModelError, match=cause):
        connect(f"logprobs:m@{server(completions('llama-server', **fault)).url}").system_one(STATE, QUESTIONS)
