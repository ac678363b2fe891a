"""Every command. Each imports what only it needs when it runs, to keep --help quick."""

import inspect
import logging
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from engine.cli.ask import ask
from engine.cli.batch import batch
from engine.cli.calibrate import calibrate
from engine.cli.doctor import doctor
from engine.cli.evaluate import evaluate
from engine.cli.label import label
from engine.cli.mcp import mcp
from engine.cli.render.text import printable
from engine.cli.replay import replay
from engine.cli.serve import serve
from engine.errors import EngineError


class _Command(TyperCommand):
    """Refuses an option that is given twice, where Typer would keep the last value and drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            plain_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if times > 1 and not (option.multiple or plain_switch):
                flags = " / ".join(option.opts + option.secondary_opts)
                ctx.fail(f"{flags} is given {times} times. Give it once.")
        return super().parse_args(ctx, args)


def _expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no option groups, so show it a dataclass parameter's fields, and pass on an instance."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def expanded(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    expanded.__signature__ = signature  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded


app = typer.Typer(
    help="Probabilities for typed questions about a state, from one forward pass of a local model.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    # Typer's own tracebacks can list local variables, and those hold states and keys.
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"forkscore {version('forkscore')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


for command in (ask, serve, batch, evaluate, calibrate, replay, label, mcp, doctor):
    app.command("eval" if command is evaluate else None, cls=_Command)(_expand_groups(command))


@app.command(
    add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def hook(context: typer.Context) -> None:
    """Gate Claude Code's tool calls, as a PreToolUse hook."""
    from engine.cli import hook

    hook.run(context.args)


class _LogFormat(logging.Formatter):
    """Progress is a plain line. A warning or an error starts with its level."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        return text if record.levelno <= logging.INFO else f"{record.levelname}: {text}"


def run() -> None:
    """Set up logging, run the command that `sys.argv` names, and print an expected error as one message."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("engine").setLevel(logging.INFO)
    # A terminal whose encoding lacks a character shows its escape, as stderr does.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="forkscore")
    except (EngineError, OSError) as error:
        sys.exit("Error: " + printable(str(error), keep="\n"))
