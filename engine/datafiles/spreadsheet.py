"""Writing CSV and TSV that a spreadsheet can open without running any cell as a formula."""

import csv
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path

MAX_COLUMNS = 2**14  # as in Excel

_FORMULA = re.compile(r"[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # also the full-width forms
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?", re.ASCII)


def table_bytes(path: Path, rows: Iterable[Iterable[object]]) -> Iterator[bytes]:
    """Encode the rows one at a time: as TSV if that is the suffix of `path`, and otherwise as CSV."""
    buffer, separator = StringIO(), "\t" if path.suffix.lower() == ".tsv" else ","
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    yield BOM_UTF8  # without it, Excel takes the text for the system's code page
    for row in rows:
        writer.writerow(map(_cell, row))
        yield buffer.getvalue().encode(errors="backslashreplace")
        buffer.seek(0)
        buffer.truncate()


def _cell(value: object) -> object:
    if value is None or type(value) in (int, float):
        return value
    is_json = isinstance(value, bool | dict | list)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    # A spreadsheet shows a cell that starts with an apostrophe as text.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
