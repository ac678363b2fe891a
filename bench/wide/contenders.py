"""Each way to answer a request. Imports wait until they are needed, because a cold start counts them."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.servers import LOOPBACK, listening

Ask = Callable[[Any], Sized]  # from a request to its answers
FORKSCORE = [sys.executable, "-m", "engine"]
NO_DEADLINE = 600  # seconds: the most that the hook takes
# Our interfaces, and the process that each runs in. Those that share one share an engine.
INTERFACES = {
    "library": "library",
    "async": "library",
    "defaults": "defaults",
    "http": "serve",
    "ask-url": "serve",
    "mcp": "serve",
    "hook": "serve",
    "ask": "ask",
}


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    dtype: str
    quantize: str | None
    tune: bool
    threads: int
    context: int  # of the longest prompt to come
    memory_bytes: int
    scratch: Path


class Contenders:
    """One public method for each, which sets it up. `stack` closes what they open."""

    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        self._setup, self._enter = setup, stack.enter_context
        self._options = {"device": setup.device, "dtype": setup.dtype, "quantize": setup.quantize}
        given = self._options | {"model": setup.model, "orders": "1"}
        self._flags = [f"--{name}={value}" for name, value in given.items() if value]

    def open(self, kind: str, *arguments: str) -> Ask:
        return getattr(self, {"async": "awaited"}.get(kind, kind.replace("-", "_")))(*arguments)

    def library(self) -> Ask:
        return _asking(self._engine)

    def defaults(self) -> Ask:
        return _asking(self._load(orders=None))

    def awaited(self) -> Ask:
        import asyncio

        loop, engine = self._enter(asyncio.Runner()), self._engine
        return lambda request: loop.run(engine.asystem_one(**request)).answers

    def http(self) -> Ask:
        return self.url(self._server)

    def ask(self) -> Ask:
        return lambda request: json.loads(_run(["ask", *self._flags], request))["answers"]

    def ask_url(self) -> Ask:
        return lambda request: json.loads(_run(["ask", "--url", self._server], request))["answers"]

    def mcp(self) -> Ask:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client, StdioServerParameters, stdio_client

        words = [*FORKSCORE, "mcp", "--url", self._server]
        pipes = stdio_client(StdioServerParameters(command=words[0], args=words[1:], env=dict(os.environ)))
        portal = self._enter(start_blocking_portal())
        client = self._enter(portal.wrap_async_context_manager(Client(pipes)))

        def judge(request: Any) -> Sized:
            result = portal.call(client.call_tool, "judge", request)
            if result.is_error:
                raise RuntimeError(result.content)
            return result.structured_content["answers"]

        return judge

    def hook(self) -> Ask:
        from engine.receipts.records import read_decisions

        receipts = self._setup.scratch / "receipts.jsonl"  # only they tell a failure from an objection
        words = ["hook", "--url", self._server, f"--deadline={NO_DEADLINE}", f"--receipts={receipts}"]

        def check(request: Any) -> Sized:
            call = request["state"]
            receipts.unlink(missing_ok=True)
            _run(words, {"cwd": call["cwd"], "tool_name": call["tool"], "tool_input": call["input"]})
            (decision,) = read_decisions(receipts)
            if decision.error:
                raise RuntimeError(decision.error)
            return decision.answers

        return check

    def pipeline(self) -> Ask:
        from transformers import pipeline

        setup = self._setup
        decide: Any = pipeline("decision", model=setup.model, device=setup.device, dtype=setup.dtype)
        return decide

    def decider(self) -> Ask:
        import_module("decider")  # a plainer failure than the server's
        server = listening(
            [sys.executable, "-m", "uvicorn", "decider.serve:app", "--no-access-log"],
            DECIDER_MODEL=self._setup.model,
            DECIDER_DEVICE=self._setup.device,
            DECIDER_LAYOUT="chat",  # its setting for a stock instruct model
            DECIDER_SHARED="1",
            DECIDER_SHARED_MIN_TOKENS="0",
            DECIDER_SHARED_FORK_GB=str(self._setup.memory_bytes / 8e9),
            DECIDER_MAX_REQUEST_TOKENS=str(2**30),
        )
        return self.url(f"http://{LOOPBACK}:{self._enter(server)}")

    def llama(self, gguf: str) -> Ask:
        from bench.wide.llama import Llama

        return Llama(gguf, self._setup.context, self._setup.threads, self._setup.device != "cpu").answer

    def url(self, spec: str) -> Ask:
        from engine.harness import open_decider

        return _asking(self._enter(closing(open_decider(spec, timeout=NO_DEADLINE))))

    def _load(self, orders: int | None) -> Any:
        from engine import Engine

        options: dict[str, Any] = self._options | {"orders": orders, "tune": self._setup.tune}
        return self._enter(Engine.load(self._setup.model, **options))

    @cached_property
    def _engine(self) -> Any:
        return self._load(orders=1)

    @cached_property
    def _server(self) -> str:
        command = [*FORKSCORE, "serve", *self._flags, "--tune" if self._setup.tune else "--no-tune"]
        return f"http://{LOOPBACK}:{self._enter(listening(command))}"


def _asking(decider: Any) -> Ask:
    return lambda request: decider.system_one(**request).answers


def _run(words: list[str], given: object) -> str:
    done = subprocess.run([*FORKSCORE, *words], input=json.dumps(given), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return done.stdout
