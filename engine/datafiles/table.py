"""What CSV, TSV and Parquet files have in common: a header, rows of cells, and columns found by name."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from unicodedata import normalize

from engine.errors import SettingError

TEXT_SUFFIXES = (".csv", ".tsv")
_NAMES_SHOWN = 12

_Cells = TypeVar("_Cells", covariant=True)


@dataclass(frozen=True)
class RawRow(Generic[_Cells]):
    """A table's row or a JSON line as it was read, before any meaning is given to it."""

    line: int  # where it starts, from 1; in Parquet, the row's number
    cells: _Cells
    fault: str | None = None  # why the row cannot be used; `cells` then holds what could be read


@dataclass(frozen=True)
class TableFile:
    """An open table. Its rows are read lazily, once."""

    where: str  # the file and the header's line, as error messages name them
    header: list[str]
    rows: Iterator[RawRow[Sequence[Any]]]  # each with a cell for every column


@dataclass(frozen=True)
class HeaderHints:
    """How to tell the header of a CSV or TSV file from the title lines above it and the rows below."""

    named: Sequence[str]  # the columns that the user's options name
    weight: Callable[[str], int]  # 2 for the main column's name, 1 for another known name, otherwise 0
    advice: str  # ends the error message if no header is found


def is_table(path: Path) -> bool:
    """Whether the suffix names a table. Any other file is read as JSON Lines."""
    return path.suffix.lower() in (*TEXT_SUFFIXES, ".parquet")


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
    """The cell as stripped text, which is empty for Parquet's null and NaN."""
    return "" if cell is None or cell != cell else str(cell).strip()


def folded(name: str) -> str:
    """A key that ignores a name's case, its outer spaces and how its accents are encoded."""
    return normalize("NFD", name.strip()).casefold()


def column_key(name: str) -> str:
    """As `folded`, and also treating spaces, hyphens and underscores as one."""
    return folded(re.sub(r"[\s_-]+", " ", name))


def listed(names: Sequence[str]) -> str:
    """Quoted names for a message, shortened if they are long or many."""
    shown = [repr(name[:40]) for name in names[:_NAMES_SHOWN]]
    return ", ".join([*shown, "…"] if len(names) > _NAMES_SHOWN else shown)
