"""The words of the prompt. Every string made here starts and ends at a seam."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, pairwise

from engine.prompt.tokenizing.seams import last_seam
from engine.schema import Question, Text

# Calibrations depend on these words. To change one, make it one of the `PromptChoices`.
SYSTEM = "Judge the evidence by the criterion. Reply with the answer only."
EVIDENCE = "# Evidence"
CRITERION = "\n\n# Criterion"
DEFAULT_INSTRUCTIONS = "Which option fits the evidence best?"
KEYWORD_CUE = "Keywords:"

# A cache may keep a whole recurrent state at each mark, so there are few.
LARGE_FIELD_CHARS = 512
MAX_FIELD_MARKS = 3
MAX_FIELDS_SEARCHED = 32

_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def state_sections(state: Text) -> list[str]:
    """The text from EVIDENCE to the first question, cut where a later request is likely to diverge."""
    body = _written(state)
    text = f"\n{body}{CRITERION}"
    ends = [*_large_field_ends(state), _open_length(body)]
    cuts = {0, *(last_seam(text, 1 + end) for end in ends), len(text)}
    return [text[start:end] for start, end in pairwise(sorted(cuts))]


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


def _large_field_ends(state: Text) -> list[int]:
    """Offsets in the state's JSON. Of a list only the first item counts: a chat's system message."""
    if isinstance(state, str):
        return []
    fields: Sequence[Text] = (
        [{key: value} for key, value in islice(state.items(), MAX_FIELDS_SEARCHED)]
        if isinstance(state, dict)
        else [state[:1]]
    )
    ends, start = [], 0
    for field in map(_json, fields):
        if len(field) >= LARGE_FIELD_CHARS:
            ends.append(start + _open_length(field))
        start += len(field)  # its two brackets are as long as the ", " between fields
    return ends[:MAX_FIELD_MARKS]


def _open_length(text: str) -> int:
    """The length without closing brackets: the part that stays when a list or an object grows."""
    return len(text.rstrip("]}"))


def descriptions(question: Question) -> list[Text | None]:
    """In the order of the answer's probabilities."""
    if question.type == "noul":
        sides = question.criteria or {}
        return [sides.get("true"), sides.get("false")]
    return list(question.criteria.values() if question.type == "choice" else question.criteria)


def options(question: Question, unnamed: Collection[int] = ()) -> list[str]:
    """What each label stands for. unnamed: options whose label is their key, which is then not repeated."""
    if question.type == "score":
        return [_written(level) for level in question.criteria]
    names = ["Yes", "No"] if question.type == "noul" else map(_name, question.criteria)
    return [
        _written(description) if description and at in unnamed else _described(name, description)
        for at, (name, description) in enumerate(zip(names, descriptions(question), strict=True))
    ]


def asking(question: Question) -> str:
    """The text after CRITERION, up to the options."""
    return f"\n{_written(question.instructions or DEFAULT_INSTRUCTIONS)}"


def listed(asked: str, labelled: Iterable[tuple[str, str]]) -> tuple[str, str]:
    """A question in two parts: its orders share the first, and many questions share the second."""
    lines = [f"{label}. {option}" for label, option in labelled]
    first_label, space, rest = "\n".join(lines).partition(" ")
    return f"{asked}\n{first_label}", space + rest


def yes_or_no(asked: str, sides: Sequence[tuple[str, Text | None]]) -> tuple[str, str]:
    """A yes/no question in two parts, like `listed`. sides: each word and its description, in order."""
    (first, _), (second, _) = sides
    lines = [_described(*side) for side in sides] if any(description for _, description in sides) else []
    return "\n".join([asked, *lines, "Answer"]), f" {first} or {second}."


def _described(name: str, description: Text | None) -> str:
    return f"{name}: {_written(description)}" if description else name


def _name(key: str) -> str:
    """Quoted when, written bare, it could pass for another key, or for a key and its description."""
    is_bare = key and key == key.strip() and key.isprintable() and ": " not in key and key[0] != '"'
    return key if is_bare else _json(key)


def _written(text: Text) -> str:
    return text if isinstance(text, str) else _json(text)
