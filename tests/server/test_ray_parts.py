"""What Ray is told to do, with no cluster."""

import asyncio
import os
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.exceptions import ActorDiedError, ActorUnavailableError
from typer.testing import CliRunner

from engine.batch.ray import _ChunkReply, _lines
from engine.batch.replies import Line
from engine.cli.commands import app
from engine.cluster import Share, joined, kept_local
from engine.errors import BusyError, EngineError, SettingError, UnavailableError
from engine.server.access import KEYS_VARIABLE
from engine.server.ray import router as routing
from engine.server.ray.app import Arguments, build
from engine.server.ray.fleet import Fleet, ReplicaStatus
from engine.server.ray.router import Affinity, prefix_of

POLICY = "Be kind. " * 500
IDLE = dict.fromkeys("abcd", 0)
SHAPES = {
    "messages": lambda said: [{"role": "user", "content": text} for text in (POLICY, *said)],
    "text": lambda said: " ".join([POLICY, *said]),
    "fields after the messages": lambda said: {"policy": POLICY, "messages": said, "turn": len(said)},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_conversations_under_one_policy_spread_out_and_stay_put(shape):
    rng, router = random.Random(0), Affinity()
    said, homes = {n: [] for n in range(40)}, {}
    for n in [*said, *rng.choices(list(said), k=400)]:
        said[n].append(f"I would like {rng.randbytes(12).hex()}")
        loads = {replica: rng.randrange(4) for replica in IDLE} if n in homes else IDLE
        replica = router.place(prefix_of("key", SHAPES[shape](said[n])), loads)
        assert homes.setdefault(n, replica) == replica
    assert min(Counter(homes.values())[replica] for replica in IDLE) >= 9


def test_a_burst_of_one_state_spills_over():
    router, loads = Affinity(), dict(IDLE)
    for _ in range(400):
        loads[router.place(prefix_of("", POLICY), loads)] += 1
    assert max(loads.values()) <= 2 * min(loads.values()) + routing.SLACK_REQUESTS


def test_a_conversation_settles_elsewhere_when_its_replica_is_gone():
    router = Affinity()
    assert router.place(prefix_of("", ["Hi"]), {"a": 0, "b": 1}) == "a"
    assert router.place(prefix_of("", ["Hi", "No"]), {"b": 1}) == "b"
    assert router.place(prefix_of("", ["Hi", "No", "Oh"]), {"b": 1, "c": 0}) == "b"


@pytest.mark.parametrize(("limit", "value"), [("MAX_PREFIXES", 3), ("MAX_KEPT_BYTES", 3 * 21)])
def test_the_oldest_conversation_is_forgotten(monkeypatch, limit, value):
    monkeypatch.setattr(routing, limit, value)
    router, prefixes = Affinity(), [prefix_of("", letter * 20) for letter in "wxyz"]
    for prefix in prefixes:
        router.place(prefix, {"a": 0})
    assert [router.place(prefix, {"a": 1, "b": 0}) for prefix in reversed(prefixes)] == ["a", "a", "a", "b"]


def ask(*outcomes):
    left = list(outcomes)

    async def remote(*_):
        if isinstance(outcome := left.pop(0), ActorDiedError | ActorUnavailableError):
            raise outcome
        return outcome

    fleet = Fleet(SimpleNamespace(answer=SimpleNamespace(remote=remote)))
    return asyncio.run(fleet.ask("/v1/systemone", "request", ""))


def test_a_request_is_retried_only_when_its_replica_dies():
    died, unreachable = ActorDiedError(), ActorUnavailableError("gone", None)
    assert ask(died, unreachable, "reply") == "reply"
    with pytest.raises(UnavailableError):
        ask(died, died, died, "reply")
    with pytest.raises(BusyError):
        ask(BusyError("full"), "reply")


def test_dead_replicas_keep_their_totals_and_lose_their_gauges():
    a, b = (ReplicaStatus(name, "tiny", {"passes": 2, "queued": 1, "cache_bytes": 5}) for name in "ab")
    rounds = [[a, b], [a, ActorDiedError()], []]

    async def results_async(**_):
        return rounds.pop(0)

    fleet, seen = Fleet(SimpleNamespace(broadcast=lambda _: SimpleNamespace(results_async=results_async))), []
    for _ in range(3):
        asyncio.run(fleet.refresh())
        seen.append((fleet.stats()["passes"], fleet.stats()["queued"], bool(fleet.unavailable)))
    assert seen == [(4, 2, False), (4, 1, False), (4, 0, True)]


def test_a_worker_with_other_weights_or_a_fault_stops_the_lines():
    origin, line = {"model": "r1"}, Line(b"{}\n", False)
    for last, match, count in (
        (_ChunkReply({"model": "r2"}, [line]), "different model", 1),
        (_ChunkReply(origin, [line], UnavailableError("broken")), "broken", 2),
    ):
        written = []
        with pytest.raises(EngineError, match=match):
            written.extend(_lines(iter([_ChunkReply(origin, [line]), last]), origin))
        assert len(written) == count


@pytest.mark.parametrize(
    ("nodes", "device", "replicas", "share"),
    [
        ([{"CPU": 8}, {"CPU": 32, "GPU": 4}], "auto", None, Share(4, 1, 1)),
        ([{"CPU": 8}], "cuda", 2, Share(2, 1, 1)),
        ([{}, {"CPU": 8}, {"CPU": 16, "GPU": 1}], "cpu", None, Share(2, 8, 0)),
        ([{"CPU": 8}, {"CPU": 8}], "auto", 3, Share(3, 4, 0)),
        ([{"CPU": 2}], "auto", 3, Share(3, 1, 0)),
    ],
)
def test_each_replica_gets_a_gpu_or_its_share_of_cores(nodes, device, replicas, share):
    assert Share.of(nodes, device, replicas) == share


def test_a_config_needs_keys_or_no_auth_and_reserves_gpus(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    given = {"model": "m", "device": "cuda", "replicas": 3}
    with pytest.raises(SettingError, match="no_auth"):
        build(Arguments(**given))
    monkeypatch.setenv(KEYS_VARIABLE, "k")
    with pytest.raises(SettingError, match="no_auth"):
        build(Arguments(**given, no_auth=True))
    model, access, *_ = build(Arguments(**given))._bound_deployment.init_args
    model = model._bound_deployment
    assert (access.keys, model.num_replicas, model.ray_actor_options["num_gpus"]) == (("k",), 3, 1)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ("serve --replicas 2", "needs --ray"),
        ("serve --ray 127.0.0.1:1 --port 0", "fixed --port"),
        ("serve --ray 127.0.0.1:1 --host 0.0.0.0", "other machines could reach"),
        ("serve --ray nowhere", "HOST:PORT"),
        ("batch in.jsonl --out out.jsonl --ray 127.0.0.1:1 --model null", "needs a hub id or a folder"),
    ],
)
def test_wrong_options_are_refused_before_ray_is_reached(monkeypatch, arguments, match):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    with pytest.raises(SettingError, match=match):
        CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


def test_the_guard_starts_no_dashboard_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(Node, "start_api_server", start := lambda *_, **__: pytest.fail("it started"))
    before = dict(os.environ)
    with pytest.raises(KeyError), kept_local():
        Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        os.environ["SET_BY_RAY"] = "1"
        raise KeyError
    assert (Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER, dict(os.environ)) == (
        start,
        True,
        before,
    )


@pytest.mark.parametrize(
    ("owner", "name"), [(Node, "start_api_server"), (ray_constants, "ENABLE_RAY_CLUSTER")]
)
def test_a_ray_that_cannot_be_kept_local_is_not_started(monkeypatch, owner, name):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it started"))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delattr(owner, name)
    with pytest.raises(SettingError, match=f"has no .*{name}.*supported version"), joined("local"):
        pass
    assert getattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
