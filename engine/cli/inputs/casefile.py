"""The options for reading a user's file, which batch, eval, calibrate, replay and label share."""

import gc
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from engine.cli.render.text import printable

if TYPE_CHECKING:
    from engine.datafiles.columns import Reading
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


@dataclass(frozen=True)
class FileOptions:
    """The option group for reading a file of cases or requests."""

    questions: Questions = None
    state_column: StateColumn = None
    id_column: IdColumn = None
    encoding: Encoding = None

    def reading(self) -> "Reading":
        """The options as `engine.datafiles` takes them."""
        from engine.datafiles.columns import Reading

        return Reading(tuple(self.state_column or ()), self.id_column, self.encoding)

    def read_cases(self, file: Path) -> "list[Case]":
        """Read the file, and say on stderr which columns were used."""
        from engine.evaluation.cases import read_cases

        gc.disable()  # the cases live as long as the command, so searching them for garbage only takes time
        try:
            return read_cases(file, self.questions, self.reading(), tell)
        finally:
            gc.enable()


def tell(message: str) -> None:
    """Print a message on stderr."""
    print(printable(message), file=sys.stderr)
