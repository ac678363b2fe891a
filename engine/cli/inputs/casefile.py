"""The options for reading a user's file, which batch, eval, calibrate, replay and label share."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from engine.cli.render.text import printable

if TYPE_CHECKING:
    from engine.evaluation.cases import Case

Cases = Annotated[Path, Argument(metavar="CASES", help="JSON Lines, CSV, TSV, Parquet or labelled receipts.")]
Questions = Annotated[
    Path | None, Option(metavar="FILE", help="The questions, as JSON, for rows that have none.")
]
StateColumn = Annotated[
    list[str] | None,
    Option("--state-column", metavar="NAME", help="The column that the model reads. Repeatable."),
]
IdColumn = Annotated[
    str | None, Option("--id-column", metavar="NAME", help="The column that names each row. Default: id.")
]
Encoding = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", help="The file's encoding, such as cp1252. Default: UTF-8."),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def read(
    file: Path,
    questions: Path | None,
    state_columns: list[str] | None,
    id_column: str | None,
    encoding: str | None,
) -> "list[Case]":
    """Says on stderr which columns it used."""
    from engine.datafiles.columns import Reading
    from engine.evaluation.cases import read_cases

    gc.disable()  # the cases live as long as the command, so searching them for garbage only takes time
    try:
        return read_cases(file, questions, Reading(tuple(state_columns or ()), id_column, encoding), tell)
    finally:
        gc.enable()


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)
