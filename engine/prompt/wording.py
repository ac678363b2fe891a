"""The words of the built-in prompt. Every string made here starts and ends at a safe cut."""

import json
from collections.abc import Collection, Iterable, Sequence

from engine.schema import Question, Text

# Calibrations depend on these words. To change one, make it one of the `PromptChoices`.
SYSTEM = "Judge the evidence by the criterion. Reply with the answer only."
EVIDENCE = "# Evidence"
CRITERION = "\n\n# Criterion"
DEFAULT_INSTRUCTIONS = "Which option fits the evidence best?"
KEYWORD_CUE = "Keywords:"

_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def as_text(value: Text) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else _json(value)


def descriptions(question: Question) -> list[Text | None]:
    """The options' descriptions, in the order of the answer's probabilities."""
    if question.type == "noul":
        sides = question.criteria or {}
        return [sides.get("true"), sides.get("false")]
    return list(question.criteria.values() if question.type == "choice" else question.criteria)


def options(question: Question, unnamed: Collection[int] = ()) -> list[str]:
    """What each label stands for. unnamed: options whose label is their key, which is then not repeated."""
    if question.type == "score":
        return [as_text(level) for level in question.criteria]
    names = ["Yes", "No"] if question.type == "noul" else map(_name, question.criteria)
    return [
        as_text(description) if description and at in unnamed else _described(name, description)
        for at, (name, description) in enumerate(zip(names, descriptions(question), strict=True))
    ]


def asking(question: Question) -> str:
    """The text after CRITERION, up to the options."""
    return f"\n{as_text(question.instructions or DEFAULT_INSTRUCTIONS)}"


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
    return f"{name}: {as_text(description)}" if description else name


def _name(key: str) -> str:
    """The key, quoted if it could otherwise be mistaken for another key, or for a key and a description."""
    is_bare = key and key == key.strip() and key.isprintable() and ": " not in key and key[0] != '"'
    return key if is_bare else _json(key)
