"""Questions written as --noul, --choice and --score."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from engine.cli.inputs.options import FORMS
from engine.errors import RequestError
from engine.schema import Request, parse_request
from engine.schema.decode import unique_keys


def request_from_flags(
    state: str, nouls: Sequence[str], choices: Sequence[str], scores: Sequence[str]
) -> Request:
    flags = {"noul": nouls, "choice": choices, "score": scores}
    questions = [_question(kind, flag) for kind, given in flags.items() for flag in given]
    return parse_request({"state": state, "questions": unique_keys(questions)})


def _question(kind: str, flag: str) -> tuple[str, dict[str, Any]]:
    def part(text: str) -> str:
        if not text.strip():
            raise RequestError(f"--{kind} {flag!r} has a part missing; write it as {FORMS[kind]!r}")
        return text.strip()

    name, _, rest = flag.partition("=")
    if kind == "noul":
        return part(name), {"type": kind, "instructions": part(rest)}
    # The last bar, so that a question can quote a shell pipeline as it is.
    *question, listed = _split(rest, "|")
    items = _split(listed, ",")
    criteria: object
    if kind == "choice":
        criteria = unique_keys([(part(key), description) for key, description in _options(items)])
    else:
        criteria = [part(_unescape(item)) for item in items]
    instructions = part(_unescape("|".join(question)))
    return part(name), {"type": kind, "instructions": instructions, "criteria": criteria}


def _options(items: list[str]) -> Iterator[tuple[str, str | None]]:
    for item in items:
        key, *description = _split(item, ":")
        yield _unescape(key), _unescape(":".join(description)).strip() or None


def _split(text: str, separator: str) -> list[str]:
    return re.split(rf"(?<!\\){re.escape(separator)}", text)


def _unescape(text: str) -> str:
    return re.sub(r"\\([|,:])", r"\1", text)
