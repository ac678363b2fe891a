"""Metrics and the OpenAPI document."""

import pytest
from jsonschema import Draft202012Validator

from engine.server.access import Access
from engine.server.routes import MODEL_ROUTES
from tests.support.serving import REQUEST, ROUTE, StandIn, load_tiny, metrics, serving, tiny_engine


@pytest.mark.hub
def test_metrics_count_this_apps_requests_and_the_engines_work():
    request = {**REQUEST, "state": "drip " * 100}
    with load_tiny() as engine, serving(engine) as client, serving(engine) as other:
        before = metrics(client)
        cold, warm = (client.post(ROUTE, json=request).json()["usage"] for _ in range(2))
        client.post(ROUTE, json={})
        client.get("/private-words")
        after = metrics(client)
        assert not any("seconds_count" in name for name, *_ in metrics(other))

    def rise(name):
        return after[f"forkscore_{name}",] - before[f"forkscore_{name}",]

    assert rise("cached_tokens_total") == cold["x_cached_tokens"] + warm["x_cached_tokens"] > 100
    assert rise("computed_tokens_total") == 2 * cold["input_tokens"] - rise("cached_tokens_total")
    assert rise("batch_size_count") == rise("batch_size_sum") == 2
    assert rise("cache_bytes") > 0
    assert {
        key[1:]: count for key, count in after.items() if key[0] == "forkscore_request_seconds_count"
    } == {
        (ROUTE, "200"): 2,
        (ROUTE, "422"): 1,
    }


@pytest.mark.parametrize("route", MODEL_ROUTES)
@pytest.mark.hub
def test_openapi_describes_what_a_route_takes_and_gives(route):
    with serving(tiny_engine()) as client:
        document = client.get("/openapi.json").json()
        operation = document["paths"][route]["post"]
        example = operation["requestBody"]["content"]["application/json"]["example"]
        answered, refused = client.post(route, json=example), client.post(route, json={})

    assert (answered.status_code, refused.status_code) == (200, 422)
    for part, value in [
        (operation["requestBody"], example),
        (operation["responses"]["200"], answered.json()),
        (operation["responses"]["default"], refused.json()),
    ]:
        validator = Draft202012Validator(document | part["content"]["application/json"]["schema"])
        validator.validate(value)
        assert not validator.is_valid(dict.fromkeys(value, 0.5))


@pytest.mark.parametrize("keys", [(), ("secret",)])
def test_openapi_asks_for_a_key_only_when_the_server_does(keys):
    with serving(StandIn(), Access(keys=keys)) as client:
        assert ("security" in client.get("/openapi.json").json()) == bool(keys)
