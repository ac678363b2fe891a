"""What anything that answers questions looks like, and the one string that selects one."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from engine.deciders.spec import Spec, resolve_spec
from engine.errors import SettingError

if TYPE_CHECKING:
    from engine.schema import Response

# These say only where and how fast a local model runs, so other deciders can do without them.
TUNING = frozenset({"device", "tune", "graphs", "token_budget", "cache_bytes", "max_queue"})
# These need only a model's small files.
PROMPTING = frozenset({"revision", "template", "orders", "trust_remote_code"})
# A logprobs server can be given any prompt, but it chooses its own weights.
_FOR_LOGPROBS = PROMPTING - {"revision"} | {"calibration"}


class Decider(Protocol):
    @property
    def name(self) -> str:
        """For receipts and tables. It holds no secret."""

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> "Response": ...

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> "Response": ...

    def close(self) -> None: ...


def open_decider(
    spec: str | Path | None = None, *, timeout: float | None = None, **load_options: Any
) -> Decider:
    """The decider that `spec` names; without it, the one in $FORKSCORE_MODEL, or the default model.

    spec: a hub id or a folder, `[MODEL@]URL` of a System One server, `logprobs:MODEL@URL`,
        `chat:MODEL@URL`, or `null`.
    timeout: the most seconds that one call to a server may take. Default: $FORKSCORE_TIMEOUT, or 60.
    load_options: those of `Engine.load`. One that would change the answers is honoured or refused.
    """
    resolved = resolve_spec(spec)
    if resolved.kind == "local":
        from engine.core import Engine

        return Engine.load(resolved.model, **load_options)
    if resolved.kind == "null":  # no option changes its answers, and it must be able to replace any decider
        from engine.deciders.null import NullDecider

        return NullDecider()
    given = honoured(resolved, load_options)
    if resolved.kind == "server":
        from engine.deciders.system_one import ServerDecider

        return ServerDecider(resolved, timeout)
    if resolved.kind == "logprobs":
        from engine.deciders.logprobs import LogprobsDecider
        from engine.files import load_prompter
        from engine.readout.calibration import Calibration

        fitted = Calibration.load(given.pop("calibration")) if "calibration" in given else None
        return LogprobsDecider(resolved, load_prompter(resolved.model, **given), fitted, timeout)
    if find_spec("system_one_adapter") is None:
        raise SettingError("a chat model needs an extra: pip install 'forkscore[chat]'")
    from engine.deciders.chat import ChatDecider

    return ChatDecider(resolved, timeout)


def honoured(spec: Spec, load_options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that apply to a decider other than a local model. Raises if any other would matter."""
    given = {
        name: value
        for name, value in load_options.items()
        if name not in TUNING and value is not None and value is not False and value != "auto"
    }
    if refused := sorted(given.keys() - (_FOR_LOGPROBS if spec.kind == "logprobs" else set())):
        raise SettingError(f"{', '.join(refused)}: only for a model that is loaded here, and not for {spec}")
    return given
