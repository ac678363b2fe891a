"""The benchmark compares like with like."""

import random

import pytest
import torch

from bench import peers
from bench.compare import OURS, contenders, describe, load_pair, race
from bench.floor import Floor
from bench.workloads import WORKLOADS, Workload
from tests.support.models import FAMILIES, TINY


@pytest.mark.parametrize("family", ["llama", "hybrid", "hybrid-moe"])
def test_every_contender_computes_the_same_logits(family):
    shape, changes = FAMILIES[family]
    engine, model = load_pair(shape, "cpu", "float32", **TINY | changes)
    request = Workload(70, (3, 20, 9)).draw(random.Random(0), engine.vocab)
    with engine:
        for contender in contenders(engine, model).values():
            assert torch.allclose(contender(*request), peers.per_question(model, *request), atol=1e-3)


def test_only_the_cached_workload_repeats_its_state():
    rng = random.Random(0)
    for name, workload in WORKLOADS.items():
        (first, questions), (second, _) = workload.draw(rng, 1000), workload.draw(rng, 1000)
        assert (first == second) == (name == "cached")
        assert len({question[0] for question in questions}) == len(questions)
    assert Workload.named("500+3x40") == Workload(500, (40, 40, 40))


def test_contenders_take_turns_on_the_same_request():
    calls = []
    field = {name: lambda state, _, name=name: calls.append((name, state)) for name in (OURS, "peer")}
    floor = Floor(weights=10**9, weight_bytes=2 * 10**9, flops_per_second=1e12, bytes_per_second=1e10)
    result = race(field, Workload(100, (50, 50)), 1000, floor, rounds=2)
    names, states = zip(*calls[2:], strict=True)
    assert names == (OURS, "peer") * 2 and states[0] == states[1] != states[2] == states[3]
    assert result["floor_ms"] == pytest.approx(400) and floor.seconds(1) == pytest.approx(0.2)
    assert "peer" in describe("test", result)
