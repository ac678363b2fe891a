"""The model's chat template: rendering it, and the constant tokens that it puts around a request."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from string import ascii_lowercase as LOWER
from string import ascii_uppercase as UPPER
from typing import TYPE_CHECKING, Self

from jinja2 import TemplateError

from engine.errors import ModelError
from engine.prompt.tokenizing.encoder import ANCHOR
from engine.prompt.tokenizing.escaping import control_tokens
from engine.prompt.wording import EVIDENCE, KEYWORD_CUE, SYSTEM
from engine.schema import MAX_OPTIONS
from engine.schema.prompt_choices import PromptChoices

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_SLOT = "\ue000request\ue000"
_LABELS = [
    "".join(letters)
    for alphabets in [(UPPER,), (UPPER, UPPER), (LOWER,), (UPPER, LOWER), (LOWER, LOWER)]
    for letters in product(*alphabets)
]

# Templates see a fixed date, so that a prompt is the same on every day.
_DATE = datetime(2026, 1, 1, 12)
# The words are written out, because `strftime` would follow the locale.
_DIRECTIVES = {f"%{letter}": _DATE.strftime(f"%{letter}") for letter in "YymdHIMSFT"}
_DIRECTIVES |= {
    "%B": "January",
    "%b": "Jan",
    "%A": "Thursday",
    "%a": "Thu",
    "%p": "PM",
    "%-d": "1",
    "%-m": "1",
}
_FILTERS = "".join(f" | replace({directive!r}, {value!r})" for directive, value in _DIRECTIVES.items())
_DATE_MACRO = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro +%}"


@dataclass(frozen=True)
class Ending:
    """What follows a question, up to the token that is read."""

    closing: str  # plain text before the first control token, which can fuse with the question's end
    tail: list[int]

    @classmethod
    def of(cls, tokenizer: "TokenizersBackend", text: str) -> Self:
        controls = [text.index(token) for token in control_tokens(tokenizer) if token in text]
        cut = min(controls, default=len(text))
        return cls(text[:cut], _encode(tokenizer, text[cut:]))


@dataclass(frozen=True)
class TemplateTokens:
    """The constant parts of the built-in prompt, which is `head`, the state, one question and an ending.

    The fields' names and values are hashed into the prompt's version.
    """

    head: list[int]
    answer: Ending  # a label comes next
    yes_no: Ending
    keywords: Ending
    letters: dict[int, str]  # by token id

    @classmethod
    def of(cls, tokenizer: "TokenizersBackend", choices: PromptChoices) -> Self:
        before, after = _around_request(tokenizer)
        # A byte-level vocabulary has no token for " A"; there the label starts a line.
        answer = after + choices.cue
        letters = _labels(tokenizer, answer, " ")
        if len(letters) < len(UPPER):
            answer += "\n"
            letters = _labels(tokenizer, answer, "")
        if len(letters) < 2:
            raise ModelError("The tokenizer has no single tokens for the option letters A and B.")
        head = with_bos(_encode(tokenizer, before), added_bos(tokenizer))
        return cls(
            head,
            answer=Ending.of(tokenizer, answer),
            yes_no=Ending.of(tokenizer, after + choices.yes_no_cue),
            keywords=Ending.of(tokenizer, after + KEYWORD_CUE),
            letters=letters,
        )


def _around_request(tokenizer: "TokenizersBackend") -> tuple[str, str]:
    user = EVIDENCE + _SLOT
    folded = f"{SYSTEM}\n\n{user}"
    if tokenizer.chat_template is None:
        chat = folded + "\n"
    else:
        try:
            chat = render_chat(tokenizer, [("system", SYSTEM), ("user", user)])
        except TemplateError:
            chat = ""
        if SYSTEM not in chat:  # some templates refuse a system turn, and some drop it
            chat = render_chat(tokenizer, [("user", folded)])
    before, *rest = chat.split(_SLOT)
    if len(rest) != 1 or not before.endswith(EVIDENCE):
        raise ModelError("The chat template does not write the user's message once and unchanged.")
    after = rest[0]
    if leaves_think_open(after):
        raise ModelError(
            "The chat template leaves <think> open with thinking off, so the next token is not an answer. "
            "Use a checkpoint that can answer without thinking."
        )
    return before, after


def render_chat(tokenizer: "TokenizersBackend", turns: Iterable[tuple[str, str]]) -> str:
    """Render (role, content) turns, up to where the assistant answers without thinking."""
    messages = [{"role": role, "content": content} for role, content in turns]
    template = with_fixed_date(tokenizer.get_chat_template())
    return str(
        tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
    )


def with_fixed_date(template: str) -> str:
    """Override `strftime_now` with a macro, since transformers will not pass a template a function."""
    return _DATE_MACRO + template if "strftime_now" in template else template


def leaves_think_open(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def added_bos(tokenizer: "TokenizersBackend") -> int | None:
    """The token that the tokenizer puts before a text, if any."""
    first = tokenizer.encode(ANCHOR)[0]
    return None if first == _encode(tokenizer, ANCHOR)[0] else first


def with_bos(ids: list[int], bos: int | None) -> list[int]:
    """Put `bos` before the ids, unless it is None or already there."""
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def _labels(tokenizer: "TokenizersBackend", ending: str, gap: str) -> dict[int, str]:
    """By token id, the labels that add exactly one token to `ending` and change none of its own."""
    context = _encode(tokenizer, ANCHOR + ending)
    found: dict[int, str] = {}
    for label in _LABELS:
        ids = _encode(tokenizer, ANCHOR + ending + gap + label)
        if ids and ids[:-1] == context and ids[-1] != tokenizer.unk_token_id:
            found.setdefault(ids[-1], label)
        if len(found) == MAX_OPTIONS:
            break
    return found


def _encode(tokenizer: "TokenizersBackend", text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)
