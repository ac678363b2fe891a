"""Experts, quantised checkpoints, the memory check and the fingerprint."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch

from bench.harness.shapes import shape_config
from engine import Engine, ModelError
from engine.checkpoint import memory as fit
from engine.checkpoint.fingerprint import sampled_fingerprint
from engine.checkpoint.loader import Loader
from engine.checkpoint.source import ModelSource
from engine.checkpoint.tensors import Checkpoint, StoredTensor, stored_tensors
from engine.generic import loader as generic_load
from engine.loading.settings import Settings
from engine.loading.startup import require_room, start
from engine.model.config import read_config
from engine_kernels import Kernels
from tests.support.checkpoints import (
    PROJECTIONS,
    eight_bit,
    four_bit,
    fp8,
    load_error,
    per_expert,
    quantized,
    save,
    wide,
)
from tests.support.models import tiny

FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}}
# A skip list as published, under names that a text-only load does not have.
BNB = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "llm_int8_skip_modules": ["model.language_model.x"],
}
LINEAR_MODULES = r"^(?!.*experts\.).*(proj.*|shared_expert_gate)\.weight"  # what transformers converts


@pytest.mark.parametrize("layout", [dict, per_expert])
@pytest.mark.parametrize("family", ["qwen3-moe", "hybrid-moe", "qwen3-next"])
def test_experts_stacked_or_single(family, layout, tmp_path):
    model = tiny(family)
    save(tmp_path, model, layout(model.state_dict()), shards=3, wrapped=family == "hybrid-moe")
    assert load_error(tmp_path, model) < 1e-3


def test_a_missing_or_surplus_expert_is_named(tmp_path):
    model = tiny("qwen3-moe")
    tensors = per_expert(model.state_dict())
    weight = tensors.pop("model.layers.2.mlp.experts.5.up_proj.weight")
    with pytest.raises(ModelError, match=r"lacks .*layers\.2\.mlp\.experts\.5\.up_proj"):
        Engine.load(save(tmp_path / "fewer", model, tensors))
    tensors |= {f"model.layers.2.mlp.experts.{i}.up_proj.weight": weight for i in (5, 6)}
    with pytest.raises(ModelError, match=r"unexpected.*experts\.6\.up_proj"):
        Engine.load(save(tmp_path / "more", model, tensors))


@pytest.mark.parametrize("family", ["qwen2", "hybrid", "qwen3-moe", "hybrid-moe", "qwen3-next"])
def test_fp8_matches_its_dequantised_weights(family, tmp_path):
    tensors, plain = quantized(tiny(family), fp8, PROJECTIONS)  # a width of 48 ends in half a block
    save(tmp_path, plain, tensors, shards=2, wrapped=family.startswith("hybrid"), **FP8)
    assert load_error(tmp_path, plain) < 1e-3


@pytest.mark.parametrize(
    ("family", "form", "pattern"),
    [
        ("hybrid", partial(four_bit, nested=True), LINEAR_MODULES),
        ("hybrid-moe", four_bit, LINEAR_MODULES),
        ("qwen3-moe", partial(four_bit, form="fp4"), PROJECTIONS),
        ("qwen3-next", eight_bit, PROJECTIONS),
        ("qwen2", four_bit, r"(k|up)_proj\.weight|lm_head"),  # parts of fused matrices
        ("qwen3-moe", four_bit, r"experts\.[03]\."),
    ],
)
def test_bitsandbytes_matches_its_dequantised_weights(family, form, pattern, tmp_path):
    tensors, plain = quantized(tiny(family), form, pattern)  # blocks of 64 run across rows of 48
    save(tmp_path, plain, tensors, wrapped=family.startswith("hybrid"), quantization_config=BNB)
    assert load_error(tmp_path, plain) < 1e-3


def test_what_transformers_saves_in_4_bits(tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    wide("qwen3").save_pretrained(tmp_path / "plain")
    _, plain = quantized(wide("qwen3"), partial(four_bit, nested=True), PROJECTIONS)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "nf4")
    assert load_error(tmp_path / "nf4", plain) < 1e-3


@pytest.mark.parametrize("family", ["qwen3", "hybrid", "qwen3-moe", "hybrid-moe", "qwen3-next"])
def test_nf4_at_load_matches_bitsandbytes(family, tmp_path):
    model = wide(family)
    save(tmp_path, model, model.state_dict())
    _, plain = quantized(model, four_bit, PROJECTIONS)
    assert load_error(tmp_path, plain, quantize="nf4") < 1e-3
    assert load_error(tmp_path, plain) > 1e-2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, name: t.pop(f"{name}_scale_inv"), "float8"),
        (lambda t, name: t.update({f"{name}_scale_inv": torch.ones(1, 1)}), "scale_inv has shape"),
        (lambda t, name: t.update({name: t[name].float()}), "stored as torch.float32"),
    ],
)
def test_fp8_is_never_misread(change, message, tmp_path):
    tensors, plain = quantized(tiny("qwen3"), fp8, PROJECTIONS)
    change(tensors, "model.layers.1.mlp.up_proj.weight")
    with pytest.raises(ModelError, match=message):
        Engine.load(save(tmp_path, plain, tensors, **FP8))


@pytest.mark.slow
def test_importing_bitsandbytes_fetches_no_kernel():
    script = """
