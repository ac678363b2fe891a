"""A table, whatever its format: a header and rows of cells."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, TypeVar
from unicodedata import normalize

from engine.errors import SettingError

TEXT_SUFFIXES = (".csv", ".tsv")
_NAMES_SHOWN = 12

_Cells = TypeVar("_Cells", covariant=True)


@dataclass(frozen=True)
class Record(Generic[_Cells]):
    line: int  # where it starts, from 1; in Parquet, the row's number
    cells: _Cells
    fault: str | None = None  # why it cannot be used; `cells` is then what could be read


@dataclass(frozen=True)
class Table:
    where: str  # the file, and the header's line, to start a message with
    header: list[str]
    records: Iterator[Record[Sequence[Any]]]  # each with a cell for every column


@dataclass(frozen=True)
class Expected:
    """What the header of a text table is recognised by."""

    named: Sequence[str]  # the columns that the user's options name
    weight: Callable[[str], int]  # of a cell: 2 for the name of the main column, 1 for another known name
    advice: str  # what to do if there is no such header


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (*TEXT_SUFFIXES, ".parquet")


def read_table(path: Path, encoding: str | None, expected: Expected) -> Table:
    if path.suffix.lower() in TEXT_SUFFIXES:
        from engine.datafiles.delimited import read_delimited

        return read_delimited(path, encoding, expected)
    if encoding is not None:
        raise SettingError(f"{path} is Parquet, which takes no --encoding")
    if find_spec("pyarrow") is None:
        raise SettingError("a Parquet file needs an extra: pip install 'forkscore[parquet]'")
    from engine.datafiles.parquet import read_parquet

    return read_parquet(path)


def take_column(free: dict[int, str], name: str) -> int | None:
    """Remove the column of this name from `free`, and return its position."""
    found = [at for at in free if column_key(free[at]) == column_key(name)]
    if len(found) > 1:
        found = [at for at in found if free[at] == name] or found
    if len(found) > 1:
        raise SettingError(f"two columns are named {name!r}")
    if not found:
        return None
    del free[found[0]]
    return found[0]


def cell_text(cell: object) -> str:
    """Empty for Parquet's null and NaN."""
    return "" if cell is None or cell != cell else str(cell).strip()


def folded(name: str) -> str:
    """Equal for names that differ only in case, outer spaces or how their accents are encoded."""
    return normalize("NFD", name.strip()).casefold()


def column_key(name: str) -> str:
    """In a column's name, spaces, hyphens and underscores are also alike."""
    return folded(re.sub(r"[\s_-]+", " ", name))


def listed(names: Sequence[str]) -> str:
    shown = [repr(name[:40]) for name in names[:_NAMES_SHOWN]]
    return ", ".join([*shown, "…"] if len(names) > _NAMES_SHOWN else shown)
