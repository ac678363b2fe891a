"""The check of one Claude Code tool call. A process starts for each, so only the standard library is used."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import urlsplit

from engine.deciders.keys import LOCAL_SERVER, key_for, key_sent_to, origin_of, refuses_key
from engine.deciders.spec import MODEL_VARIABLE, resolve_spec
from engine.errors import EngineError, RequestError, SettingError, UnavailableError
from engine.harness.hook.patterns import ToolCall
from engine.harness.hook.policy import ACTIONS, Policy, PolicyQuestion, covers
from engine.receipts.records import Receipts

EVENT = "PreToolUse"
MAX_BYTES = 8 * 2**20  # of an event, and of a reply
_MAX_QUOTED_CHARS = 1000  # of a refusal, so that the advice after it is shown

_T = TypeVar("_T")


class Ruling(NamedTuple):
    """The hook's objection to a tool call."""

    action: str  # one of ACTIONS: the hook has no way to allow
    reason: str


def strictest(rulings: list[Ruling]) -> Ruling | None:
    """The strictest action among them, with every reason for it. None is no opinion."""
    for action in ACTIONS:
        if reasons := [ruling.reason for ruling in rulings if ruling.action == action]:
            return Ruling(action, " ".join(reasons))
    return None


def choose_decider(url: str | None) -> str:
    """The server to ask, or null. A local model in $FORKSCORE_MODEL means the server that `serve` starts."""
    if url is not None:
        origin_of(url, "--url")
    spec = resolve_spec(url)
    if spec.kind in ("logprobs", "chat"):
        raise SettingError(f"the hook needs a System One server, and {MODEL_VARIABLE} is {spec}; give --url")
    return LOCAL_SERVER if spec.kind == "local" else str(spec)


class Check:
    """The check of one tool call. It is filled in step by step, so that a failure has a receipt too."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.state: dict[str, Any] = {}
        self.context: dict[str, Any] = {}
        self.matched: list[Ruling] = []  # by patterns
        self.rules: dict[str, PolicyQuestion] = {}  # the questions put to the model
        self.decider = ""
        self.reply: dict[str, Any] | None = None

    @property
    def questions(self) -> dict[str, dict[str, str]]:
        return {
            name: {"type": "noul", "instructions": rule.instructions} for name, rule in self.rules.items()
        }

    def read(self, stream: BinaryIO) -> None:
        """Read the event that Claude Code writes to standard input."""
        data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            while stream.read(MAX_BYTES):  # a broken pipe would make Claude Code drop the decision
                pass
            raise RequestError(f"standard input is over {MAX_BYTES // 2**20} MiB")
        try:
            event = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"standard input is not JSON: {error}") from None
        self.take(event, "standard input")

    def take(self, event: Any, source: str) -> None:
        """Take the call from a decoded event. `source` names it in an error."""
        match event:
            case {"tool_name": str(tool), "tool_input": dict(arguments)} if (
                tool and event.get("hook_event_name", EVENT) == EVENT
            ):
                self.state = {"cwd": event.get("cwd"), "tool": tool, "input": arguments}
                self.context = {key: event.get(key) for key in ("session_id", "tool_use_id", "tool_name")}
            case _:
                raise RequestError(f"{source} is not a {EVENT} event with tool_name and tool_input")

    def judge(self, policy: Policy, decider: str) -> Ruling | None:
        """The ruling, or None for no opinion. The server is asked only if it could change the result."""
        if decider != "null":  # null turns the patterns off too
            self.match(policy)
        found, rules = strictest(self.matched), policy.rules_for(self.state["tool"]).values()
        if found and (found.action == "deny" or not any("deny" in rule.thresholds for rule in rules)):
            return found
        return strictest(self.matched + self.ask(policy, decider))

    def match(self, policy: Policy) -> None:
        """Apply the policy's patterns, and note their objections in `matched`."""
        call = ToolCall(self.state["input"], self.state["cwd"])
        for name, pattern in policy.patterns.items():
            if covers(pattern.tools, self.state["tool"]) and pattern.matches(call):
                self.matched.append(Ruling(pattern.action, pattern.reason))
                self.context.setdefault("patterns", []).append(name)

    def ask(self, policy: Policy, decider: str) -> list[Ruling]:
        """The model's objections. A tool that no question covers never reaches the server."""
        self.rules = policy.rules_for(self.state["tool"])
        if not self.rules:
            return []
        self.state["input"] = policy.shown(self.state["tool"], self.state["input"])
        if (spec := resolve_spec(decider)).kind == "null":
            self.reply = {"model": "null", "answers": {name: {"noul": 0.5} for name in self.rules}}
            return []
        request = {"model": spec.model or "jev-latest", "state": self.state, "questions": self.questions}
        reply = _post(spec.url, request)
        yes = {name: _probability(reply, name) for name in self.rules}
        if policy.calibration:
            policy.calibration.require(decider, reply)
        self.reply = reply
        return [
            Ruling(action, f"{rule.instructions} Yes, with probability {yes[name]:.2f}.")
            for name, rule in self.rules.items()
            if (action := rule.action(yes[name]))
        ]

    def record(self, receipts: Receipts, gate: str, ruling: Ruling | None, error: Exception | None) -> None:
        """Store the receipt of this check under the name `gate`."""
        action = ruling.action if ruling else None
        receipts.write(
            self.state or None,
            self.questions,
            None if error else self.reply,
            decider=self.decider,
            seconds=time.perf_counter() - self.started,
            error=error,
            context=self.context,
            gate=gate,
            branch="error" if error else "act" if ruling else "abstain",
            action=action,
            thresholds={name: rule.threshold(action) for name, rule in self.rules.items()},
        )


def within(limit: float, work: Callable[[], _T]) -> _T:
    """Run `work` in a thread, for at most `limit` seconds.

    A socket's own timeout restarts with every byte, and asyncio is slow to import.
    """
    outcome: SimpleQueue[_T | Exception] = SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put(work())
        except Exception as error:
            outcome.put(error)

    Thread(target=attempt, daemon=True).start()
    try:
        result = outcome.get(timeout=limit)
    except Empty:
        raise TimeoutError(f"the deadline of {limit:g} s passed") from None
    if isinstance(result, Exception):
        raise result
    return result


def _post(url: str, request: dict[str, Any]) -> Any:
    """http.client uses no proxy and follows no redirect, so the call and the key go only to `url`."""
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    if key := key_for(url):
        headers["Authorization"] = f"Bearer {key}"
    connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(connect(parts.netloc)) as connection:
            connection.request("POST", f"{parts.path}/v1/systemone", json.dumps(request).encode(), headers)
            with connection.getresponse() as response:
                body = response.read(MAX_BYTES)
    except (OSError, HTTPException) as error:
        raise UnavailableError(f"no answer from {url}: {error}") from None
    if response.status != 200:
        detail = body.decode(errors="replace")
        detail = (detail.replace(key, "[key]") if key else detail)[:_MAX_QUOTED_CHARS]
        advice = f". {key_sent_to(url)}" if refuses_key(response.status, detail) else ""
        raise RequestError(f"{url} answered {response.status}: {detail}{advice}")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise EngineError(f"the reply from {url} is not JSON") from None


def _probability(reply: Any, name: str) -> float:
    match reply:
        case {"answers": dict(answers)}:
            match answers.get(name):
                case {"noul": yes} if type(yes) in (int, float) and 0 <= yes <= 1:
                    return yes
    raise EngineError(f"the server's reply has no probability for {name!r}")
