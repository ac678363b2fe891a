"""check-device fails unless the fast path is in use. CUDA's is a mock here, and real in test_gpu.py."""

import json
import logging
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from bench.device import check as device
from bench.device import fastpath
from bench.device.fastpath import path_taken
from bench.harness.workloads import Workload
from engine import Engine
from engine.loading import startup
from engine.options import checked_options
from engine.runtime.graphs import GraphLimits, Graphs
from engine.runtime.plan import Pass
from engine.runtime.runner import Runner
from engine_kernels import Kernels, cpu, select
from engine_kernels.cpu import cpu_kernels
from engine_kernels.cuda import Gpu
from engine_kernels.layout import Capacity, Layout, tabulate
from tests.support.models import FAMILIES, TINY, TOKEN_IDS, decoder_for, forked_prompts, tiny, unforked

PLAIN = Kernels()
PROMPTS = forked_prompts(70, [1, 2, 65])
DEEP = {"family": "qwen2", "num_hidden_layers": 5}  # more layers than a load checks
SHAPE, CHANGES = FAMILIES["smollm3"]


def raises(*_, **__):
    raise RuntimeError("planted")


@pytest.fixture
def check_device(tmp_path, monkeypatch):
    """Runs the command on one tiny shape, and returns its message and its report."""
    small = TINY | CHANGES
    monkeypatch.setattr(device, "PARITY_SHAPES", [SHAPE])
    monkeypatch.setattr(device, "parity", partial(device.parity, **small))
    monkeypatch.setattr(device, "races", lambda _: [(SHAPE, {"ticket": 1}, small)])
    monkeypatch.setitem(device.WORKLOADS, "ticket", Workload(20, (3, 5)))
    monkeypatch.setattr(device.Floor, "measure", lambda _: device.Floor(1, 1, 1.0, 1.0))
    monkeypatch.setattr("sys.argv", ["check-device", "--device", "cpu", "--out", str(tmp_path / "out.json")])

    def run():
        try:
            message = device.main()
        except SystemExit as failure:
            message = failure.code
        return message, json.loads((tmp_path / "out.json").read_text())

    return run


def test_check_device_passes_on_the_cpus_fast_path_and_names_it(check_device):
    message, report = check_device()
    assert (message, report["passed"]) == (None, True)
    for result in (*report["parity"].values(), *report["speed"].values()):
        assert result["path"]["name"] == "cpu kernels with weights reordered for oneDNN"


def without(**operators):
    return lambda *given, **named: replace(cpu_kernels(*given, **named), **operators)


@pytest.mark.parametrize(
    ("target", "fault", "said"),
    [
        ("engine_kernels.cpu._onednn_supports", lambda dtype: False, "no matmul ran on weights reordered"),
        ("engine_kernels.cpu.cpu_kernels", lambda *_, **__: PLAIN, "the portable kernels, not the cpu"),
        ("engine_kernels.cpu.cpu_kernels", without(attend=PLAIN.attend), "in plain torch: attend"),
        ("engine_kernels.cpu._reorder", raises, "planted"),
    ],
)
def test_check_device_fails_on_a_slower_path(check_device, monkeypatch, target, fault, said):
    monkeypatch.setattr(target, fault)
    message, report = check_device()
    assert said in message and not report["passed"]
    for result in (*report["parity"].values(), *report["speed"].values()):
        assert said in result["faults"][0] and not result["passed"]


def test_check_device_fails_on_a_wrong_answer(check_device, monkeypatch):
    def no_rope(qkv, cos, sin, *rest):
        return PLAIN.apply_rope(qkv, torch.ones_like(cos), torch.zeros_like(sin), *rest)

    monkeypatch.setattr(cpu, "cpu_kernels", without(apply_rope=no_rope))
    assert "fp32 logits are" in check_device()[0]


def test_weights_that_cannot_be_reordered_for_lack_of_memory_are_reported(tmp_path, monkeypatch):
    tiny(**DEEP).save_pretrained(tmp_path)
    monkeypatch.setattr(startup, "can_widen", lambda *_: False)
    with Engine.load(tmp_path, device="cpu", dtype="float32") as engine:
        assert "too little memory" in path_taken(engine)["faults"][0]


