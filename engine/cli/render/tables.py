"""Tables and lines on a terminal. Users' text is never read as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine.cli.render.text import printable

_PIPED_WIDTH = 240  # so that a row stays one line


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, names: int = 1) -> None:
    """Print a table. The first `names` columns align left, and the rest, which hold figures, right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(headings):
        table.add_column(Text(printable(heading)), overflow="fold", justify="left" if at < names else "right")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH).print(table, "")


def print_line(text: str = "", style: str = "") -> None:
    """Print one line, which is never wrapped."""
    Console().print(Text(printable(text), style), soft_wrap=True)
