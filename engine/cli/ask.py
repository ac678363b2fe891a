"""forkscore ask: answer one request."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from engine.cli import options
from engine.cli.options import FORMS
from engine.cli.text import printable
from engine.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from engine.prompt import Prompter
    from engine.schema import Request


def ask(
    file: Annotated[
        Path | None,
        Argument(metavar="FILE", help="A JSON request. Left out, or '-': standard input."),
    ] = None,
    state: Annotated[
        str | None, Option(metavar="TEXT", help="The text to ask about, in place of FILE.")
    ] = None,
    noul: Annotated[
        list[str] | None, Option(metavar="SPEC", help=f"Yes or no: '{FORMS['noul']}'. Repeatable.")
    ] = None,
    choice: Annotated[
        list[str] | None, Option(metavar="SPEC", help=f"Pick one: '{FORMS['choice']}'. Repeatable.")
    ] = None,
    score: Annotated[
        list[str] | None, Option(metavar="SPEC", help=f"Rate: '{FORMS['score']}'. Repeatable.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the wire response on a terminal too.")] = False,
    show_prompt: Annotated[
        bool, Option("--show-prompt", help="Print each question's exact prompt and stop. Loads no weights.")
    ] = False,
    model: options.Model = DEFAULT_MODEL,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    token_budget: options.TokenBudget = None,
) -> None:
    """Answer one request: bars on a terminal, JSON when piped."""
    from engine.cli.request import read_request
    from engine.core import Engine, load_prompter

    request = read_request(file, state, noul or [], choice or [], score or [])
    if show_prompt:
        _write(_prompts(request, load_prompter(model)))
        return
    # One request never earns back the warm-up.
    with Engine.load(model, device=device, dtype=dtype, token_budget=token_budget, tune=False) as engine:
        reply = engine.answer(request)
    if sys.stdout.isatty() and not as_json:
        from engine.cli.bars import print_bars

        print_bars(request, reply)
    else:
        _write(reply.model_dump_json())


def _prompts(request: "Request", prompter: "Prompter") -> str:
    prompt = prompter.encode(request)
    sections = []
    for name, suffix in zip(request.questions, prompt.suffixes, strict=True):
        ids = [*prompt.prefix, *suffix]
        heading = f"==> {printable(name)}: {len(ids)} tokens, {len(prompt.prefix)} shared <=="
        sections.append(f"{heading}\n{prompter.decode(ids)}")
    return "\n".join(sections)


def _write(text: str) -> None:
    if sys.stdout.isatty():
        print(printable(text, keep="\n\t"))
    else:
        # Bytes, so that neither the locale nor Windows line endings alter what a program reads.
        sys.stdout.buffer.write(text.encode() + b"\n")
        sys.stdout.buffer.flush()
