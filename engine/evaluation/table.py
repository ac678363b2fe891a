"""CSV and TSV files: a header, then a state and its labels on each row."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from engine.errors import SettingError
from engine.evaluation.gold import folded
from engine.evaluation.rows import (
    MAX_LINE_CHARS,
    NOT_UTF8,
    BadRow,
    Questions,
    Row,
    is_utf8,
    make_row,
    read_lines,
)

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines
FIELD_PREFIX = "state."


@dataclass(frozen=True)
class Columns:
    """Positions in a row."""

    id: int | None
    state: int | dict[str, int]
    labels: dict[str, int]

    @classmethod
    def of(cls, header: list[str], questions: Questions) -> Self:
        """Other columns are ignored and never joined to the state, where they could give away the answer."""
        free = {at: name for at, name in enumerate(header) if name}

        def take(name: str) -> int | None:
            found = [at for at in free if _folded(free[at]) == _folded(name)]
            if len(found) > 1:
                found = [at for at in found if free[at] == name] or found
            if len(found) > 1:
                raise SettingError(f"two columns are named {name!r}")
            if not found:
                return None
            del free[found[0]]
            return found[0]

        state = take("state")
        labels = {name: at for name in questions if (at := take(name)) is not None}
        identity = take("id")
        fields = {name[len(FIELD_PREFIX) :]: at for at, name in free.items() if _is_field(name)}
        if len(fields) < sum(map(_is_field, free.values())):
            raise SettingError(f"two {FIELD_PREFIX!r} columns have the same name")
        if state is not None and fields:
            raise SettingError("have either a 'state' column or 'state.NAME' columns, not both")
        if state is None and not fields and len(free) != 1:
            raise SettingError(
                f"cannot tell which column of {list(free.values())} holds the state: "
                "name it 'state', or name several 'state.NAME'"
            )
        return cls(identity, state if state is not None else fields or next(iter(free)), labels)

    def id_in(self, cells: list[str]) -> str | None:
        return None if self.id is None else cells[self.id]

    def read(self, cells: list[str]) -> dict[str, Any]:
        if isinstance(self.state, int):
            state: str | dict[str, str] = cells[self.state]
        else:
            state = {name: cells[at] for name, at in self.state.items()}
        if not any(state.values() if isinstance(state, dict) else state):
            raise SettingError("the state is empty")
        gold = {name: cells[at] for name, at in self.labels.items() if cells[at]}
        return {"id": self.id_in(cells), "state": state, "gold": gold}


def table_rows(path: Path, questions: Questions) -> Iterator[Row | BadRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    lines = read_lines(path, any_bytes=True)
    opening = list(islice(lines, HEADER_WITHIN))
    skipped, separator = find_header(path, opening, questions)
    records = read_records(path, chain(opening[skipped:], lines), separator, skipped)
    line, header = next(records)
    try:
        _require_utf8(header)
        columns = Columns.of(header, questions)
    except SettingError as error:
        raise BadRow(path, line, error) from None
    width = max(at for at, name in enumerate(header, 1) if name)
    for line, cells in records:
        if not any(cells) or cells == header:
            continue
        cells += [""] * (width - len(cells))
        try:
            _require_utf8(cells)
            if any(cells[width:]):
                raise SettingError(f"more cells than the header has; quote text that holds {separator!r}")
            fields = columns.read(cells)
        except SettingError as error:
            yield BadRow(path, line, error, columns.id_in(cells))
        else:
            yield make_row(path, line, fields | {"questions": questions})


def find_header(path: Path, lines: list[str], questions: Questions) -> tuple[int, str]:
    """The line, from 0, and the separator that give the most known names. Any line above is a title."""
    known = {_folded(name) for name in ("id", "state", *questions)}

    def names(candidate: tuple[int, str]) -> int:
        at, separator = candidate
        cells = next(csv.reader([lines[at]], delimiter=separator, skipinitialspace=True), [])
        return len({_folded(cell) for cell in cells if _folded(cell) in known or _is_field(cell.strip())})

    best = max(((at, mark) for at in range(len(lines)) for mark in SEPARATORS), key=names, default=None)
    if best is None or not names(best):
        if lines and not is_utf8(lines[0]):
            raise BadRow(path, 1, NOT_UTF8)
        raise SettingError(f"{path} has no header: name a column 'state', and one after each question's id")
    return best


def read_records(
    path: Path, lines: Iterator[str], separator: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(path, line, f"{error}; check this row's quotation marks") from None


def _require_utf8(cells: list[str]) -> None:
    if not all(map(is_utf8, cells)):
        raise SettingError(NOT_UTF8)


def _is_field(name: str) -> bool:
    return name.lower().startswith(FIELD_PREFIX)


def _folded(name: str) -> str:
    return folded(re.sub(r"[\s_-]+", " ", name))
