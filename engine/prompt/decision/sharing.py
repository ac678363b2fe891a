"""One request's prompts, with what they share tokenised once.

A template can write anything anywhere, so what prompts share is found by rendering: with other words in the
question, to see where the question starts, and with a longer state, to see where a conversation grows.
"""

from contextlib import suppress
from typing import Any, cast

from engine.errors import RequestError
from engine.prompt.decision.encoder import RenderedEncoder
from engine.prompt.decision.rendering import (
    FORGED,
    MANY_MARKS,
    ChatRenderer,
    QuestionVars,
    Renderer,
    StateVar,
    describe,
    up_to_answer,
)
from engine.prompt.state import UNUSED_CHAR, grown_states
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.prompt.tokenizing.encoder import TextEncoder
from engine.prompt.tokenizing.escaping import unescape
from engine.schema import Text
from engine.tokens import shared_length


class RequestPrompts:
    """Renders and tokenises the prompts for one state."""

    def __init__(
        self, state: Text, renderer: Renderer, encoder: RenderedEncoder, text_encoder: TextEncoder
    ) -> None:
        self._renderer, self._escaper, self._encoder = renderer, renderer.escaper, encoder
        self._refuse_if_huge = text_encoder.refuse_if_huge
        self._state = StateVar(self._escaper.escape(state))
        redacted = self._escaper.redact(self._state.value)
        self._redacted_state = self._state if redacted == self._state.value else StateVar(redacted)
        # Each stem (the text before a question) and its tokens. There are several if, say, the question's
        # type comes before the state.
        self._stems: dict[str, list[int]] = {}

    def tokens(self, given: QuestionVars) -> tuple[list[int], list[int]]:
        """A prompt's stem and the rest of it. Other prompts share the stem, so it must not be modified."""
        question, encoder = self._escaper.escape(given), self._encoder
        whole = self._render(self._state, question)
        text = _up_to_answer(whole, question)
        fitting = (stem for stem in self._stems if text.startswith(stem) and encoder.can_cut(text, len(stem)))
        stem = next(fitting, None)
        self._refuse_forgery(whole, question, max(len(stem or "") - encoder.reach, 0))
        if stem is None:
            stem = self._shared(text, self._state, _reworded(question))
            self._refuse_if_huge("The state", unescape(stem))
            self._stems[stem] = encoder.encode(stem)
        self._refuse_if_huge(f"Question {given['name']!r}", unescape(text[len(stem) :]))
        return self._stems[stem], encoder.encode(text, len(stem))

    def cache_points(self, given: QuestionVars, prefix: list[int]) -> list[int]:
        """The lengths of `prefix` at which a longer state, or a longer large field, would diverge."""
        question = self._escaper.escape(given)
        text = _up_to_answer(self._render(self._state, question), question)
        kept = (self._shared(text, StateVar(later), question) for later in grown_states(self._state.value))
        return sorted({shared_length(prefix, self._encoder.encode(part)) for part in kept} - {0, len(prefix)})

    def lists_options(self, given: QuestionVars) -> bool:
        """Whether the prompt says which option is where. If not, the labels mean the same in any order."""
        question = _reworded(self._escaper.escape(given))
        key = "descriptions" if given["type"] == "score" else "options"
        reverse = cast(QuestionVars, question | {key: cast(Any, question)[key][::-1]})
        with suppress(RequestError):
            return isinstance(self._renderer, ChatRenderer) or (
                self._render(self._state, question) != self._render(self._state, reverse)
            )
        return False

    def _render(self, state: StateVar, question: QuestionVars) -> str:
        stop_if_abandoned()
        try:
            return self._renderer.render(state, question)
        except Exception as error:  # a template can raise anything
            raise _refusal(question, f"the decision template fails with {describe(error)}") from None

    def _shared(self, text: str, state: StateVar, question: QuestionVars) -> str:
        """The part of `text`, up to a cut, that another prompt also starts with."""
        with suppress(RequestError):  # the other prompt is made up, so the template may refuse it
            return text[: self._encoder.last_cut(text, shared_chars(text, self._render(state, question)))]
        return ""

    def _refuse_forgery(self, text: str, question: QuestionVars, start: int) -> None:
        """Refuse a prompt whose template has joined or changed users' text into a control token."""
        redacted = self._escaper.redact(question)
        if self._redacted_state is self._state and redacted == question:
            return
        harmless = self._render(self._redacted_state, redacted)
        start = start if len(harmless) == len(text) else 0
        if self._escaper.count_unescaped(text, start) > self._escaper.count_unescaped(harmless, start):
            raise _refusal(question, f"the decision template fails, as {FORGED}")


def shared_chars(a: str, b: str) -> int:
    """`shared_length` for long texts: it compares them in blocks."""
    at, block = 0, 1024
    while at < len(a) and a[at : at + block] == b[at : at + block]:
        at += block
    return min(at + shared_length(*(list(map(ord, text[at : at + block])) for text in (a, b))), len(a))


def _up_to_answer(text: str, question: QuestionVars) -> str:
    if (prompt := up_to_answer(text)) is None:
        raise _refusal(question, MANY_MARKS)
    return prompt


def _refusal(question: QuestionVars, reason: str) -> RequestError:
    return RequestError(f"Cannot ask question {unescape(question['name'])!r}: {reason}.")


def _reworded(question: QuestionVars) -> QuestionVars:
    """A question of the same shape, with none of the caller's words."""
    others = [f"{UNUSED_CHAR}{at}" for at in range(len(question["options"]))]
    options = others if question["type"] == "choice" else question["options"]
    return question | {
        "name": UNUSED_CHAR,
        "instructions": UNUSED_CHAR,
        "options": options,
        "descriptions": others,
    }
