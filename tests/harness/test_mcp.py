"""The MCP server, through the official client."""

import asyncio
import json
import sys
from subprocess import PIPE, Popen
from threading import Event

import jsonschema
import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client

from engine import ModelError
from engine.deciders.null import NullDecider
from engine.harness.mcp import JUDGE, create_server
from engine.schema import NoulAnswer, Response, Usage
from tests.support.serving import PATIENCE, QUESTIONS, serving, tiny_engine, tiny_folder, url

CALL = {
    "state": "Water is pooling in the café",
    "questions": {
        "leak": {"type": "noul", "instructions": "Is something leaking?", "criteria": {"true": "It drips"}},
        "trade": {"type": "choice", "instructions": "Who?", "criteria": {"pipes": "Taps", "roof": None}},
        "harm": {"type": "score", "instructions": "How wet?", "criteria": ["dry", "damp", "flooded"]},
    },
}
NOISY_ENDLESS_LOAD = """
import os, threading, time, engine.cli, engine.deciders.decider

def load(*_, **__):
    threading.Thread(target=time.sleep, args=[600], daemon=False).start()  # as a download's threads are
    print("noise from Python", flush=True)
    os.write(1, b"noise from C\\n")
    time.sleep(600)

engine.deciders.decider.open_decider = load
engine.cli.main()
"""


class Listener:
    """Keeps the states that it is asked about, and never answers about "hang"."""

    def __init__(self):
        self.states, self.hanging, self.stopped = [], asyncio.Event(), asyncio.Event()

    async def asystem_one(self, state, questions):
        self.states.append(state)
        if state == "hang":
            self.hanging.set()
            try:
                await asyncio.Future()
            finally:
                self.stopped.set()
        return Response(model="listener", usage=Usage(input_tokens=1), answers={"leak": NoulAnswer(noul=0.5)})


def session(server, conversation, **options):
    async def run():
        async with asyncio.timeout(PATIENCE), Client(server, **options) as client:
            return await conversation(client)

    return asyncio.run(run())


def judge(client, state="a drip", questions=QUESTIONS):
    return client.call_tool("judge", {"state": state, "questions": questions})


def over_stdio(log, *arguments, mode):
    command = StdioServerParameters(
        command=sys.executable, args=["-X", "importtime", "-m", "engine", "mcp", *arguments]
    )
    with log.open("w") as errors:
        result = session(stdio_client(command, errors), lambda client: judge(client, **CALL), mode=mode)
    assert not result.is_error, result.content
    wire, expected = result.structured_content, tiny_engine().system_one(**CALL).model_dump(mode="json")
    assert json.loads(result.content[0].text) == wire
    assert wire.keys() == expected.keys()
    assert wire["answers"].keys() == expected["answers"].keys()
    for name, field in [("leak", "noul"), ("trade", "probabilities"), ("harm", "probabilities")]:
        assert wire["answers"][name][field] == pytest.approx(expected["answers"][name][field], abs=1e-5)
    return {line.rpartition("|")[2].strip() for line in log.read_text().splitlines()}


@pytest.mark.slow
@pytest.mark.hub
def test_a_local_model_answers_over_stdio(tmp_path):
    options = ["--model", str(tiny_folder()), "--device", "cpu", "--dtype", "float32"]
    assert "torch" in over_stdio(tmp_path / "log", *options, mode="legacy")


@pytest.mark.slow
@pytest.mark.hub
def test_a_running_server_answers_over_stdio_with_no_torch(tmp_path):
    with serving(tiny_engine()) as server:
        imported = over_stdio(tmp_path / "log", "--url", url(server), mode="auto")
    assert "mcp" in imported
    assert "torch" not in imported


@pytest.mark.slow
def test_mid_load_it_speaks_only_protocol_and_exits_when_stdin_closes():
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    command = [sys.executable, "-c", NOISY_ENDLESS_LOAD, "mcp"]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        try:
            send(id=1, method="initialize", params=hello)
            assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "forkscore"
            send(method="notifications/initialized")
            send(id=2, method="tools/call", params={"name": "judge", "arguments": CALL})
            assert server.stderr.readline() == "noise from Python\n"
            assert server.stderr.readline() == "noise from C\n"
            send(id=3, method="tools/list")
            assert json.loads(server.stdout.readline())["result"]["tools"][0]["name"] == "judge"
            rest, _ = server.communicate(timeout=PATIENCE)
        finally:
            server.kill()
    assert server.returncode == 0
    assert all("error" in json.loads(line) for line in rest.splitlines())


