"""An input file's rows, good or bad, each with its id."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.datafiles.columns import Questions, Reading
from engine.datafiles.rows import DEFAULT_READING, Rows, read_rows
from engine.errors import RequestError
from engine.schema import Request


@dataclass(frozen=True)
class Item:
    """A row without its cells, to be sent to another process."""

    line: int  # where it starts, from 1; in Parquet, the row's number
    id: Any  # as the row has it, or None
    request: Request | RequestError


@dataclass(frozen=True)
class Input:
    """The input file and how to read it. Each method reads it from the start."""

    path: Path
    questions: Questions | None = None
    reading: Reading = DEFAULT_READING

    def rows(self) -> Rows:
        return read_rows(self.path, self.questions, self.reading)

    def items(self) -> Iterator[Item]:
        return (Item(row.line, row.id, row.request) for row in self.rows())


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
