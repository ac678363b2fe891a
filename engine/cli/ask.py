"""forkscore ask: answer one request."""

import gc
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from engine.cli.inputs import options
from engine.cli.inputs.options import FORMS
from engine.cli.render.text import printable
from engine.deciders.decider import adapted, honoured
from engine.deciders.spec import Spec, resolve_spec
from engine.errors import SettingError
from engine.options import PROMPTING, TUNING

if TYPE_CHECKING:
    from engine.prompt import PromptWriter
    from engine.schema import Request, Response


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
    compare: Annotated[
        str | None, Option(metavar="OTHER", help="Ask this decider too, and show the two side by side.")
    ] = None,
    tune: options.Tune = True,
    model: options.Model = None,
    url: options.Url = None,
    *,
    loading: options.Loading,
) -> None:
    """Answer one request: bars on a terminal, JSON when piped."""
    from engine.cli.inputs.request import read_request

    request = read_request(file, state, noul=noul, choice=choice, score=score)
    spec = options.spec_of(model, url)
    if show_prompt:
        if compare is not None:
            raise SettingError("give either --show-prompt or --compare, not both")
        _write(_prompts(request, _prompter(resolve_spec(spec), loading)))
        return
    asked = [(spec, loading)]
    if compare is not None:
        resolve_spec(compare)  # refuse a mistyped name before the first model loads
        placement = {name: value for name, value in loading.given().items() if name in TUNING}
        asked.append((compare, options.Loading(**placement)))
    replies: list[tuple[str, Response]] = []
    for each, its_loading in asked:  # in turn, so that two models need no more memory than one
        if replies:
            gc.collect()
        with its_loading.open(each, tune=tune, graphs=False) as decider:  # one request cannot repay them
            replies.append((decider.name, adapted(decider).answer(request)))
    if sys.stdout.isatty() and not as_json:
        from engine.cli.render.ask import print_bars

        print_bars(request, replies)
    else:
        wire = ",".join(reply.model_dump_json() for _, reply in replies)
        _write(wire if compare is None else f"[{wire}]")


def _prompter(spec: Spec, loading: options.Loading) -> "PromptWriter":
    if spec.kind not in ("local", "logprobs"):
        raise SettingError(f"--show-prompt needs a hub id, a folder or a logprobs server, not {spec}")
    from engine.files import load_prompter
    from engine.prompt.prompter import CalibratedPrompts
    from engine.readout.calibration import Calibration

    given = loading.given() if spec.kind == "local" else honoured(spec, loading.given())
    prompting = {name: given[name] for name in given.keys() & {*PROMPTING, "adapter"}}
    prompter = load_prompter(spec.model, **prompting)
    if loading.calibration is None:
        return prompter
    return CalibratedPrompts(prompter, Calibration.load(loading.calibration)).prompter


def _prompts(request: "Request", prompter: "PromptWriter") -> str:
    prompt = prompter.encode(request)
    suffixes, sections = iter(prompt.suffixes), []
    for name, count in zip(request.questions, prompt.suffix_counts, strict=True):
        own = dict.fromkeys(map(tuple, islice(suffixes, count)))  # label rows can share a prompt
        for at, suffix in enumerate(own, 1):
            title = printable(name) + (f", prompt {at} of {len(own)}" if len(own) > 1 else "")
            ids = [*prompt.prefix, *suffix]
            heading = f"==> {title}: {len(ids)} tokens, {len(prompt.prefix)} shared <=="
            sections.append(f"{heading}\n{prompter.decode(ids)}")
    return "\n".join(sections)


def _write(text: str) -> None:
    if sys.stdout.isatty():
        print(printable(text, keep="\n\t"))
    else:
        # Bytes, so that neither the locale nor Windows line endings alter what a program reads.
        sys.stdout.buffer.write(text.encode() + b"\n")
        sys.stdout.buffer.flush()