@pytest.mark.slow
def test_a_repeated_key_is_a_tool_error_and_spoils_no_other_call():
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    call = json.dumps({"name": "judge", "arguments": CALL})
    repeats = {"leak": '"trade"', "pipes": '"roof"', "state": '"questions"', "type": '"instructions"'}
    command = [sys.executable, "-m", "engine", "mcp", "--model", "null"]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as server:

        def ask(method, params):
            print(
                f'{{"jsonrpc":"2.0","id":7,"method":"{method}","params":{params}}}',
                file=server.stdin,
                flush=True,
            )
            return json.loads(server.stdout.readline())["result"]

        try:
            ask("initialize", json.dumps(hello))
            print('{"jsonrpc":"2.0","method":"notifications/initialized"}', file=server.stdin, flush=True)
            for key, replaced in repeats.items():
                result = ask("tools/call", call.replace(replaced, f'"{key}"'))
                assert result["isError"] and f"{key!r} appears twice" in result["content"][0]["text"]
            assert ask("tools/call", call)["structuredContent"]["answers"].keys() == CALL["questions"].keys()
        finally:
            server.kill()


def test_the_input_schema_takes_every_type_of_question_and_no_other():
    jsonschema.validate(CALL, JUDGE.input_schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            CALL | {"questions": {"a": {"type": "box", "instructions": "?"}}}, JUDGE.input_schema
        )


def test_a_state_arrives_as_it_was_sent():
    states, listener = ['{"a": 1}', "[1]", "null", {"z": 1, "a": [None]}, ["x"]], Listener()

    async def conversation(client):
        for state in states:
            await judge(client, state)

    session(create_server(lambda: listener), conversation)
    assert json.dumps(listener.states) == json.dumps(states)


def test_objects_sent_as_strings_of_json_are_read_and_checked_alike():
    asked = CALL["questions"]
    forms = [
        asked,
        json.dumps(asked),
        {name: json.dumps(question) for name, question in asked.items()},
        {name: fields | {"criteria": json.dumps(fields["criteria"])} for name, fields in asked.items()},
    ]
    faulty = {"appears twice": json.dumps(asked).replace("trade", "leak"), "Invalid JSON": '{"leak": '}

    async def conversation(client):
        return [await judge(client, questions=form) for form in [*forms, *faulty.values()]]

    results = session(create_server(NullDecider), conversation)
    assert results[0].structured_content["answers"].keys() == asked.keys()
    assert [result.structured_content for result in results[1:4]] == [results[0].structured_content] * 3
    for result, fault in zip(results[4:], faulty, strict=True):
        assert result.is_error and fault in result.content[0].text


@pytest.mark.hub
def test_a_bad_request_is_a_tool_error_that_names_the_fault():
    async def conversation(client):
        with pytest.raises(MCPError, match="the only tool"):
            await client.call_tool("jury", CALL)
        return [
            await client.call_tool("judge"),
            await judge(client, questions={"trade": {"type": "choice", "instructions": "Who?"}}),
            await judge(client, "drip " * 9000),
        ]

    results = session(create_server(tiny_engine), conversation)
    for result, fault in zip(results, ["state", "questions.trade.criteria", "tokens"], strict=True):
        assert result.is_error
        assert fault in result.content[0].text


@pytest.mark.parametrize("error", [ModelError("no such folder"), RuntimeError("no such folder")])
def test_a_failed_load_is_the_error_of_every_call(error):
    def load():
        raise error

    async def conversation(client):
        return [await judge(client), await judge(client)]

    results = session(create_server(load), conversation)
    expected = (True, "the model did not load: no such folder")
    assert [(result.is_error, result.content[0].text) for result in results] == [expected] * 2


def test_cancelling_a_call_stops_its_work_and_spares_the_load():
    listener, loading, may_finish = Listener(), Event(), Event()

    def load():
        loading.set()
        may_finish.wait(PATIENCE)
        return listener

    async def conversation(client):
        early = asyncio.create_task(judge(client, "early"))
        await asyncio.to_thread(loading.wait, PATIENCE)
        early.cancel()
        await asyncio.wait([early])
        await client.list_tools()  # by its reply, the server has had the cancellation
        may_finish.set()
        slow = asyncio.create_task(judge(client, "hang"))
        await listener.hanging.wait()
        slow.cancel()
        await listener.stopped.wait()
        return await judge(client, "last")

    assert not session(create_server(load), conversation, mode="legacy").is_error
    assert listener.states == ["hang", "last"]
