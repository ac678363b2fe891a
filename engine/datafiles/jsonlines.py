"""JSON Lines: one object on each line. Blank lines and # lines are skipped."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.datafiles.table import RawRow
from engine.datafiles.text import BadRow, read_lines
from engine.errors import RequestError
from engine.schema.decode import decode_json

_ONE_OBJECT = "a line should hold one whole JSON object"


def read_objects(path: Path, encoding: str | None = None) -> Iterator[RawRow[dict[str, Any]]]:
    """Yield each line's object or fault. Raises BadRow if the first line shows another file format."""
    is_first = True
    for line, text in enumerate(read_lines(path, encoding), 1):
        if isinstance(text, BadRow):
            yield RawRow(line, {}, text.reason)
        elif (text := text.strip()) and not text.startswith("#"):
            if is_first and (cause := _other_form(text)):
                raise BadRow(path, line, f"{_ONE_OBJECT}, but {cause}")
            is_first = False
            yield _raw_row(line, text)


def _other_form(first: str) -> str | None:
    if first.startswith("["):
        return "this file is a JSON array; convert it with jq -c '.[]'"
    if not first.startswith("{"):
        return "this is not JSON (a table is named .csv, .tsv or .parquet)"
    if first.endswith((",", "[", "{")):
        return "this JSON goes on over several lines; jq -c puts each object on one"
    return None


def _raw_row(line: int, text: str) -> RawRow[dict[str, Any]]:
    if not text.startswith("{"):
        return RawRow(line, {}, _ONE_OBJECT)
    try:
        return RawRow(line, decode_json(text.encode(errors="surrogatepass"), encoding="utf-8"))
    except RequestError as error:
        fault = str(error).removeprefix("request: ").replace("line 1 column", "column")
    try:  # a line that is refused for a repeated key still has an id
        return RawRow(line, json.loads(text), fault)
    except (ValueError, RecursionError):
        return RawRow(line, {}, fault)
