"""The one string that selects a decider. Quick to import."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from engine.deciders.keys import origin_of
from engine.errors import SettingError
from engine.options import DEFAULT_MODEL

MODEL_VARIABLE = "FORKSCORE_MODEL"

_SERVED = re.compile(r"(?:(logprobs|chat):)?(?:([^@]+)@)?(https?://.*)", re.IGNORECASE | re.DOTALL)


class Spec(NamedTuple):
    """A parsed decider string. `str` gives its canonical spelling."""

    kind: str  # local, null, server, logprobs or chat
    model: str = ""
    url: str = ""  # what the routes' paths are added to

    def __str__(self) -> str:
        if not self.url:
            return self.model or self.kind
        address = f"{self.model}@{self.url}" if self.model else self.url
        return address if self.kind == "server" else f"{self.kind}:{address}"


def resolve_spec(spec: str | Path | None = None, default: str = DEFAULT_MODEL) -> Spec:
    """Read `spec` or, if that is None, $FORKSCORE_MODEL or `default`."""
    if isinstance(spec, Path):
        return Spec("local", str(spec))
    if spec is None:
        spec = os.environ.get(MODEL_VARIABLE, "").strip() or default
    if not spec.strip():
        raise SettingError("the model's name is empty")
    if spec == "null":
        return Spec("null")
    if "://" not in spec and not spec.lower().startswith(("logprobs:", "chat:")):
        return Spec("local", spec)
    parts = _SERVED.fullmatch(spec)
    if parts is None or (parts[1] and not parts[2]) or "://" in (parts[2] or ""):
        raise SettingError(
            "name a server as URL, MODEL@URL, logprobs:MODEL@URL or chat:MODEL@URL, "
            "where URL starts with http:// or https://"
        )
    kind, model, url = (parts[1] or "server").lower(), parts[2] or "", parts[3].rstrip("/")
    origin_of(url)
    if kind == "server":
        return Spec(kind, model, url.removesuffix("/v1/systemone").removesuffix("/v1"))
    # OpenAI's clients take a base URL that includes the version, and not every host calls it /v1.
    url = url.removesuffix("/chat/completions").removesuffix("/completions")
    return Spec(kind, model, url if url.count("/") > 2 else f"{url}/v1")


def local_model(spec: str | None, command: str) -> str:
    """The hub id or folder, for a command that can use no other decider."""
    resolved = resolve_spec(spec)
    if resolved.kind != "local":
        source = MODEL_VARIABLE if spec is None else "--model"
        raise SettingError(f"{command} needs a hub id or a folder, and {source} is {resolved}")
    return resolved.model
