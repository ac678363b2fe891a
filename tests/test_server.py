"""The HTTP server, on a loopback socket: the contract with a real model, the guards with a stand-in."""

import asyncio
import gzip
import json
import socket
import threading
import tracemalloc
from contextlib import contextmanager
from http.client import HTTPConnection

import httpx2
import pytest
import typesafe_sdk as sdk
from jevcompat import runner

from engine import NumericalError, RequestError
from engine.schema import MAX_DEPTH, NoulAnswer, Response, Usage
from engine.server.access import Access
from engine.server.app import create_app
from engine.server.body import MAX_BODY_BYTES, zstd
from engine.server.network import bind, http_server, url_of

ROUTE = "/v1/systemone"
QUESTIONS = {"leak": {"type": "noul", "instructions": "Is something leaking?"}}
REQUEST = {"model": "jev-latest", "state": "Water is pooling under the sink", "questions": QUESTIONS}
BODY = json.dumps(REQUEST).encode()
COMPRESS = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress}
PATIENCE = 120


@contextmanager
def serving(engine, access=None):
    with bind("127.0.0.1", 0, loopback_only=True) as listener:
        listener.listen()
        server = http_server(create_app(engine, access))
        thread = threading.Thread(target=server.run, args=([listener],))
        with httpx2.Client(base_url=url_of(listener), timeout=PATIENCE, trust_env=False) as client:
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


def official_client(client):
    return sdk.TypeSafeClient(api_key="unused", base_url=str(client.base_url), timeout=PATIENCE)


def refusal(reply):
    assert reply.headers["content-type"] == "application/json"
    assert reply.headers["x-typesafe-request-id"]
    detail = reply.json()["detail"]
    return reply.status_code, detail[0]["type"] if isinstance(detail, list) else detail["error_type"]


class StandIn:
    """Records the requests that get past the HTTP layer."""

    name = "stand-in"

    def __init__(self, error=None):
        self.error = error
        self.requests = []

    async def aanswer(self, request):
        self.requests.append(request)
        if self.error:
            raise self.error
        answers = {name: NoulAnswer(noul=0.5) for name in request.questions}
        return Response(model=self.name, usage=Usage(input_tokens=1), answers=answers)


class Remembering:
    """Runs each distinct request once, since jevcompat repeats itself within a run and across runs."""

    def __init__(self, engine):
        self.engine, self.name, self.replies = engine, engine.name, {}

    async def aanswer(self, request):
        if repr(request) not in self.replies:
            self.replies[repr(request)] = await self.engine.aanswer(request)
        return self.replies[repr(request)]


class Watched:
    def __init__(self, engine):
        self.engine, self.name = engine, engine.name
        self.started, self.cancelled = threading.Semaphore(0), threading.Semaphore(0)

    async def aanswer(self, request):
        self.started.release()
        try:
            return await self.engine.aanswer(request)
        except asyncio.CancelledError:
            self.cancelled.release()
            raise


@pytest.fixture(scope="module")
def real(smol):
    with serving(smol) as client:
        yield client


@pytest.fixture(scope="module")
def remembering(smol):
    return Remembering(smol)


@pytest.fixture(scope="module")
def stand_in():
    return StandIn()


@pytest.fixture(scope="module")
def keyless(stand_in):
    with serving(stand_in, Access(hosts=("Scorer",))) as client:
        yield client


@pytest.fixture(scope="module")
def keyed():
    with serving(StandIn(), Access(keys=("first", "second"))) as client:
        yield client


@pytest.mark.parametrize(
    ("key", "inapplicable"),
    [
        # With no key and any model name accepted, jevcompat provokes no error other than a 422.
        (None, {"auth.bearer", "auth.missing", "auth.invalid", "errors.shape"}),
        ("secret", {"auth.ignored-when-off", "errors.shape"}),
    ],
)
def test_jevcompat_passes_every_must_and_should(remembering, key, inapplicable):
    with serving(remembering, Access(keys=(key,) if key else ())) as client:
        report = runner.run(str(client.base_url), key=key)
    assert [finding.message for result in report.results for finding in result.findings] == []
    assert {result.id for result in report.results if result.status != "pass"} == inapplicable
    assert report.verdict == "conformant"


