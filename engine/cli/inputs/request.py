"""The request that a command was given: in a file, on standard input or as flags."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.cli.inputs.options import FORMS
from engine.datafiles.text import read_whole, refuse_binary
from engine.errors import RequestError
from engine.schema import Request, parse_request
from engine.schema.decode import decode_request, unique_keys


def read_request(file: Path | None, state: str | None, **flags: list[str] | None) -> Request:
    """The request from --state and the question flags, by type, or else from the file or standard input."""
    asked = [(kind, flag) for kind, given in flags.items() for flag in given or ()]
    if state is not None or asked:
        if file is not None:
            raise RequestError("give either a request file or --state with questions, not both")
        if state is None or not asked:
            raise RequestError("--state and at least one --noul, --choice or --score go together")
        questions = unique_keys([_question(kind, flag) for kind, flag in asked])
        return parse_request({"state": state, "questions": questions})
    if file is not None and str(file) != "-":
        return decode_request(read_whole(file))
    if file is None and sys.stdin.isatty():
        raise RequestError("nothing to ask: give a request file, pipe one in, or use --state; see --help")
    refuse_binary("standard input", data := sys.stdin.buffer.read())
    return decode_request(data)


def _question(kind: str, flag: str) -> tuple[str, dict[str, Any]]:
    def part(text: str) -> str:
        if not text.strip():
            raise RequestError(f"--{kind} {flag!r} has a part missing; write it as {FORMS[kind]!r}")
        return text.strip()

    name, _, rest = flag.partition("=")
    if kind == "noul":
        return part(name), {"type": kind, "instructions": part(rest)}
    # Split at the last bar, so that a question can quote a shell pipeline unescaped.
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
