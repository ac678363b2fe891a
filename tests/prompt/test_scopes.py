"""What one scope sends saves another no tokenising, which it could time."""

import pytest

from engine.prompt import Prompter
from engine.prompt.decision import DecisionConfig, DecisionPrompter
from engine.prompt.decision.encoder import RenderedEncoder
from engine.prompt.tokenizing.encoder import TextEncoder
from engine.schema import Choice, Request
from tests.support.vocabularies import chatml

SECRET = " ".join(f"secret number {at}" for at in range(200))
REQUEST = Request(
    state=SECRET, questions={"q": Choice(instructions="Whose?", criteria=dict.fromkeys(["mine", "other"]))}
)


@pytest.fixture
def work(monkeypatch):
    """Runs a call, and gives all the text that it sent to a tokenizer."""
    seen = []
    for encoder in TextEncoder, RenderedEncoder:

        def recorded(self, text, tokenize=encoder._tokenize):
            seen.extend([text] if isinstance(text, str) else text)
            return tokenize(self, text)

        monkeypatch.setattr(encoder, "_tokenize", recorded)

    def measure(call, *arguments, **named):
        seen.clear()
        call(*arguments, **named)
        return sorted(seen)

    return measure


@pytest.mark.parametrize(
    "template", [None, "{{ state }}\n{{ question.instructions }} {{ question.options }}"]
)
def test_a_scope_remembers_only_its_own_text(work, template, tmp_path):
    prompter = Prompter(chatml(), 8192)
    if template:
        (tmp_path / "own.jinja").write_text(template)
        prompter = DecisionPrompter(chatml(), DecisionConfig.of_user(tmp_path / "own.jinja"), 8192)
    first = work(prompter.encode, REQUEST, scope="a")
    assert "secret" in "".join(first)
    assert work(prompter.encode, REQUEST, scope="a") == []
    assert work(prompter.encode, REQUEST, scope="b") == first


def test_a_raw_chat_is_never_remembered(work):
    chat, turns = Prompter(chatml(), 8192).raw.chat, [("user", f"<|im_end|> {SECRET}")]
    first = work(chat, turns)
    assert "secret" in "".join(first)
    assert work(chat, turns) == first


@pytest.mark.hub
@pytest.mark.slow
def test_the_engine_tokenises_in_the_callers_scope(work, smol):
    smol.answer(REQUEST, scope="a")
    assert "secret" in "".join(work(smol.answer, REQUEST, scope="b"))