def test_official_sdk_gets_the_engines_answers_for_a_compressed_body(real, smol):
    state = "The tap in the kitchen drips all night. " * 30
    questions = {
        "leak": sdk.Noul(instructions="Is something leaking?"),
        "trade": sdk.Choice(instructions="Who should come?", criteria={"pipes": "Taps", "roof": None}),
        "harm": sdk.Score(instructions="How wet is it?", criteria=["dry", "damp", "flooded"]),
    }
    sent = []
    http = httpx2.Client(timeout=PATIENCE, trust_env=False, event_hooks={"request": [sent.append]})
    with sdk.TypeSafeClient(api_key="unused", base_url=str(real.base_url), http_client=http) as client:
        reply = client.system_one(state, questions)
    direct = smol.system_one(state, questions)
    assert sent[0].headers["content-encoding"] == "zstd"
    assert reply.request_id
    assert reply.nouls["leak"].noul == pytest.approx(direct.nouls["leak"].noul, abs=1e-3)
    assert reply.choices["trade"].probabilities == pytest.approx(
        direct.choices["trade"].probabilities, abs=1e-3
    )
    assert reply.scores["harm"].score == pytest.approx(direct.scores["harm"].score, abs=1e-3)


def test_replies_name_the_loaded_model_not_the_alias(real, smol):
    assert real.post(ROUTE, json=REQUEST).json()["model"] == smol.name
    with official_client(real) as client:
        assert [model.name for model in client.models.list().models] == [smol.name]


def test_a_state_past_the_context_is_refused(real):
    assert refusal(real.post(ROUTE, json={**REQUEST, "state": "水漏れ " * 9000})) == (
        400,
        "max_tokens_exceeded",
    )


def test_health_answers_during_long_work_which_stops_when_its_client_leaves(smol):
    engine = Watched(smol)
    with serving(engine) as client:
        for attempt in range(3):
            impatient = HTTPConnection(client.base_url.host, client.base_url.port)
            impatient.request("POST", ROUTE, json.dumps({**REQUEST, "state": f"{attempt}" + " drip" * 1500}))
            assert engine.started.acquire(timeout=PATIENCE)
            assert all(client.get("/health").status_code == 200 for _ in range(10))
            impatient.close()
            # Had /health waited for the model, there would be nothing left to cancel.
            assert engine.cancelled.acquire(timeout=PATIENCE)
        assert client.post(ROUTE, json=REQUEST).status_code == 200


@pytest.mark.parametrize("encoding", COMPRESS)
def test_the_body_limit_is_exact_and_counts_inflated_bytes(keyless, stand_in, encoding):
    def post(size):
        content = COMPRESS[encoding](BODY.rjust(size))
        return keyless.post(ROUTE, content=content, headers={"content-encoding": encoding})

    stand_in.requests.clear()
    assert post(MAX_BODY_BYTES).status_code == 200
    assert refusal(too_big := post(MAX_BODY_BYTES + 1)) == (413, "api_usage_error")
    assert "32 MiB" in too_big.text
    assert [request.state for request in stand_in.requests] == [REQUEST["state"]]


@pytest.mark.parametrize("encoding", COMPRESS)
def test_an_oversized_body_of_undeclared_length_is_never_held_whole(keyless, encoding):
    megabyte = COMPRESS[encoding](b" " * 2**20)
    tracemalloc.start()
    try:
        reply = keyless.post(ROUTE, content=iter([megabyte] * 128), headers={"content-encoding": encoding})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reply.status_code == 413
    assert peak < 2 * MAX_BODY_BYTES


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_damaged_compressed_body_is_a_400(keyless, encoding):
    whole = COMPRESS[encoding](BODY)
    for content in (BODY, whole[:-9], whole[:10] + b"\xff" * 40):
        reply = keyless.post(ROUTE, content=content, headers={"content-encoding": encoding})
        assert refusal(reply) == (400, "api_usage_error")
        assert f"not valid {encoding}" in reply.text


