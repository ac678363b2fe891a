"""Each way to answer a request. Imports wait until they are needed, because a cold start counts them."""

import json
import os
import sys
from collections.abc import Callable, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.harness.processes import FORKSCORE, LOOPBACK, run_forkscore, started

Ask = Callable[[Any], Sized]  # from a request to its answers
NO_DEADLINE = 600  # seconds: the most that the hook takes
# Our interfaces, and the process that each runs in. Interfaces in one process share an engine.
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
class ContenderConfig:
    """The settings that every contender runs with."""

    model: str
    device: str
    dtype: str
    quantize: str | None
    threads: int
    context: int  # tokens in the longest prompt to come
    memory_bytes: int
    scratch: str


class Contenders:
    """Starts the contenders of one process. `stack` closes them."""

    def __init__(self, config: ContenderConfig, stack: ExitStack) -> None:
        self._config, self._enter = config, stack.enter_context
        self._options: Any = {"device": config.device, "dtype": config.dtype, "quantize": config.quantize}
        given = self._options | {"model": config.model, "orders": "1"}
        self._flags = [f"--{name}={value}" for name, value in given.items() if value]

    def open(self, contender: tuple[str, ...]) -> Ask:
        """Start one of `INTERFACES`, or a peer with its argument."""
        config = self._config
        match contender:
            case ["library"]:
                return _asking(self._engine)
            case ["defaults"]:
                return _asking(self._load(orders=None))
            case ["async"]:
                import asyncio

                loop, engine = self._enter(asyncio.Runner()), self._engine
                return lambda request: loop.run(engine.asystem_one(**request)).answers
            case ["http"]:
                return self._client(self._server)
            case ["ask"]:
                return partial(_ask_command, self._flags)
            case ["ask-url"]:
                return partial(_ask_command, ["--url", self._server])
            case ["mcp"]:
                return self._mcp()
            case ["hook"]:
                return self._hook()
            case ["decider"]:
                return self._client(self._decider_server())
            case ["url", url]:
                return self._client(url)
            case ["pipeline"]:
                pipeline = import_module("transformers").pipeline
                return pipeline("decision", model=config.model, device=config.device, dtype=config.dtype)
            case ["llama", gguf]:
                from bench.peers.llama_cpp import Llama

                return Llama(gguf, config.context, config.threads, offload=config.device != "cpu").answer
        raise ValueError(f"no contender is named {contender}")

    def _mcp(self) -> Ask:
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

    def _hook(self) -> Ask:
        from engine.receipts.records import read_decisions

        receipts = Path(self._config.scratch, "receipts.jsonl")  # only a receipt shows that the hook failed
        words = ["hook", "--url", self._server, f"--deadline={NO_DEADLINE}", f"--receipts={receipts}"]

        def check(request: Any) -> Sized:
            call = request["state"]
            receipts.unlink(missing_ok=True)
            event = {"cwd": call["cwd"], "tool_name": call["tool"], "tool_input": call["input"]}
            run_forkscore(words, json.dumps(event))
            (decision,) = read_decisions(receipts)
            if decision.error:
                raise RuntimeError(decision.error)
            return decision.answers

        return check

    def _decider_server(self) -> str:
        import_module("decider")  # if it is missing, this error is clearer than uvicorn's
        return self._start(
            [sys.executable, "-m", "uvicorn", "decider.serve:app", "--no-access-log"],
            DECIDER_MODEL=self._config.model,
            DECIDER_DEVICE=self._config.device,
            DECIDER_LAYOUT="chat",  # its setting for a stock instruct model
            DECIDER_SHARED="1",
            DECIDER_SHARED_MIN_TOKENS="0",
            DECIDER_SHARED_FORK_GB=str(self._config.memory_bytes / 8e9),
            DECIDER_MAX_REQUEST_TOKENS=str(2**30),
        )

    def _client(self, spec: str) -> Ask:
        from engine.harness import open_decider

        return _asking(self._enter(closing(open_decider(spec, timeout=NO_DEADLINE))))

    def _load(self, orders: int | None) -> Any:
        from engine import Engine

        return self._enter(Engine.load(self._config.model, orders=orders, **self._options))

    @cached_property
    def _engine(self) -> Any:
        return self._load(orders=1)

    @cached_property
    def _server(self) -> str:
        return self._start([*FORKSCORE, "serve", *self._flags])

    def _start(self, command: list[str], **variables: str) -> str:
        """Start a server, and return its URL."""
        _, port = self._enter(started(command, None, **variables))
        return f"http://{LOOPBACK}:{port}"


def _asking(decider: Any) -> Ask:
    return lambda request: decider.system_one(**request).answers


def _ask_command(options: list[str], request: object) -> Sized:
    return json.loads(run_forkscore(["ask", *options], json.dumps(request)))["answers"]
