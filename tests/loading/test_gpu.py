"""The whole engine on a real GPU. Each test fails if a load falls back from the kernels or the graphs."""

import numpy as np
import pytest
import torch

from bench.device.fastpath import path_taken
from engine import Engine
from engine.hardware.devices import before_ampere
from tests.support.devices import needing
from tests.support.models import FAMILIES, TOKEN_IDS, forked_prompts, tangled_prompts, tiny, unforked

pytestmark = pytest.mark.gpu


def load(model, folder, dtype="float32", **options):
    model.config.save_pretrained(folder)
    weights = model.state_dict()
    return Engine.load(folder, weights=weights, device="cuda", dtype=dtype, token_budget=160, **options)


def assert_all_fast(engine):
    path = path_taken(engine)
    assert path["faults"] == []
    replayed = 0 if before_ampere(engine.device) else path["passes"]
    assert (path["kernels"], path["graph_passes"]) == ("triton", replayed)


def drift(engine, model):
    prompts = [prompt for seed in range(6) for prompt in forked_prompts(40, [1, 5, 12, 33] * 2, seed)]
    exact = unforked(model, prompts)
    logits = engine.next_token_logits(prompts, TOKEN_IDS).numpy()
    return np.linalg.norm(logits - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_graphs(family, tmp_path):
    with load(tiny(family), tmp_path) as engine:
        for prompts in tangled_prompts(1, count=5), forked_prompts(200, [1, 2, 65]), forked_prompts(200, [3]):
            logits = engine.next_token_logits(prompts, TOKEN_IDS).numpy()
            assert np.abs(logits - unforked(tiny(family), prompts)).max() < 1e-3
        assert_all_fast(engine)


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_half_precision_runs_in_graphs(dtype, tmp_path):
    with load(tiny("hybrid"), tmp_path, dtype) as engine:
        assert drift(engine, tiny("hybrid")) < 0.1
        assert_all_fast(engine)


@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize("form", [needing("int8"), needing("fp8")])
def test_8_bit_matmuls_run_in_triton_with_or_without_tune(form, tune, tmp_path):
    model = tiny("qwen2", num_hidden_layers=5)  # more than a load checks
    with load(model, tmp_path, quantize=form, tune=tune) as engine:
        assert 1e-3 < drift(engine, model) < {"int8": 0.1, "fp8": 0.3}[form]
        assert (engine.kernels, engine.info.fallback) == ("triton", None)
        if tune:
            assert_all_fast(engine)


@pytest.mark.skipif(
    torch.cuda.is_available() and before_ampere(torch.device("cuda")),
    reason="needs a CUDA GPU from Ampere on",
)
def test_a_failed_capture_is_reported(tmp_path, monkeypatch):
    def no_memory():
        raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr("engine.loading.startup.GraphCapture", no_memory)
    with load(tiny("qwen2"), tmp_path) as engine:
        path = path_taken(engine)
    assert path["name"] == "triton kernels without graphs" and "planted" in path["faults"][0]
