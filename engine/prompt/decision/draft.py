"""One request's prompts, with what they share tokenised once.

A template can write anything anywhere, so what prompts share is found by rendering: with other words in the
question, to see where the question starts, and with a longer state, to see where a conversation grows.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from engine.errors import RequestError
from engine.prompt import wording
from engine.prompt.decision.encoder import FencedEncoder
from engine.prompt.decision.fences import FORGED, MARK, Fences, offsets, without_fences
from engine.prompt.decision.layout import ChatLayout, Layout, Listing, State
from engine.prompt.decision.trial import MANY_MARKS, describe
from engine.prompt.tokenizing.cancel import stop_if_abandoned
from engine.schema import Text
from engine.tokens import shared_length

_OTHER = "\ue000"  # no real text starts with it


class Draft:
    def __init__(
        self,
        state: Text,
        layout: Layout,
        fences: Fences,
        encoder: FencedEncoder,
        refuse_if_huge: Callable[[str, str], None],
    ) -> None:
        self._layout, self._fences, self._encoder = layout, fences, encoder
        self._refuse_if_huge = refuse_if_huge
        self._state = State(fences.around(state))
        blunt = fences.blunt(self._state.value)
        self._blunt_state = self._state if blunt == self._state.value else State(blunt)
        # Text up to the question, and its tokens. There are several if, say, the type comes before the state.
        self._stems: dict[str, list[int]] = {}

    def tokens(self, listing: Listing) -> tuple[list[int], list[int]]:
        """A prompt as a stem, which other prompts share and no one may change, and the rest."""
        question, encoder = self._fences.around(listing), self._encoder
        whole = self._render(self._state, question)
        text = _up_to_answer(whole, question)
        fitting = (stem for stem in self._stems if text.startswith(stem) and encoder.can_cut(text, len(stem)))
        stem = next(fitting, None)
        self._refuse_forgery(whole, question, max(len(stem or "") - encoder.reach, 0))
        if stem is None:
            stem = self._shared(text, self._state, _reworded(question))
            self._refuse_if_huge("The state", without_fences(stem))
            self._stems[stem] = encoder.encode(stem)
        self._refuse_if_huge(f"Question {listing['name']!r}", without_fences(text[len(stem) :]))
        return self._stems[stem], encoder.encode(text, len(stem))

    def cache_points(self, listing: Listing, prefix: list[int]) -> list[int]:
        """Where in the prefix the state, or one of its large fields, would part from a longer one."""
        question = self._fences.around(listing)
        text = _up_to_answer(self._render(self._state, question), question)
        kept = (self._shared(text, State(later), question) for later in _later_states(self._state.value))
        return sorted({shared_length(prefix, self._encoder.encode(part)) for part in kept} - {0, len(prefix)})

    def lists_options(self, listing: Listing) -> bool:
        """Whether the prompt says which option is where. If not, the labels mean the same in any order."""
        question = _reworded(self._fences.around(listing))
        key = "descriptions" if listing["type"] == "score" else "options"
        turned = cast(Listing, question | {key: cast(Any, question)[key][::-1]})
        with suppress(RequestError):
            return isinstance(self._layout, ChatLayout) or (
                self._render(self._state, question) != self._render(self._state, turned)
            )
        return False

    def _render(self, state: State, question: Listing) -> str:
        stop_if_abandoned()
        try:
            return self._layout.render(state, question)
        except Exception as error:  # a template can raise anything
            raise _refusal(question, f"the decision template fails with {describe(error)}") from None

    def _shared(self, text: str, state: State, question: Listing) -> str:
        """The part of `text`, up to a cut, that another prompt also starts with."""
        with suppress(RequestError):  # the other is made up, so the template is free to refuse it
            return text[: self._encoder.last_cut(text, shared_chars(text, self._render(state, question)))]
        return ""

    def _refuse_forgery(self, text: str, question: Listing, start: int) -> None:
        """A template that joins or changes strings can assemble a control token, which has no fence."""
        blunt = self._fences.blunt(question)
        if self._blunt_state is self._state and blunt == question:
            return
        harmless = self._render(self._blunt_state, blunt)
        start = start if len(harmless) == len(text) else 0
        if self._fences.count_outside(text, start) > self._fences.count_outside(harmless, start):
            raise _refusal(question, f"the decision template fails, as {FORGED}")


def shared_chars(a: str, b: str) -> int:
    """`shared_length` for long texts: it compares them in blocks."""
    at, block = 0, 1024
    while at < len(a) and a[at : at + block] == b[at : at + block]:
        at += block
    return min(at + shared_length(*(list(map(ord, text[at : at + block])) for text in (a, b))), len(a))


def _up_to_answer(text: str, question: Listing) -> str:
    end, *later_marks = offsets(MARK, text) or [len(text)]
    if later_marks:
        raise _refusal(question, MANY_MARKS)
    return text[:end]


def _refusal(question: Listing, reason: str) -> RequestError:
    return RequestError(f"Cannot ask question {without_fences(question['name'])!r}: {reason}.")


def _reworded(question: Listing) -> Listing:
    """Of the same shape, with none of the caller's words."""
    others = [f"{_OTHER}{at}" for at in range(len(question["options"]))]
    options = others if question["type"] == "choice" else question["options"]
    return question | {"name": _OTHER, "instructions": _OTHER, "options": options, "descriptions": others}


def _later_states(state: Any) -> list[Any]:
    """The state grown at its end, and at the end of each field that `wording` counts as large."""

    def is_large(field: Any) -> bool:
        return len(wording.opening(field, wording.LARGE_FIELD_CHARS)) >= wording.LARGE_FIELD_CHARS

    states: list[Any] = []
    if isinstance(state, dict):
        fields = islice(state.items(), wording.MAX_FIELDS_SEARCHED)
        large = islice(((key, field) for key, field in fields if is_large(field)), wording.MAX_FIELD_MARKS)
        states = [state | {key: _grown(field)} for key, field in large]
    elif isinstance(state, list) and is_large(state[:1]):
        states = [[_grown(state[0]), *state[1:]]]
    return [*states, _grown(state)]


def _grown(value: Any, *, repeat: bool = True) -> Any:
    """Longer in every way that its end can grow, since a template may write only some of them."""
    if isinstance(value, str):
        return value + _OTHER
    if isinstance(value, list) and value:
        return [*value[:-1], _grown(value[-1], repeat=False), *value[-1:] * repeat]
    if isinstance(value, dict) and value:
        last = next(reversed(value))
        return value | {last: _grown(value[last], repeat=repeat), _OTHER: ""}
    return [_OTHER] if value == [] else value