def mock_triton(gpu, dtype, *, w8a8, **operators):
    """The CPU's operators, each under a new identity."""
    kernels, _ = select.select_kernels("cpu", dtype, "int8" if w8a8 else None, fast=False)
    own = {name: partial(getattr(kernels, name)) for name in PLAIN.portable}
    return replace(kernels, name="triton", **own | operators)


class MockGraphs:
    """Launches the operators one by one."""

    def __init__(self, decoder, limits, record):
        self.decoder, self.memory = decoder, decoder.new_pass_state([], decoder.new_kv(limits.rows), 1)

    def fits(self, step):
        return True

    def replay(self, step):
        capacity = Capacity(len(step.tokens), len(step.runs))
        tables = tabulate(step.runs, step.tokens, list(step.answers.values()), capacity)
        memory = self.decoder.new_pass_state(step.past, self.memory.kv[:, : capacity.rows], 1)
        return self.decoder.forward(Layout.over(tables, capacity, step.runs), memory)


class WrongGraphs(MockGraphs):
    def replay(self, step):
        return super().replay(step) * 1.1


def ignores_the_past(q, kv, past, gate, layout):
    return PLAIN.attend(q, kv, torch.zeros_like(past), gate, layout)


@pytest.fixture
def mock_cuda(tmp_path, monkeypatch):
    """Loads a model on the CPU, and builds its runner as on CUDA."""
    monkeypatch.setattr(select, "_triton_kernels", mock_triton)
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(132, major=9))
    monkeypatch.setattr(startup, "GraphCapture", lambda: None)
    monkeypatch.setattr(startup, "Graphs", MockGraphs)
    tiny(**DEEP).save_pretrained(tmp_path)

    def load(tune=True, quantize=None, graphs=True, dtype="float32"):
        asked = checked_options({"tune": tune, "quantize": quantize, "graphs": graphs})

        def on_cuda(plain, *_):
            monkeypatch.setattr(startup, "Runner", Runner)
            return startup.cuda_runner(plain, asked, 64)

        monkeypatch.setattr(startup, "Runner", on_cuda)
        options = {"tune": False, "quantize": quantize, "token_budget": 64}
        return Engine.load(tmp_path, device="cpu", dtype=dtype, **options)

    return load


def test_mock_cuda_can_stop_at_the_kernels(mock_cuda):
    with mock_cuda(graphs=False) as engine:
        assert path_taken(engine, "cuda")["name"] == "triton kernels without graphs"
        assert engine.info.fallback is None


def test_mock_cuda_counts_its_graphs(mock_cuda):
    with mock_cuda() as engine:
        engine.next_token_logits(PROMPTS, TOKEN_IDS)
        path = path_taken(engine, "cuda")
    assert (path["name"], path["faults"]) == ("triton kernels in CUDA graphs", [])
    assert path["graph_passes"] == path["passes"] > 2


@pytest.mark.parametrize(
    ("where", "name", "fault", "kernels", "said"),
    [
        (select, "_triton_kernels", raises, "cpu", "Triton kernels failed with RuntimeError: planted"),
        (select, "_triton_kernels", partial(mock_triton, attend=ignores_the_past), "cpu", "attend is off"),
        (
            select,
            "_triton_kernels",
            partial(mock_triton, attend=PLAIN.attend),
            "triton",
            "plain torch: attend",
        ),
        (startup, "GraphCapture", raises, "triton", "CUDA graphs failed with RuntimeError: planted"),
        (startup, "free_bytes", lambda _: 1000, "triton", "too little for their buffers"),
        (startup, "Graphs", WrongGraphs, "triton", "a CUDA graph is off"),
        (MockGraphs, "fits", lambda *_: False, "triton", "only 0 of"),
    ],
)
def test_mock_cuda_still_answers_after_a_fault_and_is_found_out(
    mock_cuda, monkeypatch, caplog, where, name, fault, kernels, said
):
    monkeypatch.setattr(where, name, fault)
    with mock_cuda() as engine:
        logits = engine.next_token_logits(PROMPTS, TOKEN_IDS).numpy()
        path = path_taken(engine, "cuda")
    assert np.abs(logits - unforked(tiny(**DEEP), PROMPTS)).max() < 1e-3
    assert path["kernels"] == kernels and said in path["faults"][0]
    assert not engine.info.fallback or ("TUNED CUDA PATH FAILED" in caplog.text and said in caplog.text)


