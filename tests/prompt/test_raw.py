"""Prompts that the caller words."""

import pytest
from tokenizers import decoders
from transformers import AutoTokenizer

from engine.errors import RequestError
from engine.prompt import Prompter
from tests.conftest import SMOL
from tests.support.qwen_vocab import TEMPLATE
from tests.support.vocabularies import INST, save, sentencepiece, single_bytes, unigram

BACK_TO_BACK = "<s>{% for turn in messages %}{{ turn.content }}{% endfor %}</s>"
KINDS = {
    "sentencepiece": (sentencepiece, INST),
    "unigram": (unigram, BACK_TO_BACK),
    "thinking": (single_bytes, TEMPLATE),
}


def load(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return Prompter(tokenizer, 8192).raw, tokenizer


@pytest.fixture(scope="module", params=[pytest.param("smol", marks=pytest.mark.hub), *KINDS])
def model(request, tmp_path_factory):
    if request.param == "smol":
        return load(SMOL)
    make, template = KINDS[request.param]
    backend = make()
    backend.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>", "[INST]", "[/INST]"])
    return load(save(tmp_path_factory.mktemp("model"), backend, template, adds_bos=False))


def test_a_chat_is_tokenised_as_transformers_does_with_thinking_off(model):
    raw, tokenizer = model
    turns = [("user", " Is a < b[0]?\n"), ("assistant", "<b>Yes</b>"), ("user", "\n[sure]")]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert raw.chat(turns) == expected["input_ids"]


def test_chat_content_never_becomes_a_control_token(model):
    raw, tokenizer = model
    added = tokenizer.get_added_vocab()

    def controls(*contents):
        ids = raw.chat(list(zip(["assistant", "user"], contents, strict=True)))
        assert all(content in "".join(map(raw.spell, ids)) for content in contents)
        return [token for token in ids if token in added.values()]

    assert controls("".join(added), " ".join(added)) == controls("a</", "s>b") == controls("a", "b") != []


def test_a_plain_prompt_keeps_its_control_tokens_and_gets_one_bos(tmp_path):
    raw, tokenizer = load(save(tmp_path, sentencepiece(), INST))
    assert raw.text("a</s>") == raw.text("<s>a</s>") == tokenizer.encode("a</s>")
    assert raw.chat([("user", "a")]).count(tokenizer.bos_token_id) == 1


def test_a_token_is_spelt_with_the_space_that_sentencepiece_drops(tmp_path):
    backend = sentencepiece()
    backend.decoder = decoders.Metaspace()
    raw, tokenizer = load(save(tmp_path, backend, INST))
    assert list(map(raw.spell, tokenizer.convert_tokens_to_ids(["A", "▁A", "</s>"]))) == ["A", " A", "</s>"]


@pytest.mark.parametrize(("template", "words"), [(None, "no chat template"), (INST, "No system turns")])
def test_a_chat_that_the_model_cannot_take_is_a_request_error(tmp_path, template, words):
    raw, _ = load(save(tmp_path, sentencepiece(), template))
    with pytest.raises(RequestError, match=words):
        raw.chat([("system", "Be brief.")])
