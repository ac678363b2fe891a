"""A decider as the MCP tool `judge`."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from threading import Event, Thread
from typing import Any

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from engine.deciders.decider import Decider, adapted
from engine.errors import EngineError, ModelError
from engine.schema import MAX_LEVELS, MAX_OPTIONS, InvalidRequest, Response, parse_request
from engine.schema.decode import decode_json, unique_keys

log = logging.getLogger("engine")

# Importing torch holds the GIL for long stretches, so loading waits this long for the handshake.
_HEAD_START_SECONDS = 1.0

Refusals = dict[object, InvalidRequest]  # by the id of a call whose JSON repeats a key

# Written out, because the schema of `Request` is a web of references that some clients flatten badly.
_QUESTION = {
    "type": "object",
    "properties": {
        "type": {
            "type": "string",
            "enum": ["noul", "choice", "score"],
            "description": "noul: yes or no. choice: one of several options. score: a level on a scale.",
        },
        "instructions": {"type": "string", "description": "The question. It should ask one thing."},
        "criteria": {
            "anyOf": [{"type": "object"}, {"type": "array", "items": {"type": "string"}}],
            "description": f"choice, required: up to {MAX_OPTIONS} option names, each to a description or"
            f" null. score, required: an array of up to {MAX_LEVELS} level descriptions, lowest first."
            ' noul, optional: {"true": description, "false": description}.',
        },
    },
    "required": ["type", "instructions"],
    "additionalProperties": False,
}
JUDGE = types.Tool(
    name="judge",
    description="Get probabilities for typed questions about a state, to classify, route, rate or check it."
    " Put all questions about one state in one call; each is answered on its own. A noul's answer is `noul`,"
    " the probability of yes. A choice's is the likeliest option, and a score's the expected level counted"
    " from 0; both come with `probabilities` and a `confidence` from 0 to 1. An answer's `x_calibrated` says"
    " whether its probabilities were fitted to labels. No text is generated.",
    input_schema={
        "type": "object",
        "properties": {
            "state": {
                "anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array", "items": {}}],
                "description": "All the evidence, as text or JSON. The judge sees nothing else.",
            },
            "questions": {
                "type": "object",
                "additionalProperties": _QUESTION,
                "description": "Questions by ids of your choosing, which the judge does not see. Example:"
                ' {"flaky": {"type": "noul", "instructions": "Would a retry pass?"}, "area": {"type":'
                ' "choice", "instructions": "What failed?", "criteria": {"build": null, "test": null}}}',
            },
        },
        "required": ["state", "questions"],
    },
    output_schema=Response.model_json_schema(mode="serialization"),
    annotations=types.ToolAnnotations(read_only_hint=True),
)


def create_server(load: Callable[[], Decider], refusals: Refusals | None = None) -> Server:
    """An MCP server with the tool `judge`. `load` runs in the background, and calls wait for it."""
    wanted, loaded = Event(), Future[Decider]()
    loaded.set_running_or_notify_cancel()  # so that a cancelled call cannot cancel it

    def load_soon() -> None:
        wanted.wait(_HEAD_START_SECONDS)
        try:
            loaded.set_result(load())
        except Exception as error:
            message = f"the model did not load: {str(error) or type(error).__name__}"
            log.error(message)
            loaded.set_exception(ModelError(message))

    async def list_tools(_context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[JUDGE])

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        refusal = refusals.pop(context.request_id, None) if refusals else None
        if params.name != JUDGE.name:
            raise MCPError(types.INVALID_PARAMS, f"the only tool is {JUDGE.name!r}")
        wanted.set()
        try:
            if refusal:
                raise refusal
            request = parse_request(_unquoted(params.arguments or {}))
            decider = await asyncio.wrap_future(loaded)
            reply = await adapted(decider).aanswer(request)
        except EngineError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        return types.CallToolResult(
            content=[types.TextContent(text=reply.model_dump_json())],
            structured_content=reply.model_dump(mode="json"),
        )

    Thread(target=load_soon, name="forkscore-load", daemon=True).start()
    # Not MCPServer, which would turn a state that looks like JSON into an object.
    return Server("forkscore", version=version("forkscore"), on_list_tools=list_tools, on_call_tool=call_tool)


def _unquoted(arguments: dict[str, Any]) -> dict[str, Any]:
    """Models often send an object as a string of JSON. It is decoded wherever no string could be meant."""
    if not isinstance(questions := _decoded(arguments.get("questions")), dict):
        return arguments
    questions = {name: _decoded(question) for name, question in questions.items()}
    for name, question in questions.items():
        if isinstance(question, dict) and "criteria" in question:
            questions[name] = question | {"criteria": _decoded(question["criteria"])}
    return arguments | {"questions": questions}


def _decoded(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return decode_json(value.encode(errors="surrogatepass"))
    return value


async def serve_stdio(load: Callable[[], Decider]) -> None:
    """Serve until standard input closes. Anything else printed to standard output goes to standard error."""
    refusals: Refusals = {}
    lines: Any = _input_lines(refusals)  # the transport only iterates over it
    async with stdio_server(lines) as (incoming, outgoing):
        with redirect_stdout(sys.stderr):
            server = create_server(load, refusals)
            await server.run(incoming, outgoing, server.create_initialization_options())


async def _input_lines(refusals: Refusals) -> AsyncIterator[str]:
    """Standard input. The SDK's parser keeps only the last of a repeated key, so lines are checked here."""
    # Never closed, since a thread may still be reading it when the server stops.
    wire = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
    with Path(os.devnull).open() as empty:  # so that no other code in the process can consume a message
        os.dup2(empty.fileno(), 0)
    while line := await asyncio.to_thread(wire.readline):
        with suppress(ValueError, RecursionError):  # the SDK answers what is not JSON
            try:
                json.loads(line, object_pairs_hook=unique_keys)
            except InvalidRequest as error:
                match json.loads(line):
                    case {"method": "tools/call", "id": str() | int() as call}:
                        refusals[call] = error
        yield line
