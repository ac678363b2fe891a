"""Tuned checkpoints that would be misread are refused by name, and ordinary ones are not."""

import json

import pytest
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from engine import Engine, ModelError
from engine.checkpoint.config_keys import refuse_unknown_keys
from engine.checkpoint.hub import Repo
from engine.checkpoint.source import ModelSource
from engine.checkpoint.unsupported import refuse_unreadable
from tests.support.published import MODELS
from tests.support.tuned import LORA, TUNED, put, weights_among

BLOCKS = {"attention": {"full_attention": "block_bidirectional", "linear_attention": "causal"}}
# Changes to config.json, further files, and what the refusal says.
MISREAD = [
    ({"modeling_overrides": BLOCKS}, {}, "bidirectional.*modeling_overrides.attention.full_attention"),
    ({"attention_mode": "prefix_bidir"}, {}, "bidirectional.*attention_mode.*prefix_bidir"),
    ({"jev_prompt_attention": "bidirectional"}, {}, "bidirectional.*jev_prompt_attention"),
    ({}, {"decision_config.json": {"attention_mode": "prefix_bidir"}} | TUNED, "bidirectional.*prefix_bidir"),
    ({}, {"serve_config.json": {"prompt": {"two_way": True}}} | TUNED, "bidirectional.*prompt.two_way"),
    ({}, {"readout.json": {"n_slots": 256}} | TUNED, r"own head \(readout.json"),
    ({}, {"serve_config.json": {"labels": ["A", "B"]}}, "serve_config.json.*--template"),
    ({}, {"decider_config.json": {}}, "decider_config.json.*--template"),
    ({"modeling_overrides": {"readout": "slot_lm"}}, {}, "modeling_overrides = .*slot_lm.*forward pass"),
    ({"num_loops": 2}, {}, "num_loops = 2.*forward pass"),
    ({"use_rope": False}, {}, "use_rope = false"),
    ({"rope_interleaved": True}, {}, "rope_interleaved = true"),
    ({"rope_parameters": {"rope_theta": 1e4, "query_scale": 0.1}}, {}, "rope_parameters.query_scale"),
]


@pytest.mark.parametrize("role", ["tree", "generic", "adapter", "adapter as model"])
@pytest.mark.parametrize(("changes", "files", "reason"), MISREAD, ids=[case[2] for case in MISREAD])
def test_it_is_refused_before_any_weights(fake_hub, base, changes, files, reason, role):
    if changes:
        files = files | {"config.json": json.loads((base / "config.json").read_text()) | changes}
    is_lora = role.startswith("adapter")
    name = fake_hub.publish("org/odd", files | LORA if is_lora else files, like=None if is_lora else base)
    options = {"model": "org/base", "adapter": name} if role == "adapter" else {"model": name}
    with pytest.raises(ModelError, match=reason):
        Engine.load(**options, generic=role == "generic")
    assert not weights_among(fake_hub.fetched)


def test_a_folder_is_refused_as_well(base):
    put(base, {"config.json": json.loads((base / "config.json").read_text()) | {"num_loops": 2}})
    with pytest.raises(ModelError, match="num_loops"):
        Engine.load(base, trust_remote_code=True, generic=True)


@pytest.mark.parametrize("key", ["attention_mode", "readout"])
def test_an_adapters_own_config_counts(base, tmp_path, key):
    settings = LORA["adapter_config.json"] | {key: "prefix_bidir"}
    with pytest.raises(ModelError, match=key):
        Engine.load(base, adapter=put(tmp_path / "lora", LORA | {"adapter_config.json": settings}))


@pytest.mark.parametrize("name", ["serve_config.json", "decider_config.json"])
def test_a_template_makes_up_for_the_prompt_alone(base, name):
    repo = Repo.open(put(base, {name: {}}))
    refuse_unreadable(repo, {}, has_prompt=False, has_template=True)
    refuse_unreadable(repo, {}, has_prompt=True)
    put(base, {name: {"attention": "bidirectional"}})
    with pytest.raises(ModelError, match="bidirectional"):
        refuse_unreadable(repo, {}, has_prompt=False, has_template=True)


def check(folder, stored):
    refuse_unreadable(Repo.open(put(folder, {"config.json": stored})), {}, has_prompt=False)
    refuse_unknown_keys(ModelSource("m", folder), may_run_code=False)


def with_text(stored, **text):
    return stored | {"text_config": stored["text_config"] | text}


