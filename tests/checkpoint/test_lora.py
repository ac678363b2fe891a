"""Adapters that PEFT itself writes, against PEFT's own forward pass."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import Engine, ModelError
from engine.checkpoint.quantized import bitsandbytes
from tests.support.checkpoints import four_bit, fp8, load_error, per_expert, quantized, save, wide
from tests.support.models import tiny

bitsandbytes()  # before PEFT imports it

from peft import LoraConfig, get_peft_model  # noqa: E402

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapted(model, folder, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    tuned = get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad():
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.05)
    tuned.save_pretrained(folder)
    return tuned


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("hybrid", {}),
        ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj", "shared_expert_gate"]}),
        (
            "qwen3",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 20}},
        ),
        ("qwen3", {"use_dora": True}),
        ("qwen3", {"target_modules": ["lm_head", "embed_tokens"]}),  # tied in the base
        ("qwen3", {"target_modules": ["embed_tokens"]}),
        ("qwen2", {"bias": "all", "modules_to_save": ["lm_head", "input_layernorm"]}),
        ("hybrid-moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
        ("qwen3-moe", {"target_modules": [], "target_parameters": [*STACKS[1:], "mlp.gate.weight"]}),
    ],
    ids=str,
)
def test_a_merged_adapter_matches_peft(family, settings, tmp_path):
    model, tensors = tiny(family), tiny(family).state_dict()
    base = save(tmp_path / "base", model, per_expert(tensors), wrapped=family.startswith("hybrid"))
    tuned = adapted(model, tmp_path / "lora", **settings)
    assert load_error(base, tuned, adapter=tmp_path / "lora") < 1e-3
    assert load_error(base, tuned) > 1e-2


@pytest.mark.parametrize("form", [fp8, four_bit])
def test_an_adapter_on_a_quantised_checkpoint(form, tmp_path):
    tensors, plain = quantized(wide("qwen3"), form, r"_proj\.weight")
    stated = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    base = save(tmp_path / "base", plain, tensors, quantization_config=stated)
    tuned = adapted(plain, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    assert load_error(base, tuned, adapter=tmp_path / "lora") < 1e-3


@pytest.fixture
def folders(tmp_path):
    adapted(tiny("qwen3"), tmp_path / "lora")
    return save(tmp_path / "base", tiny("qwen3"), tiny("qwen3").state_dict()), tmp_path / "lora"


@pytest.mark.parametrize(
    "change",
    [{"peft_type": "IA3"}, {"init_lora_weights": "pissa_niter_4"}, {"alora_invocation_tokens": [1]}],
    ids=str,
)
def test_an_adapter_that_is_not_a_plain_sum_is_refused(change, folders):
    base, lora = folders
    path = lora / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=next(iter(change))):
        Engine.load(base, adapter=lora)


def test_an_adapter_for_another_model_is_refused(folders, tmp_path):
    base, lora = folders
    with pytest.raises(ModelError, match="for another model"):
        Engine.load(save(tmp_path / "wide", wide("qwen3"), wide("qwen3").state_dict()), adapter=lora)
    path = lora / "adapter_model.safetensors"
    save_file({name.replace("layers.1", "layers.7"): x.clone() for name, x in load_file(path).items()}, path)
    with pytest.raises(ModelError, match=r"adapter has unexpected tensors: layers\.7"):
        Engine.load(base, adapter=lora)
