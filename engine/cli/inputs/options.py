"""What commands share: the options that select and load a model."""

import inspect
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

from engine.errors import SettingError
from engine.options import ABOUT, DEFAULT_MODEL, DEFAULTS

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
Tune = Annotated[bool, Option(help=ABOUT["tune"].help)]


def spec_of(model: str | None, url: str | None) -> str | None:
    """The decider that --model or --url names."""
    if model is not None and url is not None:
        raise SettingError("give either --model or --url, not both")
    if url is not None and not url.lower().startswith(("http://", "https://")):
        raise SettingError("--url should start with http:// or https://")
    return model if url is None else url


@dataclass(frozen=True)
class Loading:
    """The load options that are flags of every command, each annotated with its metavar."""

    revision: Annotated[str | None, "REV"] = DEFAULTS["revision"]
    device: Annotated[str, "DEVICE"] = DEFAULTS["device"]
    dtype: Annotated[str, "DTYPE"] = DEFAULTS["dtype"]
    quantize: Annotated[str | None, "FORM"] = DEFAULTS["quantize"]
    adapter: Annotated[str | None, "LORA"] = DEFAULTS["adapter"]
    calibration: Annotated[Path | None, "FILE"] = DEFAULTS["calibration"]
    orders: Annotated[int | None, "N"] = DEFAULTS["orders"]
    template: Annotated[Path | None, "PATH"] = DEFAULTS["template"]
    generic: Annotated[bool, None] = DEFAULTS["generic"]
    device_map: Annotated[str | None, "MAP"] = DEFAULTS["device_map"]
    trust_remote_code: Annotated[bool, None] = DEFAULTS["trust_remote_code"]
    token_budget: Annotated[int | None, "N"] = DEFAULTS["token_budget"]

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: value for name, value in asdict(self).items() if value != DEFAULTS[name]}

    def open(self, spec: str | None, **tuning: Any) -> "closing[Decider]":
        """Open the decider. `tuning` holds further load options, which only a local model heeds."""
        from engine.deciders.decider import open_decider

        return closing(open_decider(spec, **self.given(), **tuning))


def _as_flag(field: inspect.Parameter) -> inspect.Parameter:
    (kind, metavar), about = get_args(field.annotation), ABOUT[field.name]
    flag = Option(f"--{field.name.replace('_', '-')}", metavar=metavar, min=about.least, help=about.help)
    return field.replace(annotation=Annotated[kind, flag])


# `expand_groups` reads this signature, in which each field has its flag and help.
_FLAGS = [_as_flag(field) for field in inspect.signature(Loading).parameters.values()]
Loading.__signature__ = inspect.Signature(_FLAGS)  # type: ignore[attr-defined]
