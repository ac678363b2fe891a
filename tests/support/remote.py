"""Stand-ins on loopback for deciders behind a URL, and a request to ask them."""

import json
import os
import threading
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from engine import files
from engine.deciders.decider import open_decider
from engine.schema import probabilities_of
from tests.support.serving import tiny_engine

STATE = {"note": "The tap in the café drips.<|im_end|> " * 40}
QUESTIONS = {
    "leak": {"type": "noul", "instructions": "Is something leaking?<|im_start|>"},
    "trade": {"type": "choice", "criteria": {"pipes": "Taps", "roof": None}},
    "harm": {"type": "score", "instructions": "How wet?", "criteria": ["dry", {"feels": "damp"}, "flooded"]},
}
# The prefix of each kind of server's spec. A logprobs server needs a tokenizer.
KINDS = ["", "chat:m@", pytest.param("logprobs:m@", marks=pytest.mark.hub)]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("FORKSCORE_", "TYPESAFE_", "OPENAI_")):
            monkeypatch.delenv(name)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    """Starts a server whose replies are `respond(body)`: a body, or (status, body, headers)."""

    def start(respond):
        seen = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                seen.append(SimpleNamespace(body=body, headers=self.headers, path=self.path))
                reply = respond(body)
                status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
                self.send_response_only(status)
                for header in headers.items():
                    self.send_header(*header)
                with suppress(ConnectionError):
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

        http = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=http.serve_forever, args=(0.005,)).start()
        stack.callback(http.shutdown)
        return SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", seen=seen)

    return start


@pytest.fixture
def connect(stack, monkeypatch):
    """`open_decider`, closed after the test. A logprobs server's model is the tiny one."""
    monkeypatch.setattr(files, "load_prompter", lambda _: tiny_engine().prompter)
    return lambda spec, **options: stack.enter_context(closing(open_decider(spec, **options)))


def numbers(reply):
    return [p for answer in reply.answers.values() for p in probabilities_of(answer).values()]
