"""The HTTP contract and who may call, on a loopback socket."""

import asyncio
import gzip
import socket

import httpx2
import pytest
from fastapi import FastAPI
from jevcompat import runner

from engine import NumericalError, OutOfMemoryError, RequestError
from engine.server.access import Access
from engine.server.app import create_app
from engine.server.body import zstd
from engine.server.network import bind
from tests.support.serving import (
    BODY,
    QUESTIONS,
    REQUEST,
    ROUTE,
    StandIn,
    begin,
    load_tiny,
    refusal,
    serving,
    tiny_engine,
    url,
)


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
@pytest.mark.hub
def test_jevcompat_passes_every_must_and_should(key, inapplicable):
    with serving(tiny_engine(), Access(keys=(key,) if key else ())) as client:
        report = runner.run(url(client), key=key)
    assert [finding.message for result in report.results for finding in result.findings] == []
    assert {result.id for result in report.results if result.status != "pass"} == inapplicable
    assert report.verdict == "conformant"


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_damaged_compressed_body_is_a_400(keyless, encoding):
    whole = {"gzip": gzip, "zstd": zstd}[encoding].compress(BODY)
    for content in (BODY, whole[:-9], whole[:10] + b"\xff" * 40):
        reply = keyless.post(ROUTE, content=content, headers={"content-encoding": encoding})
        assert refusal(reply) == (400, "api_usage_error")
        assert f"not valid {encoding}" in reply.text


def test_an_unknown_encoding_names_the_known_ones(keyless):
    reply = keyless.post(ROUTE, content=BODY, headers={"content-encoding": "br"})
    assert refusal(reply) == (415, "api_usage_error")
    assert "zstd" in reply.text


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "json_invalid"),
        (BODY[:-1], "json_invalid"),
        (BODY.replace(b"Water", b"Caf\xe9"), "json_invalid"),
        (b'{"state": [' + b"9" * 5000 + b"]}", "json_invalid"),
        (BODY.decode().encode("utf-16-le"), "json_invalid"),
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
        (OutOfMemoryError(REQUEST["state"]), (413, "out_of_memory")),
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
        leaver = begin(client, BODY, {"content-length": str(len(BODY) + 1)})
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


@pytest.mark.parametrize("path", ["/metrics", "/v1/completions", "/v1/chat/completions", "/playground-x"])
def test_keys_guard_the_other_routes_too(keyed, path):
    assert refusal(keyed.get(path)) == (403, "authentication_error")


@pytest.mark.parametrize("keys", [("first", "second"), ()], ids=["checked", "unchecked"])
@pytest.mark.hub
def test_different_keys_share_no_cached_tokens(keys):
    request = {**REQUEST, "state": "The tap drips all night. " * 40}
    with load_tiny() as engine, serving(engine, Access(keys=keys)) as client:

        def cached(key):
            reply = client.post(ROUTE, json=request, headers={"authorization": f"Bearer {key}"})
            return reply.json()["usage"]["x_cached_tokens"]

        cached("first")
        assert cached("first") > 200
        assert cached("second") == 0
        assert cached("second") > 200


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


def test_the_app_answers_when_mounted_in_another():
    outer = FastAPI()
    outer.mount("/judge", create_app(StandIn()))

    async def post():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(outer)) as client:
            return await client.post(f"http://localhost/judge{ROUTE}", json=REQUEST)

    assert asyncio.run(post()).json()["answers"].keys() == QUESTIONS.keys()