import platform, sys, types, torch
sys.modules["kernels"] = spy = types.SimpleNamespace(get_kernel=lambda *_, **__: sys.exit("fetched"))
import ctypes
load = ctypes.cdll.LoadLibrary
def with_avx512(path):
    library = load(path)
    library.has_avx512bf16_cpu = lambda: True
    return library
ctypes.cdll.LoadLibrary = with_avx512
torch.backends.mps.is_available, platform.mac_ver = lambda: True, lambda: ("26.0", "", "")
from engine.checkpoint.quantized import bitsandbytes
assert bitsandbytes().functional.has_avx512bf16() and sys.modules["kernels"] is spy
assert sys.modules["bitsandbytes.backends.mps.ops"]._get_kernel() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("cause", ["asked", "stored", "adapter"])
def test_the_generic_path_imports_it_that_way_before_it_loads(cause, tmp_path, monkeypatch):
    def stop():
        raise RuntimeError("imported first")

    monkeypatch.setattr(generic_load, "bitsandbytes", stop)
    model = tiny("qwen3")
    save(tmp_path, model, model.state_dict(), **{"quantization_config": BNB} if cause == "stored" else {})
    settings = Settings.resolve("cpu", "float32", generic=True, quantize="nf4" if cause == "asked" else None)
    with pytest.raises(ModelError, match="imported first"):
        start(ModelSource("model", tmp_path, tmp_path if cause == "adapter" else None), settings)


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("form", [None, fp8, four_bit])
def test_the_estimate_is_close_to_what_is_loaded(form, quantize, tmp_path):
    model = wide("hybrid-moe")
    tensors = quantized(model, form, PROJECTIONS)[0] if form else model.state_dict()
    save(tmp_path, model, tensors, wrapped=True, **FP8 if form is fp8 else {})
    estimate = fit.ParameterCounts.of(stored_tensors(tmp_path)).bytes(torch.float32, quantize)
    with Engine.load(tmp_path, device="cpu", dtype="float32", quantize=quantize) as engine:
        assert estimate == pytest.approx(engine.info.weight_bytes, rel=0.1)
        assert engine.info.quantized == (quantize or {None: None, fp8: "fp8", four_bit: "nf4"}[form])


@pytest.mark.parametrize("form", [fp8, four_bit])
def test_the_estimate_knows_that_an_adapter_widens_what_it_changes(form, tmp_path):
    model = wide("qwen3")
    stored = stored_tensors(save(tmp_path, model, quantized(model, form, PROJECTIONS)[0]))
    merged = {name.removeprefix("model.") for name in model.state_dict() if "_proj" in name}
    estimate = fit.ParameterCounts.of(stored, merged).bytes(torch.float32, None, as_stored=True)
    assert estimate == pytest.approx(4 * model.num_parameters(), rel=0.1)


def shapes_of(name):
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape_config(name), dtype=torch.bfloat16)
    return [StoredTensor(key, x.shape, 2, x.detach().__getitem__) for key, x in model.named_parameters()]


