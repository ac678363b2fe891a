"""A request's state as text, and its cache points: the places where a later request is likely to diverge.

Those are the end of the state, where a conversation grows, and the ends of its first few large fields. The
built-in prompt computes their offsets. A checkpoint's template can put the state anywhere, so there they are
found by rendering longer states.
"""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from engine.prompt.tokenizing.encoder import last_cut
from engine.prompt.wording import CRITERION, as_text
from engine.schema import Text

# A hybrid model keeps a whole recurrent state at each cache point, so there are few.
LARGE_FIELD_CHARS = 512
MAX_LARGE_FIELDS = 3
MAX_FIELDS_SEARCHED = 32

UNUSED_CHAR = "\ue000"  # a private-use character, which no real text starts with


def opening(state: Text, chars: int) -> str:
    """About the first `chars` characters of a state's strings, found without writing the rest out."""
    parts = []
    for text in _strings(state):
        parts.append(text[:chars])
        if (chars := chars - len(text)) <= 0:
            break
    return " ".join(parts)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from _strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def state_sections(state: Text) -> list[str]:
    """The built-in prompt's text from EVIDENCE to the first question, split at the cache points."""
    body = as_text(state)
    text = f"\n{body}{CRITERION}"
    ends = [*_large_field_ends(state), _open_length(body)]
    cuts = {0, *(last_cut(text, 1 + end) for end in ends), len(text)}
    return [text[start:end] for start, end in pairwise(sorted(cuts))]


def _large_field_ends(state: Text) -> list[int]:
    """Offsets in the state's JSON. In a list only the first item counts, as a chat's system message."""
    fields: list[Text] = [state[:1]] if isinstance(state, list) else []
    if isinstance(state, dict):
        fields = [{key: state[key]} for key in islice(state, MAX_FIELDS_SEARCHED)]
    ends, start = [], 0
    for field in map(as_text, fields):
        if len(field) >= LARGE_FIELD_CHARS:
            ends.append(start + _open_length(field))
        start += len(field)  # its two brackets are as long as the ", " between fields
    return ends[:MAX_LARGE_FIELDS]


def _open_length(text: str) -> int:
    """The length without closing brackets: the part that stays when a list or an object grows."""
    return len(text.rstrip("]}"))


def grown_states(state: Text) -> list[Text]:
    """For each cache point, a copy of the state that is longer there."""

    def is_large(field: Any) -> bool:
        return len(opening(field, LARGE_FIELD_CHARS)) >= LARGE_FIELD_CHARS

    states: list[Text] = []
    if isinstance(state, dict):
        large = (key for key in islice(state, MAX_FIELDS_SEARCHED) if is_large(state[key]))
        states = [state | {key: _grown(state[key])} for key in islice(large, MAX_LARGE_FIELDS)]
    elif isinstance(state, list) and is_large(state[:1]):
        states = [[_grown(state[0]), *state[1:]]]
    return [*states, _grown(state)]


def _grown(value: Any, *, repeat: bool = True) -> Any:
    """The value extended at every level of its end, since a template may write only some of the levels."""
    if isinstance(value, str):
        return value + UNUSED_CHAR
    if isinstance(value, list) and value:
        grown = [*value[:-1], _grown(value[-1], repeat=False)]
        return [*grown, value[-1]] if repeat else grown
    if isinstance(value, dict) and value:
        last = next(reversed(value))
        return value | {last: _grown(value[last], repeat=repeat), UNUSED_CHAR: ""}
    return [UNUSED_CHAR] if value == [] else value
