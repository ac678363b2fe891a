"""Requests that are too large, and the memory that it takes to find that out."""

import gc
import gzip
import json
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from engine.schema import MAX_DEPTH, decode
from engine.server import body
from engine.server.limits import DEEPEST, MIB, Limits
from tests.support.serving import (
    BODY,
    PATIENCE,
    QUESTIONS,
    REQUEST,
    ROUTE,
    StandIn,
    begin,
    finish,
    refusal,
    serving,
    tiny_engine,
    wait_until,
)

MAX_BODY_BYTES = 32 * MIB
COMPRESS = {"identity": bytes, "gzip": gzip.compress, "zstd": body.zstd.compress}


@pytest.fixture(scope="module")
def stand_in():
    return StandIn()


@pytest.fixture(scope="module")
def keyless(stand_in):
    with serving(stand_in) as client:
        yield client


@contextmanager
def peak_under(limit):
    """With the collector off, so that what only it would free counts."""
    gc.disable()
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()
        gc.enable()


def post_compressed(client, content):
    return client.post(ROUTE, content=content, headers={"content-encoding": "zstd"})


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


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
    with peak_under(2 * MAX_BODY_BYTES):
        reply = keyless.post(ROUTE, content=iter([megabyte] * 128), headers={"content-encoding": encoding})
    assert reply.status_code == 413


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 600, 100_000])
def test_deep_json_names_the_limit(keyless, depth):
    content = f'{{"state": {"[" * depth}{"]" * depth}, "questions": {json.dumps(QUESTIONS)}}}'
    reply = keyless.post(ROUTE, content=content)
    assert refusal(reply) == (422, "too_deep")
    assert str(MAX_DEPTH) in reply.json()["detail"][0]["msg"]


@pytest.mark.parametrize("limits", [Limits(depth=2, questions=2), Limits(depth=DEEPEST, questions=1500)])
@pytest.mark.hub
def test_depth_and_questions_can_be_lowered_or_raised(limits):
    def post(depth=1, questions=1):
        score = {"type": "score", "criteria": ["flat", nested(depth)]}
        return client.post(ROUTE, json={"state": "", "questions": dict.fromkeys(range(questions), score)})

    with serving(tiny_engine(), limits=limits) as client:
        assert post(depth=limits.depth).json()["answers"]["0"]["legend"]["1"] == nested(limits.depth)
        assert len(post(questions=limits.questions).json()["answers"]) == limits.questions
        assert f"at most {limits.depth} levels" in post(depth=limits.depth + 1).text
        assert f"at most {limits.questions} items" in post(questions=limits.questions + 1).text


@pytest.mark.hub
def test_a_state_past_the_context_is_refused_before_any_compute():
    with serving(engine := tiny_engine()) as client:
        before = engine.stats()
        reply = client.post(ROUTE, json={**REQUEST, "state": "水漏れ " * 9000})
    assert refusal(reply) == (400, "max_tokens_exceeded")
    assert engine.stats() == before


@pytest.mark.parametrize("item", [b"[]", b"{}", b'"\\""', b"0"])
def test_millions_of_tiny_values_are_refused_unparsed(keyless, item):
    items = (item + b",") * (30 * MIB // (len(item) + 1))
    content = body.zstd.compress(b'{"state": [%s 0]}' % items)
    with peak_under(2 * MAX_BODY_BYTES):
        assert refusal(post_compressed(keyless, content)) == (400, "max_tokens_exceeded")


def test_values_are_counted_outside_strings_wherever_the_windows_fall(monkeypatch):
    rng = random.Random(0)
    for window in range(1, 12):
        monkeypatch.setattr(body, "_WINDOW_BYTES", window)
        texts = ["".join(rng.choices('\\",[{é', k=rng.randrange(6))) for _ in range(50)]
        data = json.dumps([{text: [text]} for text in texts], ensure_ascii=window % 2).encode()
        assert body.count_values(data) == 3 * len(texts)


@pytest.mark.parametrize(
    "place",
    [
        lambda many: many,
        lambda many: {"q": {"type": "noul", **many}},
        lambda many: {"q": {"type": "noul", "criteria": many}},
    ],
    ids=["questions", "fields", "criteria"],
)
def test_a_great_many_faults_are_not_each_described(keyless, place):
    content = json.dumps({"state": "", "questions": place(dict.fromkeys(map(str, range(20_000))))})
    with peak_under(5 * MIB):
        assert refusal(keyless.post(ROUTE, content=content)) == (422, "too_long")


@pytest.mark.hub
def test_refused_bodies_are_freed_at_once_however_many_come_together():
    content = body.zstd.compress(json.dumps({**REQUEST, "state": "rain " * MIB}).encode())
    with serving(tiny_engine()) as client, ThreadPoolExecutor(2) as pool, peak_under(80 * MIB):
        replies = pool.map(post_compressed, [client] * 16, [content] * 16)
        assert {refusal(reply) for reply in replies} == {(400, "max_tokens_exceeded")}


def test_large_bodies_share_one_allowance_which_small_ones_do_not_need(keyless):
    content = BODY.rjust(30 * MIB)
    compressed = body.zstd.compress(content)
    unfinished = [begin(keyless, content, {"content-length": len(content) + 1}) for _ in range(4)]
    wait_until(lambda: post_compressed(keyless, compressed).status_code == 429)
    assert refusal(busy := keyless.post(ROUTE, content=content)) == (429, "rate_limit_error")
    assert busy.headers["retry-after"]
    assert keyless.post(ROUTE, content=BODY).status_code == 200
    for connection in unfinished:
        connection.close()
    wait_until(lambda: post_compressed(keyless, compressed).status_code == 200)


def test_a_stalled_upload_is_given_up(keyless, monkeypatch):
    monkeypatch.setattr(body, "UPLOAD_SECONDS", 0.01)
    assert finish(begin(keyless, BODY, {"content-length": len(BODY) + 1})).status_code == 408


def test_others_are_answered_while_a_large_body_is_parsed(keyless, monkeypatch):
    parsing, go_on = threading.Event(), threading.Event()

    def held_if_large(data, *options):
        if len(data) > MIB:
            parsing.set()
            go_on.wait(PATIENCE)
        return decode.decode_json(data, *options)

    monkeypatch.setattr(body, "decode_json", held_if_large)
    large = begin(keyless, body.zstd.compress(BODY.rjust(2 * MIB)), {"content-encoding": "zstd"})
    assert parsing.wait(PATIENCE)
    assert keyless.get("/health").status_code == keyless.post(ROUTE, content=BODY).status_code == 200
    go_on.set()
    assert finish(large).status_code == 200
