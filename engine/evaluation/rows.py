"""Requests from a JSON Lines or CSV file, one row at a time. The file is read once and never held whole."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from engine.decode import decode_json
from engine.errors import RequestError, SettingError
from engine.schema import Question, Request, parse_request

MAX_LINE_CHARS = 32 * 2**20
TABLE_SUFFIXES = (".csv", ".tsv")
NOT_UTF8 = "this is not UTF-8 text; save the file as UTF-8"

_STRAY_BYTE = re.compile("[\udc80-\udcff]")

Questions = Mapping[str, Question]


class BadRow(SettingError):
    def __init__(self, path: Path, line: int, reason: object, id: object = None) -> None:
        super().__init__(f"{path}, line {line}: {reason}")
        self.line, self.reason, self.id = line, str(reason), id


@dataclass(frozen=True)
class Row:
    line: int  # where it starts, from 1
    id: str
    request: Request
    fields: dict[str, Any]  # the line's object; of a table, the label cells under "gold"


def read_questions(path: Path) -> Questions:
    """A JSON file that holds questions by id, or a whole request."""
    try:
        questions = decode_json(path.read_bytes())
        inner = questions.get("questions") if isinstance(questions, dict) else None
        if isinstance(inner, dict) and not isinstance(inner.get("type"), str):
            questions = inner
        return parse_request({"state": "", "questions": questions}).questions
    except RequestError as error:
        raise SettingError(f"{path}: {str(error).removeprefix('request: ')}") from None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def read_rows(path: Path, questions: Questions | None = None) -> Iterator[Row | BadRow]:
    """A bad row is yielded, so that the caller can go on. A fault that spoils the rest is raised."""
    from engine.evaluation.table import table_rows

    if not is_table(path):
        return _json_rows(path, questions)
    if questions is None:
        raise SettingError(f"{path} is a table, so it needs a questions file: add --questions FILE")
    return table_rows(path, questions)


def read_lines(path: Path, *, any_bytes: bool = False) -> Iterator[str]:
    """With `any_bytes`, it is for the caller to ask `is_utf8`."""
    for line, text in enumerate(_lines(path), 1):
        if isinstance(text, BadRow):
            raise text
        if not (any_bytes or is_utf8(text)):
            raise BadRow(path, line, NOT_UTF8)
        yield text


def is_utf8(text: str) -> bool:
    return text.isascii() or not _STRAY_BYTE.search(text)


def _lines(path: Path) -> Iterator[str | BadRow]:
    # Bad bytes are let through and found line by line, because the decoder works ahead in blocks.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line in count(1):
            if not (text := file.readline(MAX_LINE_CHARS + 1)):
                return
            if len(text) <= MAX_LINE_CHARS:
                yield text
                continue
            yield BadRow(path, line, f"a line should have at most {MAX_LINE_CHARS:,} characters")
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE_CHARS)


def make_row(path: Path, line: int, fields: dict[str, Any]) -> Row | BadRow:
    try:
        request = parse_request(fields)
    except RequestError as error:
        return BadRow(path, line, error, fields.get("id"))
    name = fields.get("id")
    return Row(line, f"line {line}" if name in (None, "") else str(name), request, fields)


def _json_rows(path: Path, questions: Questions | None) -> Iterator[Row | BadRow]:
    for line, text in enumerate(_lines(path), 1):
        if isinstance(text, BadRow):
            yield text
            continue
        text = text.lstrip("\ufeff").strip()  # files joined with cat keep their byte-order marks
        if not text or text.startswith("#"):
            continue
        if not is_utf8(text):
            yield BadRow(path, line, NOT_UTF8, _id_in(text))
            continue
        if not text.startswith("{") or text == "{":
            yield BadRow(
                path, line, "a line should hold one whole JSON object (a table is named .csv or .tsv)"
            )
            continue
        try:
            fields = decode_json(text.encode())
        except RequestError as error:
            reason = str(error).removeprefix("request: ").replace("line 1 column", "column")
            yield BadRow(path, line, reason, _id_in(text))
            continue
        if questions is None:
            yield make_row(path, line, fields)
        elif "questions" in fields:
            reason = "this line has its own questions, so leave out the questions file"
            yield BadRow(path, line, reason, fields.get("id"))
        else:
            yield make_row(path, line, fields | {"questions": questions})


def _id_in(text: str) -> object:
    """A line that is refused for a repeated key or a stray byte still has an id."""
    try:
        return json.loads(text).get("id")
    except (ValueError, AttributeError, RecursionError):
        return None
