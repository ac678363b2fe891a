"""The interface of a decider, and `open_decider`, which opens one by name. Quick to import."""

from abc import abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, cast

from engine.deciders.spec import Spec, resolve_spec
from engine.errors import SettingError
from engine.options import PROMPTING, TUNING

if TYPE_CHECKING:
    from engine.schema import Request, Response

AnyRequest: TypeAlias = "Request | Mapping[str, Any]"  # checked, or in the wire's form

# A logprobs server can be given any prompt, but it chooses its own weights.
_FOR_LOGPROBS = PROMPTING - {"revision"} | {"calibration"}


class Decider(Protocol):
    """Anything that answers typed questions about a state. These four members are all that one needs."""

    @property
    def name(self) -> str:
        """The name in receipts and tables. It holds no secret."""

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> "Response":
        """Answer questions given as this package's classes, the official SDK's, or wire dicts."""

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> "Response":
        """`system_one` for an event loop. Cancelling the task stops the work."""

    def close(self) -> None:
        """Free the decider's model or connections."""


class RequestDecider(Protocol):
    """A decider that takes a whole request, as `Engine` does. It is the base of the other built-in ones."""

    name: str

    @abstractmethod
    def answer(self, request: AnyRequest) -> "Response":
        """Answer all of the request's questions."""

    @abstractmethod
    async def aanswer(self, request: AnyRequest) -> "Response":
        """`answer` for an event loop. Cancelling the task stops the work."""

    def system_one(self, state: Any, questions: Mapping[str, Any]) -> "Response":
        return self.answer({"state": state, "questions": questions})

    async def asystem_one(self, state: Any, questions: Mapping[str, Any]) -> "Response":
        return await self.aanswer({"state": state, "questions": questions})

    def close(self) -> None:
        return None


class _Adapter(NamedTuple):
    """Takes a request apart, for a decider that the user wrote."""

    decider: Decider

    def answer(self, request: "Request") -> "Response":
        return self.decider.system_one(request.state, request.questions)

    async def aanswer(self, request: "Request") -> "Response":
        return await self.decider.asystem_one(request.state, request.questions)


def adapted(decider: Decider) -> RequestDecider | _Adapter:
    """Something whose `answer` and `aanswer` put a whole `Request` to any decider.

    A `system_one` or `asystem_one` that the user wrote is always called, even in a subclass or a wrapper of
    a built-in decider: it may redact the state, for instance.
    """
    for name in "system_one", "asystem_one":
        method = getattr(decider, name, None)
        is_own = type(method) is MethodType and method.__self__ is decider
        # Not `__module__`, which `functools.wraps` copies to a user's wrapper.
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if not (is_own and home.startswith("engine.")):
            return _Adapter(decider)
    return cast(RequestDecider, decider)


def require_decider(decider: object, taker: str) -> None:
    """Catch the slip of passing a decider's name in place of the decider."""
    if not hasattr(decider, "system_one"):
        raise SettingError(f"{taker} takes a decider, such as the one that open_decider returns")


def open_decider(
    spec: str | Path | None = None, *, timeout: float | None = None, **load_options: Any
) -> RequestDecider:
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
    """The load options that a server's decider can apply. Raises if another would change the answers."""
    given = {
        name: value
        for name, value in load_options.items()
        if name not in TUNING and value is not None and value is not False and value != "auto"
    }
    if refused := sorted(given.keys() - (_FOR_LOGPROBS if spec.kind == "logprobs" else set())):
        raise SettingError(f"{', '.join(refused)}: only for a model that is loaded here, and not for {spec}")
    return given
