"""The real engine behind the server, with its device held still or broken."""

import threading

import pytest
import torch
import typesafe_sdk as sdk

from engine.model.decoder import Decoder
from tests.support.serving import (
    PATIENCE,
    QUESTIONS,
    REQUEST,
    ROUTE,
    begin,
    finish,
    load_tiny,
    metrics,
    refusal,
    serving,
    url,
    wait_until,
)

pytestmark = pytest.mark.hub

BUDGET = 64
LONG = "drip " * 1000
LONG_REQUESTS = {
    ROUTE: {**REQUEST, "state": LONG},
    "/v1/completions": {"prompt": LONG, "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": LONG}], "max_tokens": 1},
}


class Device:
    """Stands before every forward pass, to hold it or fail it."""

    def __init__(self):
        self.free, self.entered, self.error = threading.Event(), threading.Event(), None

    def admit(self):
        self.entered.set()
        assert self.free.wait(PATIENCE)
        if self.error:
            raise self.error


@pytest.fixture
def engine():
    with load_tiny(token_budget=BUDGET, max_queue=3, cache_bytes=0) as engine:
        yield engine


@pytest.fixture
def client(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture
def device(client, monkeypatch):
    device, forward = Device(), Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *args: device.admit() or forward(*args))
    yield device
    device.free.set()


@pytest.mark.parametrize("route", LONG_REQUESTS)
def test_health_answers_during_long_work_which_stops_when_its_clients_leave(engine, client, device, route):
    before = engine.stats()["computed_tokens"]
    impatient = [begin(client, LONG_REQUESTS[route], route=route) for _ in range(3)]
    wait_until(lambda: device.entered.is_set() and engine.stats()["queued"] == 3)
    assert client.get("/health").status_code == 200
    for connection in impatient:
        connection.close()
    wait_until(lambda: engine.stats()["queued"] == 0)
    device.free.set()
    short = client.post(ROUTE, json=REQUEST).json()["usage"]["input_tokens"]
    # The pass that was under way, and no more.
    assert engine.stats()["computed_tokens"] - before <= BUDGET + short
    assert metrics(client)["forkscore_request_seconds_count", route, "499"] == 3


def test_a_full_queue_is_a_429_and_those_in_it_get_their_own_answers(engine, client, device):
    requests = [{**REQUEST, "state": state} for state in ("dry", "damp", "flooded")]
    waiting = [begin(client, request) for request in requests]
    wait_until(lambda: metrics(client)["forkscore_queued",] == 3)
    busy = client.post(ROUTE, json=REQUEST)
    assert (*refusal(busy), busy.headers["retry-after"]) == (429, "rate_limit_error", "1")
    device.free.set()
    answers = [finish(connection).json()["answers"]["leak"]["noul"] for connection in waiting]
    assert answers == pytest.approx([engine.answer(r).nouls["leak"].noul for r in requests], abs=1e-5)
    assert client.post(ROUTE, json=REQUEST).status_code == 200


def test_out_of_memory_fails_one_request_which_the_sdk_does_not_retry(client, device):
    device.error = torch.OutOfMemoryError()
    device.free.set()
    official = sdk.TypeSafeClient(api_key="unused", base_url=url(client))
    with official, pytest.raises(sdk.TypeSafeAPIError, match="does not fit in memory"):
        official.system_one("rain", QUESTIONS)
    device.error = None
    assert client.post(ROUTE, json=REQUEST).status_code == client.get("/health").status_code == 200
    assert metrics(client)["forkscore_request_seconds_count", ROUTE, "413"] == 1


def test_a_dead_device_thread_fails_requests_and_health(client, device, caplog):
    device.error = RuntimeError("illegal memory access")
    device.free.set()
    replies = [client.post(ROUTE, json=REQUEST), client.post(ROUTE, json=REQUEST), client.get("/health")]
    assert [refusal(reply) for reply in replies] == [(503, "unavailable")] * 3
    assert "illegal memory access" in caplog.text
    assert REQUEST["state"] not in caplog.text