@pytest.mark.parametrize(
    ("shape", "dtype", "free", "advice"),
    [
        (
            "Qwen3.5-4B",
            torch.float32,
            12e9,
            r"needs 18\.5 GB.*12\.0 GB is free.*--dtype bfloat16 \(9\.3 GB\)",
        ),
        ("Qwen3.8-27B", torch.bfloat16, 24e9, r"needs 59\.2 GB.*fit: --quantize nf4 \(20\.7 GB\)\.$"),
        ("Qwen3.6-35B-A3B", torch.bfloat16, 11e9, r"needs 76\.3 GB.*a model of 4\d% of its size"),
    ],
)
def test_a_model_that_cannot_fit_is_told_what_would(shape, dtype, free, advice, monkeypatch):
    monkeypatch.setattr(fit, "free_bytes", lambda device: free)
    with pytest.raises(ModelError, match=advice):
        fit.require_fit(
            shape, fit.ParameterCounts.of(shapes_of(shape)), torch.device("cpu"), dtype, None, as_stored=False
        )


@pytest.mark.parametrize(
    ("shape", "free", "options"),
    [
        ("Qwen3.5-4B", 12e9, {"dtype": "float32"}),
        ("Qwen3.6-35B-A3B", 30e9, {"dtype": "bfloat16", "quantize": "nf4"}),
    ],
)
def test_the_tree_pass_fits_where_the_generic_path_does_not(shape, free, options, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "free_bytes", lambda device: free)
    shape_config(shape).save_pretrained(tmp_path)
    source, tensors = ModelSource(shape, tmp_path), shapes_of(shape)
    require_room(Settings.resolve("cpu", **options), source, tensors)
    with pytest.raises(ModelError, match="What would fit"):
        require_room(Settings.resolve("cpu", generic=True, **options), source, tensors)


def test_fp32_keeps_narrow_weights_where_wide_ones_would_not_fit(tmp_path, monkeypatch, caplog):
    model = copy.deepcopy(wide("qwen3")).bfloat16()
    save(tmp_path, model, model.state_dict())
    free = 4 * model.num_parameters()
    monkeypatch.setattr(fit, "free_bytes", lambda device, swap=True: free * (9 if swap else 1))
    with Engine.load(tmp_path, device="cpu", dtype="float32") as engine:
        assert engine.info.weight_bytes < 0.8 * free and "Memory is short" in caplog.text
        assert engine.dtype == torch.float32


def test_the_refusal_comes_before_any_tensor_is_read(tmp_path, monkeypatch):
    save(tmp_path, tiny("qwen3"), tiny("qwen3").state_dict())
    monkeypatch.setattr(fit, "free_bytes", lambda device: 1000)
    monkeypatch.setattr(Checkpoint, "take_raw", None)
    with pytest.raises(ModelError, match="What would fit"):
        Engine.load(tmp_path)


def test_the_loader_takes_every_tensor_of_a_real_shape(tmp_path):
    shape_config("Qwen3.8-27B").save_pretrained(tmp_path)
    tensors = shapes_of("Qwen3.8-27B")
    loader = Loader(
        Checkpoint(tensors), read_config(tmp_path), torch.device("meta"), torch.bfloat16, Kernels()
    )
    assert loader.load().bytes == pytest.approx(
        fit.ParameterCounts.of(tensors).bytes(torch.bfloat16, None), rel=1e-3
    )


def test_the_sampled_fingerprint_follows_the_weights_and_not_the_files(tmp_path):
    model = tiny("qwen3")
    tensors = model.state_dict()
    name = "model.layers.1.self_attn.v_proj.weight"

    def of(folder, tensors, **options):
        return sampled_fingerprint(ModelSource(folder, save(tmp_path / folder, model, tensors, **options)))

    assert of("a", tensors) == of("b", tensors, shards=3, transformers_version="9")
    assert of("a", tensors) != of("c", tensors | {name: tensors[name] * 1.01})
    assert of("a", tensors) != of("d", tensors, rms_norm_eps=1e-3)