# The keys that published configs have beyond their sizes, from the files or from public copies of them.
OLD = {"torch_dtype": "bfloat16", "transformers_version": "4.51.3", "use_cache": True, "rope_theta": 1e6}
OLD |= {"attention_dropout": 0.0, "initializer_range": 0.02, "bos_token_id": 1, "rope_scaling": None}
WINDOW = {"max_window_layers": 28, "sliding_window": None, "use_sliding_window": False}
UNSLOTH = {"unsloth_fixed": True, "unsloth_version": "2026.3.3", "pad_token_id": 3, "_name_or_path": "x/y"}
LLAMA3 = {"factor": 32.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, "rope_type": "llama3"}
LLAMA3 |= {"original_max_position_embeddings": 1024}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
GEMMA = OLD | {"cache_implementation": "hybrid", "query_pre_attn_scalar": 256, "sliding_window": 1024}
GEMMA |= {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
QWEN = with_text(
    MODELS["Qwen3.5-4B"][0],
    attention_dropout=0.0,
    eos_token_id=248044,
    initializer_range=0.02,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    mlp_only_layers=[],
    mtp_use_dedicated_embeddings=False,
    tie_word_embeddings=True,
    use_cache=True,
) | {"architectures": ["Qwen3_5ForConditionalGeneration"], "transformers_version": "4.57.0.dev0"}
QWEN |= {f"{x}_token_id": 248056 for x in ("image", "video", "vision_start", "vision_end")}
QWEN["vision_config"] = {"model_type": "qwen3_5", "deepstack_visual_indexes": [], "depth": 24}
ORDINARY = {name: config for name, (config, *_) in MODELS.items()} | {
    "Qwen3.5-4B, whole": QWEN,
    "Qwen3.5-4B, unsloth": with_text(QWEN, partial_rotary_factor=0.25, torch_dtype="bfloat16")
    | UNSLOTH
    | {"model_name": "unsloth/Qwen3.5-4B", "use_cache": False, "hidden_size": 2560},
    "Qwen3.6-27B": with_text(QWEN, output_gate_type="swish") | {"language_model_only": False},
    "Qwen3.6-35B-A3B, whole": with_text(
        MODELS["Qwen3.6-35B-A3B"][0], output_router_logits=False, router_aux_loss_coef=0.001
    ),
    "Qwen3": OLD | WINDOW | UNSLOTH | {"model_type": "qwen3", "rope_scaling": YARN},
    "Qwen2.5": OLD | WINDOW | {"model_type": "qwen2", "use_mrope": False},
    "Qwen2.5, tuned": OLD | {"model_type": "qwen2", "keys_to_ignore_at_inference": ["past_key_values"]},
    "Llama, tuned": OLD | {"model_type": "llama", "flash_attn": True, "use_memory_efficient_attention": True},
    "SmolLM2": OLD
    | {"model_type": "llama", "is_llama_config": True, "rope_interleaved": False}
    | {"transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}}},
    "SmolLM3": OLD | WINDOW | {"model_type": "smollm3", "pretraining_tp": 2, "no_rope_layer_interval": 4},
    "Llama 3.2": OLD | UNSLOTH | {"model_type": "llama", "pretraining_tp": 1, "rope_scaling": LLAMA3},
    "Mistral": OLD | {"model_type": "mistral", "sliding_window": None, "head_dim": 128},
    "Gemma 2": GEMMA | {"model_type": "gemma2", "hidden_act": "gelu", "sliding_window_size": 4096},
    "Gemma 3": UNSLOTH | {"model_type": "gemma3", "mm_tokens_per_image": 256, "text_config": GEMMA3},
    "Gemma 3n": OLD | {"model_type": "gemma3n_text", "query_pre_attn_scalar": 256},
    "GPT-2": {"model_type": "gpt2", "n_ctx": 1024, "task_specific_params": {"text-generation": {"a": 1}}},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_a_published_config_passes_until_a_key_is_added(name, tmp_path):
    stored = ORDINARY[name]
    check(tmp_path, stored)
    added = {"attention_sinks": 4}
    with pytest.raises(ModelError, match="attention_sinks = 4"):
        check(tmp_path, with_text(stored, **added) if "text_config" in stored else stored | added)


@pytest.mark.slow
def test_what_transformers_saves_passes_for_every_family(tmp_path):
    refused, checked = {}, 0
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING._model_mapping.keys() & set(CONFIG_MAPPING.keys())):
        try:
            stored = json.loads(AutoConfig.for_model(family).to_json_string())
        except Exception:  # a few classes have no complete defaults
            continue
        checked += 1
        try:
            check(tmp_path, stored)
        except ModelError as error:
            refused[family] = str(error)
    assert checked > 100 and refused == {}
