"""The forkscore command. A command imports what only it needs when it runs, to keep --help quick."""

import logging
import sys

import typer

from engine.cli.ask import ask
from engine.cli.serve import serve
from engine.cli.text import printable
from engine.errors import EngineError

app = typer.Typer(
    help="Probabilities for typed questions about a state, from one forward pass of a local model.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    # Typer's own tracebacks can list local variables, and those hold states and keys.
    pretty_exceptions_enable=False,
)
app.command()(ask)
app.command()(serve)


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    # A terminal whose encoding lacks a character shows its escape, as stderr does.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="forkscore")
    except (EngineError, OSError) as error:
        sys.exit("Error: " + printable(str(error), keep="\n"))