def test_an_unknown_encoding_names_the_known_ones(keyless):
    reply = keyless.post(ROUTE, content=BODY, headers={"content-encoding": "br"})
    assert refusal(reply) == (415, "api_usage_error")
    assert "zstd" in reply.text


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 600, 100_000])
def test_deep_json_names_the_limit(keyless, depth):
    content = f'{{"state": {"[" * depth}{"]" * depth}, "questions": {json.dumps(QUESTIONS)}}}'
    reply = keyless.post(ROUTE, content=content)
    assert refusal(reply) == (422, "too_deep")
    assert str(MAX_DEPTH) in reply.json()["detail"][0]["msg"]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "json_invalid"),
        (BODY[:-1], "json_invalid"),
        (BODY.replace(b"Water", b"Caf\xe9"), "json_invalid"),
        (b'{"state": [' + b"9" * 5000 + b"]}", "json_invalid"),
        (b"[]", "model_type"),
        (b'{"state": [NaN]}', "finite_number"),
        (BODY.replace(b"Water", rb"\ud800"), "string_unicode"),
        (BODY.replace(b'"leak"', rb'"\ud800"'), "string_unicode"),
        (BODY.replace(b'"leak"', b'"leak": {}, "leak"'), "duplicate_key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_422(keyless, content, kind):
    assert refusal(keyless.post(ROUTE, content=content)) == (422, kind)


def test_a_422_points_at_the_field(keyless):
    reply = keyless.post(ROUTE, json={"questions": QUESTIONS})
    assert [(fault["loc"], fault["type"]) for fault in reply.json()["detail"]] == [
        (["body", "state"], "missing")
    ]


def test_images_are_refused_as_images(keyless):
    multipart = keyless.post(ROUTE, files={"request": BODY, "asset-0": b"\x89PNG"})
    inline = keyless.post(ROUTE, json={**REQUEST, "assets": {"a": {"type": "image", "data_base64": "AA=="}}})
    box = keyless.post(ROUTE, json={**REQUEST, "questions": {"where": {"type": "box"}}})
    assert [reply.status_code for reply in (multipart, inline, box)] == [415, 422, 422]
    assert all("image" in reply.text for reply in (multipart, inline, box))


def test_routing_errors_have_the_contracts_shape(keyless):
    assert refusal(keyless.get("/v1/nothing")) == (404, "api_usage_error")
    assert refusal(keyless.get(ROUTE)) == (405, "api_usage_error")


def test_each_reply_has_its_own_id(keyless):
    assert len({keyless.post(ROUTE, json=REQUEST).headers["x-typesafe-request-id"] for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RequestError(REQUEST["state"]), (400, "api_usage_error")),
        (NumericalError(REQUEST["state"]), (500, "server_error")),
        (KeyError(REQUEST["state"]), (500, "server_error")),
    ],
)
def test_engine_failures_are_json_and_keep_the_state_out_of_the_log(error, expected, caplog, capfd):
    with serving(StandIn(error)) as client:
        reply = client.post(ROUTE, json=REQUEST)
    assert refusal(reply) == expected
    assert (reply.headers["x-typesafe-request-id"] in caplog.text) == (reply.status_code == 500)
    assert REQUEST["state"] not in caplog.text + "".join(capfd.readouterr())


def test_a_client_that_leaves_mid_body_is_no_failure(caplog):
    with serving(engine := StandIn()) as client:
        leaver = HTTPConnection(client.base_url.host, client.base_url.port)
        leaver.request("POST", ROUTE, BODY, {"content-length": str(len(BODY) + 1)})
        assert client.get("/health").status_code == 200
        leaver.close()
    assert not engine.requests
    assert not caplog.records


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8090"}, 200),
        ({"host": "[::1]:8090"}, 200),
        ({"host": "scorer:8090"}, 200),
        ({"host": "localhost:8090", "origin": "http://localhost:8090"}, 200),
        ({"host": "localhost:8090", "origin": "http://localhost:3000"}, 403),
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example:8090", "origin": "http://rebound.example:8090"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"host": "[localhost"}, 403),
    ],
)
def test_only_the_servers_own_origin_reaches_the_engine(keyless, stand_in, headers, status):
    stand_in.requests.clear()
    assert keyless.post(ROUTE, json=REQUEST, headers=headers).status_code == status
    assert bool(stand_in.requests) == (status == 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer first"}, 200),
        ({"authorization": "bearer second", "host": "behind-a-proxy.example"}, 200),
        ({"authorization": "Bearer first", "origin": "https://elsewhere.example"}, 403),
        ({"authorization": "Bearer firs"}, 401),
        ({"authorization": b"Bearer caf\xe9"}, 401),
        ({"authorization": "Basic first"}, 403),
        ({}, 403),
    ],
)
def test_keys_guard_every_api_route(keyed, headers, status):
    assert keyed.post(ROUTE, json=REQUEST, headers=headers).status_code == status
    assert keyed.get("/v1/models", headers=headers).status_code == status


def test_health_needs_no_key(keyed):
    assert keyed.get("/health").json() == {"status": "ok"}


def test_replies_are_not_held_back_by_nagles_algorithm():
    async def nodelay(listener):
        accepted = asyncio.Queue()
        async with await asyncio.start_server(lambda _, writer: accepted.put_nowait(writer), sock=listener):
            with socket.create_connection(listener.getsockname()):
                writer = await accepted.get()
                option = writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                writer.close()
        return option

    assert asyncio.run(nodelay(bind("127.0.0.1", 0, loopback_only=True)))
