"""An input file's rows, good or bad, each with its id."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from engine.errors import RequestError, SettingError
from engine.evaluation.rows import BadRow, Questions, Row, read_rows
from engine.schema import Request


@dataclass(frozen=True)
class Item:
    line: int  # where it starts, from 1; in Parquet, the row's number
    id: Any  # as the row has it, or None
    request: Request | RequestError


def read_items(path: Path, questions: Questions | None = None) -> Iterator[Item]:
    if path.suffix.lower() != ".parquet":
        return map(_item, read_rows(path, questions))
    if questions is None:
        raise SettingError(f"{path} is a table, so it needs a questions file: add --questions FILE")
    if find_spec("pyarrow") is None:
        raise SettingError("a Parquet file needs an extra: pip install 'forkscore[parquet]'")
    from engine.batch.parquet import parquet_items

    return parquet_items(path, questions)


def require_a_request(path: Path, items: Iterator[Item]) -> None:
    """If every row is bad, the fault is the file's: another format or encoding, or no questions."""
    first = next(items, None)
    if first and not any(isinstance(item.request, Request) for item in chain([first], items)):
        raise SettingError(f"{path} has no usable row. Line {first.line}: {first.request}")


def _item(row: Row | BadRow) -> Item:
    if isinstance(row, Row):
        return Item(row.line, row.fields.get("id"), row.request)
    return Item(row.line, row.id, RequestError(row.reason))
