"""Choosing a decider, its key, and what all those behind a URL share."""

import asyncio
import math
import os
import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import BusyError, ModelError, RequestError, SettingError, TooLongError, UnavailableError
from engine.deciders.decider import open_decider
from engine.deciders.keys import key_for
from engine.deciders.spec import local_model, resolve_spec
from engine.server.access import Access
from tests.support.remote import KINDS, QUESTIONS, STATE, numbers
from tests.support.serving import PATIENCE, serving, tiny_engine, url, wait_until

NULL = open_decider("null")


@pytest.fixture
def silent(stack):
    """A port that takes connections and never answers."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


def unsure(body):
    return NULL.system_one(body["state"], body["questions"]).model_dump(mode="json")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("org/model", ("local", "org/model", "")),
        ("./null", ("local", "./null", "")),
        (Path("null"), ("local", "null", "")),
        ("null", ("null", "", "")),
        ("http://[::1]:1/", ("server", "", "http://[::1]:1")),
        ("jev-1.14.0@https://h.test/api/v1/systemone", ("server", "jev-1.14.0", "https://h.test/api")),
        ("logprobs:org/m@http://h.test:1", ("logprobs", "org/m", "http://h.test:1/v1")),
        ("chat:m:8b@https://h.test/v2/x/chat/completions", ("chat", "m:8b", "https://h.test/v2/x")),
    ],
)
def test_one_string_selects_a_decider(text, parts):
    assert resolve_spec(text) == parts
    assert parts[0] == "local" or resolve_spec(str(resolve_spec(text))) == parts


def test_the_environment_comes_between_the_argument_and_the_default(monkeypatch):
    assert resolve_spec(None, default="d").model == "d"
    monkeypatch.setenv("FORKSCORE_MODEL", "null")
    assert (open_decider().name, local_model("m", "serve")) == ("null", "m")
    with pytest.raises(SettingError, match="FORKSCORE_MODEL is null"):
        local_model(None, "serve")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "chat:secret",
        "logprobs:http://127.0.0.1:1",
        "http://user:secret@127.0.0.1:1",
        "http://user:secret@http://127.0.0.1:1",
        "chat:m@http://127.0.0.1:1/v1?key=secret",
        "ftp://user:secret@127.0.0.1",
        "http://127.0.0.1:99999",
    ],
)
def test_a_bad_spec_is_refused_without_quoting_it(text):
    with pytest.raises(SettingError) as refused:
        open_decider(text)
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("kind", KINDS)
def test_an_option_that_would_change_the_answers_is_never_dropped(connect, kind):
    spec = f"{kind}http://127.0.0.1:1"
    assert connect(spec, tune=False, cache_bytes=0, device="cpu", dtype="auto", adapter=None).name
    for option in ({"calibration": "c"}, {"adapter": "a"}, {"dtype": "float32"}, {"misspelt": 0}):
        with pytest.raises(SettingError, match=next(iter(option))):
            connect(spec, **option)


def test_null_replaces_a_decider_that_is_opened_with_options(monkeypatch):
    monkeypatch.setenv("FORKSCORE_MODEL", "null")
    assert open_decider(calibration="calibration.json", quantize="nf4").name == "null"


def test_null_is_unsure_of_anything_valid():
    rng = random.Random(0)
    for _ in range(50):
        options, levels = rng.randint(2, 255), rng.randint(2, 10)
        questions = {
            "choice": {"type": "choice", "criteria": dict.fromkeys(map(str, range(options)))},
            "score": {"type": "score", "criteria": ["level"] * levels},
        }
        reply = NULL.system_one("", questions)
        assert numbers(reply) == [1 / options] * options + [1 / levels] * levels
        assert [answer.confidence for answer in reply.answers.values()] == pytest.approx([0, 0])
    assert asyncio.run(NULL.asystem_one(STATE, QUESTIONS)).nouls["leak"].noul == 0.5
    with pytest.raises(RequestError):
        NULL.system_one(None, QUESTIONS)


def test_a_key_belongs_to_one_origin(monkeypatch):
    for name in ("FORKSCORE", "TYPESAFE", "OPENAI"):
        monkeypatch.setenv(f"{name}_API_KEY", f" {name.lower()}\n")
    homes = ["http://127.0.0.1:8090/v1", "HTTPS://API.typesafe.ai:443", "https://api.openai.com/v1"]
    assert list(map(key_for, homes)) == ["forkscore", "typesafe", "openai"]
    others = ["http://api.typesafe.ai", "https://api.typesafe.ai:8443", "https://api.typesafe.ai.test"]
    assert not any(map(key_for, [*others, "https://h.test/api.typesafe.ai", "http://127.0.0.1:8091"]))
    monkeypatch.setenv("FORKSCORE_API_ORIGIN", "https://mine.test")
    monkeypatch.setenv("TYPESAFE_BASE_URL", "https://proxy.test/jev")
    monkeypatch.setenv("OPENAI_BASE_URL", "?")
    assert list(map(key_for, ["https://mine.test/x", "https://proxy.test"])) == ["forkscore", "typesafe"]
    assert not any(map(key_for, homes))


@pytest.mark.parametrize(
    ("name", "value"),
    [("FORKSCORE_API_KEY", "se cret"), ("FORKSCORE_API_ORIGIN", "host"), ("FORKSCORE_TIMEOUT", "nan")],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingError, match=name):
        open_decider("http://127.0.0.1:8090")


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_reaches_no_other_server_redirect_proxy_or_message(server, connect, monkeypatch, kind):
    other = server(lambda _: (401, {}, {}))
    home = server(lambda _: (307, {"error": "secret-own has moved"}, {"location": other.url}))
    for name in ("TYPESAFE_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "secret-theirs")
    monkeypatch.setenv("FORKSCORE_API_KEY", "secret-own")
    monkeypatch.setenv("FORKSCORE_API_ORIGIN", home.url)
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(SettingError, match="Redirects") as refused:
        connect(kind + home.url).system_one(STATE, QUESTIONS)
    assert "secret" not in str(refused.value)
    assert (home.seen[0].headers["authorization"], other.seen) == ("Bearer secret-own", [])
    with pytest.raises(SettingError, match=f"FORKSCORE_API_ORIGIN={other.url}"):
        connect(kind + other.url).system_one(STATE, QUESTIONS)
    assert "secret" not in str(other.seen[0].headers)


@pytest.mark.hub
def test_our_server_answers_as_its_engine_from_any_thread_or_loop(connect, monkeypatch):
    expected = tiny_engine().system_one(STATE, QUESTIONS)
    with serving(tiny_engine(), Access(keys=("secret",))) as client:
        monkeypatch.setenv("FORKSCORE_API_KEY", "secret")
        monkeypatch.setenv("FORKSCORE_API_ORIGIN", url(client))
        decider = connect(url(client))
        with ThreadPoolExecutor(2) as pool:
            replies = list(pool.map(lambda _: asyncio.run(decider.asystem_one(STATE, QUESTIONS)), range(4)))
        replies.append(decider.system_one(STATE, QUESTIONS))
        with pytest.raises(TooLongError, match="context"):
            decider.system_one("drip " * 9000, QUESTIONS)
    for reply in replies:
        assert numbers(reply) == pytest.approx(numbers(expected), abs=1e-4)
        assert (reply.model, reply.x_setup) == (expected.model, expected.x_setup)
    assert replies[-1].usage.x_cached_tokens > 0


def test_a_servers_answers_keep_their_flags_and_take_the_questions_order(server, connect):
    def respond(body):
        reply = unsure(body) | {"x_calibrated": True}
        reply["answers"]["trade"]["probabilities"] = {"roof": 0.33, "pipes": 0.66}
        return reply | {"answers": dict(reversed(reply["answers"].items()))}

    peer = server(respond)
    reply = connect(f"jev-1.14.0@{peer.url}").system_one(STATE, QUESTIONS)
    assert (reply.x_calibrated, numbers(reply)[:4]) == (True, [0.5, 0.5, 0.66, 0.33])
    assert peer.seen[0].body == {"model": "jev-1.14.0", "state": STATE, "questions": QUESTIONS}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("leak", None),
        ("leak", {"noul": 1.2}),
        ("leak", {"noul": math.nan}),
        ("leak", {"noul": "high"}),
        ("trade", {"type": "noul", "noul": 0.5}),
        ("trade", {"choice": "wiring"}),
        ("trade", {"probabilities": {"pipes": 1}}),
        ("trade", {"probabilities": {"pipes": 0.9, "roof": 0.9}}),
        ("harm", {"confidence": math.inf}),
    ],
)
def test_an_answer_that_does_not_fit_its_question_is_an_error(server, connect, name, change):
    def respond(body):
        reply = unsure(body)
        answer = reply["answers"].pop(name)
        return reply | {"answers": reply["answers"] | ({name: answer | change} if change else {})}

    with pytest.raises(ModelError, match=name):
        connect(server(respond).url).system_one(STATE, QUESTIONS)


@pytest.mark.parametrize("kind", KINDS)
def test_failures_are_engine_errors_and_only_a_busy_server_is_tried_again(server, connect, kind):
    outcomes = {200: ModelError, 400: RequestError, 404: SettingError, 500: ModelError, 503: UnavailableError}
    peer = server(lambda _: (status, {"error": {"message": "why"}}, {"retry-after-ms": "0"}))
    decider = connect(kind + peer.url)
    for status, error in (outcomes | {429: BusyError}).items():
        peer.seen.clear()
        with pytest.raises(error, match="Invalid response" if status == 200 else "why"):
            decider.system_one(STATE, QUESTIONS)
        assert len(peer.seen) == (3 if status == 429 and "logprobs" not in kind else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_silent_or_absent_server_is_unavailable(silent, connect, stack, kind):
    with pytest.raises(UnavailableError, match=r"within 0\.05 s"):
        connect(kind + silent[1], timeout=0.05).system_one(STATE, QUESTIONS)
    deaf = stack.enter_context(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    with pytest.raises(UnavailableError, match="cannot reach"):
        connect(f"{kind}http://127.0.0.1:{deaf.getsockname()[1]}").system_one(STATE, QUESTIONS)


@pytest.mark.parametrize("error", [asyncio.CancelledError, UnavailableError])
def test_cancelling_or_closing_ends_a_call_and_hangs_up(silent, connect, error):
    listener, address = silent
    decider = connect(address, timeout=10 * PATIENCE)

    async def abandon():
        call = asyncio.ensure_future(decider.asystem_one(STATE, QUESTIONS))
        connection, _ = await asyncio.to_thread(listener.accept)
        connection.settimeout(PATIENCE)
        assert connection.recv(4) == b"POST"
        call.cancel() if error is asyncio.CancelledError else decider.close()
        with pytest.raises(error):
            await call
        return connection

    with asyncio.run(abandon()) as connection, connection.makefile("rb") as stream:
        assert stream.read()  # returns only once the client has hung up
    decider.close()
    with pytest.raises(UnavailableError, match="closed"):
        decider.system_one(STATE, QUESTIONS)


def test_a_forgotten_decider_leaves_no_thread():
    before = set(threading.enumerate())
    decider = open_decider("http://127.0.0.1:1")
    (thread,) = set(threading.enumerate()) - before
    del decider
    wait_until(lambda: not thread.is_alive())


@pytest.mark.slow
def test_choosing_is_light_and_clients_import_no_torch():
    script = (
        "import sys; from engine.deciders.decider import open_decider; assert 'pydantic' not in sys.modules;"
        "kept = [open_decider(spec) for spec in ('null', 'http://127.0.0.1:1', 'chat:m@http://127.0.0.1:1')];"
        "import engine.harness.transport; assert 'torch' not in sys.modules"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")
