"""What commands share: the options that select and load a model."""

from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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


def flag(name: str, metavar: str | None = None) -> Any:
    """The flag for an option of `Engine.load`, with that option's help and lower bound."""
    about = ABOUT[name]
    return Option(f"--{name.replace('_', '-')}", metavar=metavar, min=about.least, help=about.help)


@dataclass(frozen=True)
class Loading:
    """The load options that are flags of every command."""

    revision: Annotated[str | None, flag("revision", "REV")] = DEFAULTS["revision"]
    device: Annotated[str, flag("device", "DEVICE")] = DEFAULTS["device"]
    dtype: Annotated[str, flag("dtype", "DTYPE")] = DEFAULTS["dtype"]
    quantize: Annotated[str | None, flag("quantize", "FORM")] = DEFAULTS["quantize"]
    adapter: Annotated[str | None, flag("adapter", "LORA")] = DEFAULTS["adapter"]
    calibration: Annotated[Path | None, flag("calibration", "FILE")] = DEFAULTS["calibration"]
    orders: Annotated[int | None, flag("orders", "N")] = DEFAULTS["orders"]
    template: Annotated[Path | None, flag("template", "PATH")] = DEFAULTS["template"]
    generic: Annotated[bool, flag("generic")] = DEFAULTS["generic"]
    device_map: Annotated[str | None, flag("device_map", "MAP")] = DEFAULTS["device_map"]
    trust_remote_code: Annotated[bool, flag("trust_remote_code")] = DEFAULTS["trust_remote_code"]
    token_budget: Annotated[int | None, flag("token_budget", "N")] = DEFAULTS["token_budget"]

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: value for name, value in asdict(self).items() if value != DEFAULTS[name]}

    def open(self, spec: str | None, **tuning: Any) -> "closing[Decider]":
        """Open the decider. `tuning` holds further load options, which only a local model heeds."""
        from engine.deciders.decider import open_decider

        return closing(open_decider(spec, **self.given(), **tuning))
