"""What Ray is told to do, with no cluster."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, ActorUnavailableError
from typer.testing import CliRunner

from engine.batch.ray import _Answered, _lines
from engine.batch.replies import Line
from engine.cli import app
from engine.cluster import Share
from engine.errors import BusyError, EngineError, SettingError, UnavailableError
from engine.server.access import KEYS_VARIABLE
from engine.server.ray import affinity
from engine.server.ray.affinity import Affinity, trail_of
from engine.server.ray.app import Arguments, build
from engine.server.ray.fleet import Fleet, Report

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
        replica = router.place(trail_of("key", SHAPES[shape](said[n])), loads)
        assert homes.setdefault(n, replica) == replica
    assert min(Counter(homes.values())[replica] for replica in IDLE) >= 9


def test_a_burst_of_one_state_spills_over():
    router, loads = Affinity(), dict(IDLE)
    for _ in range(400):
        loads[router.place(trail_of("", POLICY), loads)] += 1
    assert max(loads.values()) <= 2 * min(loads.values()) + affinity.SLACK_REQUESTS


def test_a_conversation_settles_elsewhere_when_its_replica_is_gone():
    router = Affinity()
    assert router.place(trail_of("", ["Hi"]), {"a": 0, "b": 1}) == "a"
    assert router.place(trail_of("", ["Hi", "No"]), {"b": 1}) == "b"
    assert router.place(trail_of("", ["Hi", "No", "Oh"]), {"b": 1, "c": 0}) == "b"


@pytest.mark.parametrize(("limit", "value"), [("MAX_TRAILS", 3), ("MAX_KEPT_BYTES", 3 * 21)])
def test_the_oldest_conversation_is_forgotten(monkeypatch, limit, value):
    monkeypatch.setattr(affinity, limit, value)
    router, trails = Affinity(), [trail_of("", letter * 20) for letter in "wxyz"]
    for trail in trails:
        router.place(trail, {"a": 0})
    assert [router.place(trail, {"a": 1, "b": 0}) for trail in reversed(trails)] == ["a", "a", "a", "b"]


def ask(*outcomes):
    left = list(outcomes)

    async def remote(*_):
        if isinstance(outcome := left.pop(0), ActorDiedError | ActorUnavailableError):
            raise outcome
        return outcome

    fleet = Fleet(SimpleNamespace(answer=SimpleNamespace(remote=remote)))
    return asyncio.run(fleet.routes()["/v1/systemone"].answer(fleet, "request", scope=""))


def test_a_request_is_retried_only_when_its_replica_dies():
    died, unreachable = ActorDiedError(), ActorUnavailableError("gone", None)
    assert ask(died, unreachable, "reply") == "reply"
    with pytest.raises(UnavailableError):
        ask(died, died, died, "reply")
    with pytest.raises(BusyError):
        ask(BusyError("full"), "reply")


def test_dead_replicas_keep_their_totals_and_lose_their_gauges():
    a, b = (Report(name, "tiny", {"passes": 2, "queued": 1, "cache_bytes": 5}) for name in "ab")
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
        (_Answered({"model": "r2"}, [line]), "different model", 1),
        (_Answered(origin, [line], UnavailableError("broken")), "broken", 2),
    ):
        written = []
        with pytest.raises(EngineError, match=match):
            written.extend(_lines(iter([_Answered(origin, [line]), last]), origin))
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