@pytest.fixture
def mock_t4(mock_cuda, monkeypatch):
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(40, major=7))
    monkeypatch.setattr(fastpath, "before_ampere", lambda _: True)
    return mock_cuda


def test_mock_t4_takes_no_graphs_and_that_is_its_fast_path(mock_t4, monkeypatch, caplog):
    kernels = partial(mock_triton, attend=PLAIN.attend, delta_rule=PLAIN.delta_rule)
    monkeypatch.setattr(select, "_triton_kernels", kernels)
    with mock_t4(dtype="float16") as engine:
        path = path_taken(engine, "cuda")
    assert (path["name"], path["faults"]) == ("triton kernels without graphs", [])
    assert "FAILED" not in caplog.text


def test_mock_t4_compiles_nothing_for_bf16(mock_t4, monkeypatch, caplog):
    monkeypatch.setattr(select, "_triton_kernels", raises)
    with mock_t4(dtype="bfloat16") as engine:
        assert "float16 is faster" in engine.info.fallback and "planted" not in caplog.text


@pytest.mark.parametrize(
    ("name", "planted", "said"),
    [
        ("Graphs", MockGraphs, "triton kernels in CUDA graphs ("),
        ("GraphCapture", raises, "triton kernels, without CUDA graphs; fallback: the CUDA graphs failed"),
        ("_triton_kernels", raises, "cpu kernels; fallback: the Triton kernels failed"),
        ("_triton_kernels", partial(mock_triton, attend=PLAIN.attend), "(torch for attend), without CUDA"),
    ],
)
def test_the_last_line_of_a_load_names_the_path(mock_cuda, monkeypatch, caplog, name, planted, said):
    monkeypatch.setattr(select if name == "_triton_kernels" else startup, name, planted)
    with caplog.at_level(logging.INFO, "engine"):
        mock_cuda().close()
    assert caplog.messages[-1].startswith("Loaded") and said in caplog.messages[-1]


def test_a_pass_beyond_the_graphs_limits_runs_without_them(tmp_path):
    decoder = decoder_for(tiny("hybrid"), tmp_path)
    graphs = Graphs(decoder, GraphLimits(rows=32, past=50, slots=3), lambda forward: forward)
    largest = Pass(tokens=[0] * 32, past=[decoder.new_kv(50)], slots=3)
    assert graphs.fits(largest)
    for more in {"tokens": [0] * 33}, {"past": [decoder.new_kv(51)]}, {"slots": 4}:
        assert not graphs.fits(replace(largest, **more))


@pytest.mark.parametrize("terminal", [False, True])
def test_the_build_and_the_capture_show_progress(mock_cuda, terminal, monkeypatch, capsys, caplog):
    def graphs(decoder, limits, record):
        Graphs(decoder, limits, lambda forward: forward)
        return MockGraphs(decoder, limits, record)

    monkeypatch.setattr(startup, "Graphs", graphs)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with caplog.at_level(logging.INFO, "engine"):
        mock_cuda().close()
    out, err = capsys.readouterr()
    for task, count in ("Building the GPU kernels", "3/3"), ("Capturing CUDA graphs", "4/4"):
        assert caplog.text.count(task) == (0 if terminal else 2)
        assert not terminal or (task in err and count in err)
    assert out == "" and ("\x1b" in err) == terminal


@pytest.mark.parametrize(("quantize", "kernels"), [(None, "cpu"), ("int8", "triton")])
def test_mock_cuda_without_tune_takes_the_kernels_only_for_8_bits(mock_cuda, quantize, kernels):
    with mock_cuda(tune=False, quantize=quantize) as engine:
        assert path_taken(engine, "cuda")["name"] == f"{kernels} kernels without graphs"
        assert engine.info.fallback is None
