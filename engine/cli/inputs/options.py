"""What commands share: the options that select and load a model."""

import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from engine.errors import SettingError
from engine.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from engine.deciders.decider import Decider

FORMS = {
    "noul": "id=question",
    "choice": "id=question|key:description,key",
    "score": "id=question|low,high",
}

Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help=f"A hub id, a folder or another decider. Default: $FORKSCORE_MODEL, or {DEFAULT_MODEL}.",
    ),
]
Url = Annotated[str | None, Option("--url", metavar="URL", help="A running server, in place of --model.")]
Tune = Annotated[bool, Option(help="Build the fast path first: slower to start, quicker to answer.")]


def spec_of(model: str | None, url: str | None) -> str | None:
    """The decider that --model or --url names."""
    if model is not None and url is not None:
        raise SettingError("give either --model or --url, not both")
    if url is not None and not url.lower().startswith(("http://", "https://")):
        raise SettingError("--url should start with http:// or https://")
    return model if url is None else url


@dataclass(frozen=True)
class Loading:
    """The options of `Engine.load`. A command takes them all through `with_loading`."""

    revision: Annotated[
        str | None, Option(metavar="REV", help="The model's commit, tag or branch on the hub.")
    ] = None
    device: Annotated[str, Option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:N or mps.")] = (
        "auto"
    )
    dtype: Annotated[str, Option("--dtype", metavar="DTYPE", help="auto, float32, bfloat16 or float16.")] = (
        "auto"
    )
    quantize: Annotated[
        str | None, Option(metavar="FORM", help="nf4 to save memory; int8 or fp8 for speed.")
    ] = None
    adapter: Annotated[str | None, Option(metavar="LORA", help="A PEFT LoRA to merge: hub id or folder.")] = (
        None
    )
    calibration: Annotated[Path | None, Option(metavar="FILE", help="A file that calibrate wrote.")] = None
    orders: Annotated[
        int | None, Option(min=1, metavar="N", help="Option orders to average. Default: by question type.")
    ] = None
    template: Annotated[
        Path | None, Option(metavar="PATH", help="A decision template, or a folder with decision.json.")
    ] = None
    generic: Annotated[bool, Option("--generic", help="Run transformers' own model, which is slower.")] = (
        False
    )
    device_map: Annotated[
        str | None, Option(metavar="MAP", help="Spread the model over devices, e.g. auto. Implies --generic.")
    ] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False
    token_budget: Annotated[
        int | None, Option(min=1, metavar="N", help="Most tokens in one pass; lower it to save memory.")
    ] = None

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Loading, name)}

    def open(self, spec: str | None, **tuning: Any) -> "closing[Decider]":
        """`tuning` holds further options of `Engine.load`, which only a local model heeds."""
        from engine.deciders.decider import open_decider

        return closing(open_decider(spec, **self.given(), **tuning))


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `Loading` in place of the command's keyword `loading`."""
    fields = inspect.signature(Loading).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "loading"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *fields.values())]

    @wraps(command)
    def expanded(**arguments: Any) -> None:
        command(loading=Loading(**{name: arguments.pop(name) for name in fields}), **arguments)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded
