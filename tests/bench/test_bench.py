"""The benchmark compares like with like."""

import random
import runpy
import sys

import pytest
import torch

from bench import gate, host
from bench.__main__ import main
from bench.harness.compare import OURS, PER_QUESTION, Floor, contenders, engine_logits, load_pair, race
from bench.harness.processes import command_cost
from bench.harness.shapes import shrunk
from bench.harness.workloads import WORKLOADS, Workload
from bench.peers.transformers import whole_prompts
from engine.runtime.runner import Runner
from tests.support.models import FAMILIES, TINY


@pytest.mark.parametrize("family", ["llama", "hybrid", "hybrid-moe"])
def test_every_contender_computes_the_same_logits(family):
    shape, changes = FAMILIES[family]
    engine, model = load_pair(shape, "cpu", "float32", **TINY | changes)
    request = Workload(70, (3, 20, 9)).draw(random.Random(0), engine.vocab)
    with engine:
        for contender in contenders(engine, model).values():
            assert torch.allclose(contender(*request), whole_prompts(model, *request), atol=1e-3)


@pytest.mark.parametrize("shape", ["SmolLM2-135M", "Qwen3.5-0.8B"])
def test_a_shrunk_shape_loads(shape):
    engine, model = load_pair(shape, "cpu", "float32", **shrunk(shape, vocab_size=256))
    with engine:
        assert model.num_parameters() < 100_000


def test_the_host_suites_stand_in_fits_the_scheduler(monkeypatch):
    engine, _ = load_pair("Qwen3.5-4B", "cpu", "float32", **shrunk("Qwen3.5-4B", vocab_size=256))
    with engine:
        monkeypatch.setattr(Runner, "launch", host.launch)
        logits = engine_logits(engine, *Workload(70, (3, 9)).draw(random.Random(0), engine.vocab))
    assert torch.equal(logits, torch.zeros(2, 4))


def test_the_gate_suites_stand_in_is_what_answers(monkeypatch, capsys):
    monkeypatch.setattr(gate, "CALLS", 2)
    monkeypatch.setattr("sys.argv", ["bench.gate"])
    gate.main()  # it asserts that every call was blocked, which a uniform answer would not do
    assert capsys.readouterr().out.count("| adecide ") == 4


def test_only_the_cached_workload_repeats_its_state():
    rng = random.Random(0)
    for name, workload in WORKLOADS.items():
        (first, questions), (second, _) = workload.draw(rng, 1000), workload.draw(rng, 1000)
        assert (first == second) == (name == "cached")
        assert len({question[0] for question in questions}) == len(questions)
    assert Workload.named("500+3x40") == Workload(500, (40, 40, 40))


def test_contenders_take_turns_on_the_same_request(capsys):
    calls = []
    field = {name: lambda state, _, name=name: calls.append((name, state)) for name in (OURS, "peer")}
    floor = Floor(weights=10**9, weight_bytes=2 * 10**9, flops_per_second=1e12, bytes_per_second=1e10)
    result = race("test", field, Workload(100, (50, 50)), 1000, floor, rounds=2)
    names, states = zip(*calls[2:], strict=True)
    assert names == (OURS, "peer") * 2 and states[0] == states[1] != states[2] == states[3]
    assert result["floor_ms"] == pytest.approx(400) and floor.seconds(1) == pytest.approx(0.2)
    assert "| peer " in capsys.readouterr().out


@pytest.mark.parametrize(("workload", "is_timed"), [("ticket", True), ("fanout", False)])
def test_whole_prompts_are_timed_only_for_few_questions(workload, is_timed):
    field = dict.fromkeys([OURS, "peer", PER_QUESTION], lambda *_: None)
    result = race("test", field, WORKLOADS[workload], 1000, Floor(1, 1, 1.0, 1.0), rounds=1)
    assert (PER_QUESTION in result["median_ms"]) == is_timed


def test_a_commands_cost_is_measured_and_its_failure_is_shown():
    assert command_cost([sys.executable, "-S", "-c", "b'x' * 10**8"]).megabytes > 100
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        command_cost([sys.executable, "-S", "-c", "1 / 0"])


SUITES = ["accuracy", "awkward_keys", "batch", "busy", "chart", "drift", "gate", "hook", "host", "loading"]
SUITES += ["orders", "rows", "soak", "traffic", "wide"]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # other tests import some suites
@pytest.mark.parametrize("suite", SUITES)
def test_the_help_lists_each_suite_and_each_has_its_own(suite, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bench", "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert f" bench.{suite}\n" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"bench.{suite}", run_name="__main__")
    assert capsys.readouterr().out.startswith(f"usage: python -m bench.{suite} ")
