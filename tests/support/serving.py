"""A server on a loopback socket, and engines to put behind it."""

import json
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from bench.harness.shapes import random_model, shape_config
from engine import Engine
from engine.schema import NoulAnswer, Response, Usage
from engine.server.app import create_app
from engine.server.network import bind, http_server, url_of
from tests.conftest import SMOL
from tests.support.models import TINY

ROUTE = "/v1/systemone"
QUESTIONS = {"leak": {"type": "noul", "instructions": "Is something leaking?"}}
REQUEST = {"model": "jev-latest", "state": "Water is pooling under the sink", "questions": QUESTIONS}
BODY = json.dumps(REQUEST).encode()
PATIENCE = 120
PADDING = 1024  # rows of the tiny model's head that no token has


@cache
def _tiny_directory():
    directory, tokenizer = TemporaryDirectory(), AutoTokenizer.from_pretrained(SMOL)
    sizes = TINY | {"vocab_size": len(tokenizer) + PADDING, "max_position_embeddings": 8192}
    random_model(shape_config("SmolLM2-135M", **sizes), "cpu", torch.float32).save_pretrained(directory.name)
    tokenizer.save_pretrained(directory.name)
    return directory


def tiny_folder():
    """A checkpoint with SmolLM2's tokenizer and two small random layers: the real path, in milliseconds."""
    return Path(_tiny_directory().name)


def load_tiny(**options):
    return Engine.load(tiny_folder(), device="cpu", dtype="float32", tune=False, **options)


tiny_engine = cache(load_tiny)


class StandIn:
    """Records the requests that get past the HTTP layer."""

    name = "stand-in"
    unavailable = setup = calibration = None

    def __init__(self, error=None):
        self.error = error
        self.requests = []

    async def aanswer(self, request, *, scope):
        self.requests.append(request)
        if self.error:
            raise self.error
        answers = {name: NoulAnswer(noul=0.5) for name in request.questions}
        return Response(model=self.name, usage=Usage(input_tokens=1), answers=answers)


@contextmanager
def serving(engine, access=None, limits=None, receipts=None):
    with bind("127.0.0.1", 0, loopback_only=True) as listener:
        listener.listen()
        server = http_server(create_app(engine, access, limits, receipts))
        thread = threading.Thread(target=server.run, args=([listener],))
        base_url = url_of(listener.getsockname())
        with httpx2.Client(base_url=base_url, timeout=PATIENCE, trust_env=False) as client:
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


def url(client):
    return str(client.base_url).rstrip("/")


def begin(client, body, headers=None, route=ROUTE):
    """Send a request without waiting for its reply."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=PATIENCE)
    connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body), headers or {})
    return connection


def finish(connection):
    with connection.getresponse() as reply:
        whole = httpx2.Response(reply.status, headers=reply.getheaders(), content=reply.read())
    connection.close()
    return whole


def refusal(reply):
    assert reply.headers["content-type"] == "application/json"
    assert reply.headers["x-typesafe-request-id"]
    detail = reply.json()["detail"]
    return reply.status_code, detail[0]["type"] if isinstance(detail, list) else detail["error_type"]


def metrics(client):
    """Each sample by its name and the values of its labels."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
