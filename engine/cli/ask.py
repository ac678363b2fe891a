"""forkscore ask: answer one request."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from engine.cli import options
from engine.cli.flags import FORMS, request_from_flags
from engine.cli.text import printable
from engine.core import DEFAULT_MODEL, Engine, load_prompter
from engine.errors import RequestError
from engine.schema import Request
from engine.server.decode import decode_request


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
    request = _request(file, state, noul or [], choice or [], score or [])
    if show_prompt:
        _write(_prompts(request, model))
        return
    # One request never earns back the warm-up.
    with Engine.load(model, device=device, dtype=dtype, token_budget=token_budget, tune=False) as engine:
        reply = engine.answer(request)
    if sys.stdout.isatty() and not as_json:
        from engine.cli.bars import print_bars

        print_bars(request, reply)
    else:
        _write(reply.model_dump_json())


def _request(
    file: Path | None, state: str | None, nouls: list[str], choices: list[str], scores: list[str]
) -> Request:
    has_questions = bool(nouls or choices or scores)
    if state is not None or has_questions:
        if file is not None:
            raise RequestError("give either a request file or --state with questions, not both")
        if state is None or not has_questions:
            raise RequestError("--state and at least one --noul, --choice or --score go together")
        return request_from_flags(state, nouls, choices, scores)
    if file is not None and str(file) != "-":
        return decode_request(file.read_bytes())
    if file is None and sys.stdin.isatty():
        raise RequestError("nothing to ask: give a request file, pipe one in, or use --state; see --help")
    return decode_request(sys.stdin.buffer.read())


def _prompts(request: Request, model: str) -> str:
    prompter = load_prompter(model)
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
