"""Clients that are silent, slow, numerous or merely ordinary, and stopping while they are connected."""

import asyncio
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPResponse

import httpx2
import pytest

from bench.harness.processes import started
from engine.harness import Receipts, read_decisions
from engine.schema import NoulAnswer, Response, Usage
from engine.server import body, connections, limits
from engine.server.app import create_app
from engine.server.network import bind, http_server
from tests.support.serving import BODY, PATIENCE, REQUEST, ROUTE, StandIn, serving, wait_until

HEAD = b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n" % len(BODY)
WHOLE = HEAD + b"\r\n" + BODY
STALLED = {"silent": b"", "headers": HEAD, "body": WHOLE[:-1]}
FEW_FILES = """
import resource, sys
from types import SimpleNamespace
from engine.harness import Receipts
from engine.deciders.null import NullDecider
from engine.server.app import create_app
from engine.server.network import bind, http_server

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
aanswer = lambda request, scope: NullDecider().asystem_one(request.state, request.questions)
engine = SimpleNamespace(name="null", unavailable=None, aanswer=aanswer)
app = create_app(engine, receipts=Receipts(sys.argv[1]))
http_server(app).run([bind("127.0.0.1", int(sys.argv[-1]), loopback_only=True)])
"""


class Wordy(StandIn):
    """Its reply is larger than any socket's buffers."""

    async def aanswer(self, request, *, scope):
        self.requests.append(request)
        answers = {"leak": NoulAnswer(noul=0.5), "x" * 2**25: NoulAnswer(noul=0.5)}
        return Response(model=self.name, usage=Usage(input_tokens=1), answers=answers)


class Slow(StandIn):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    async def aanswer(self, request, *, scope):
        reply = await super().aanswer(request, scope=scope)
        await asyncio.sleep(self.seconds)
        return reply


def connect(client, sent=b""):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=10)
    connection.sendall(sent)
    return connection


def status_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    reply.read()
    return reply.status


def rest_of(connection):
    received = bytearray()
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            received += piece
    return received


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(body, "STALL_SECONDS", 0.5)


@pytest.mark.slow
def test_stalled_requests_are_closed_but_not_one_that_waits_for_the_model(impatient):
    with serving(Slow(2)) as client:
        stalled = {name: connect(client, sent) for name, sent in STALLED.items()}
        assert client.post(ROUTE, json=REQUEST).status_code == 200
        said = {name: rest_of(connection)[:12] for name, connection in stalled.items()}
    assert said == {"silent": b"", "headers": b"", "body": b"HTTP/1.1 408"}


@pytest.mark.parametrize("earlier", [b"", WHOLE], ids=["first", "second"])
def test_a_trickle_of_headers_does_not_keep_a_connection(impatient, earlier):
    with serving(StandIn()) as client, connect(client, earlier) as connection:
        assert not earlier or status_on(connection) == 200
        connection.sendall(HEAD)
        with pytest.raises(ConnectionError):
            for _ in range(200):
                connection.sendall(b"x")
                time.sleep(0.05)


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped(impatient):
    with serving(Wordy()) as client, connect(client, WHOLE) as connection:
        assert connection.recv(1)
        for _ in range(3):  # each is dropped at a later check of the server's than the last
            rest_of(connect(client))
        assert len(rest_of(connection)) < 2**25


@pytest.mark.parametrize("stalled", STALLED)
@pytest.mark.slow
def test_others_are_served_at_the_file_limit_and_the_log_stays_short(tmp_path, stalled):
    command = [sys.executable, "-c", FEW_FILES, tmp_path / "receipts"]
    with (
        (tmp_path / "log").open("wb") as log,
        started(command, log) as (_, port),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=20, trust_env=False) as client,
        ExitStack() as crowd,
    ):
        for _ in range(200):
            crowd.enter_context(connect(client, STALLED[stalled]))
            connect(client, b"not HTTP\r\n\r\n").close()
        assert client.get("/health").status_code == client.post(ROUTE, json=REQUEST).status_code == 200
    assert len((tmp_path / "log").read_text().splitlines()) == 1


def test_clients_that_never_pause_make_way_and_lose_no_request(monkeypatch):
    monkeypatch.setattr(connections, "connection_room", lambda: 2)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", PATIENCE)  # so that none counts as silent
    done = threading.Event()

    def keep_asking():
        statuses = set()
        with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
            while not done.is_set():
                connection.request("POST", ROUTE, BODY)
                with connection.getresponse() as reply:
                    statuses.add(reply.read() and reply.status)
        return statuses

    with serving(engine := Slow(0.05)) as client, ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(keep_asking) for _ in range(2)]
        try:
            wait_until(lambda: len(engine.requests) > 10)
            with connect(client, WHOLE) as newcomer:
                assert status_on(newcomer) == 200
        finally:
            done.set()
        assert [statuses.result() for statuses in asking] == [{200}] * 2


@pytest.mark.parametrize(("engine", "error"), [(Wordy(), None), (Slow(PATIENCE), "ClientDisconnect")])
def test_stopping_has_a_deadline_and_leaves_receipts(monkeypatch, tmp_path, caplog, engine, error):
    monkeypatch.setattr(limits, "SHUTDOWN_SECONDS", 1)
    with serving(engine, receipts=Receipts(tmp_path / "receipts")) as client:
        connection = connect(client, WHOLE)
        assert error or connection.recv(1)
        wait_until(lambda: engine.requests)
    assert len(rest_of(connection)) < 2**25
    assert [decision.error for decision in read_decisions(tmp_path / "receipts")] == [error]
    assert "closing 1 connections" in caplog.text


def test_a_connection_made_as_the_server_stops_is_not_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(limits, "SHUTDOWN_SECONDS", 1)
    server, made = http_server(create_app(StandIn())), connections.Connection.__init__

    def stop_meanwhile(*args, **options):
        made(*args, **options)
        server.should_exit = True
        asyncio.get_running_loop().call_soon(server._accepting[0].cancel)  # as `shutdown` does first

    monkeypatch.setattr(connections.Connection, "__init__", stop_meanwhile)
    with bind("127.0.0.1", 0, loopback_only=True) as listener, ThreadPoolExecutor(1) as pool:
        listener.listen()
        with socket.create_connection(listener.getsockname()):
            pool.submit(server.run, [listener]).result()
    assert not caplog.records


def test_an_offer_of_http2_as_javas_client_makes_it_is_declined_and_answered():
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n\r\n"
    with serving(StandIn()) as client, connect(client) as connection:
        for _ in range(2):
            connection.sendall(HEAD + offer)
            connection.sendall(BODY)
            assert status_on(connection) == 200


@pytest.mark.slow
def test_a_connection_can_be_used_again_after_a_pause(impatient):
    with serving(StandIn()) as client, connect(client, WHOLE) as connection:
        assert status_on(connection) == 200
        time.sleep(5.5)  # uvicorn's own limit is 5 s
        connection.sendall(WHOLE)
        assert status_on(connection) == 200


@pytest.mark.slow
def test_a_connection_can_be_used_again_after_a_refusal_that_came_before_the_body(impatient):
    with serving(StandIn()) as client, connect(client, HEAD + b"content-encoding: br\r\n\r\n") as connection:
        assert status_on(connection) == 415
        connection.sendall(BODY)
        time.sleep(2)
        connection.sendall(WHOLE)
        assert status_on(connection) == 200
