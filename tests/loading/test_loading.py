"""Checkpoints as they are really laid out, and refusals that name their cause."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from engine import Engine, ModelError
from engine.errors import UnimplementedError
from engine.model.config import read_config
from engine.options import ABOUT, DEFAULTS
from tests.support.models import TOKEN_IDS, forked_prompts, tiny, unforked

PROMPTS = forked_prompts(70, [1, 2, 65])


def write(folder, family, change_tensors=dict, shards=1, **config_changes):
    model = tiny(family)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = model.config.to_dict()
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    tensors = change_tensors(tensors)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {
        name: f"model.safetensors-{i % shards}-of-{shards}.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def assert_loads_as(folder, family, **options):
    with Engine.load(folder, device="cpu", dtype="float32", **options) as engine:
        logits = engine.next_token_logits(PROMPTS, TOKEN_IDS)
    assert np.abs(logits.numpy() - unforked(tiny(family), PROMPTS)).max() < 1e-3
    return engine


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "hybrid"])
def test_what_transformers_saves(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    assert assert_loads_as(tmp_path, family).name == tmp_path.name


@pytest.mark.parametrize("tied_at", ["top", "text"])
def test_the_multimodal_wrapper(tied_at, tmp_path):
    def wrap(tensors):
        unused = {name: torch.ones(2) for name in ("model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight")}
        return unused | {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}

    write(tmp_path, "hybrid", wrap, shards=3)
    text = json.loads((tmp_path / "config.json").read_text()) | {"attn_output_gate": True}
    outer = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    del text["tie_word_embeddings"]
    (outer if tied_at == "top" else text)["tie_word_embeddings"] = True
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert_loads_as(tmp_path, "hybrid")


def test_a_tied_model_that_ships_a_head(tmp_path):
    write(tmp_path, "qwen3", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    assert_loads_as(tmp_path, "qwen3")


def test_a_config_in_the_older_rope_form(tmp_path):
    write(tmp_path, "qwen3-yarn")
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type")} | rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_loads_as(tmp_path, "qwen3-yarn")


NORM = "model.layers.1.self_attn.k_norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {name: x for name, x in t.items() if name != NORM},
            "lacks .*layers.1.self_attn.k_norm.weight",
        ),
        (lambda t: t | {"model.layers.0.mlp.up_proj.bias": torch.ones(80)}, "unexpected.*mlp.up_proj.bias"),
        (lambda t: t | {NORM: torch.ones(3)}, rf"{NORM} has shape \[3\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.float8_e4m3fn)}, "k_norm.weight is stored as torch.float8"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        Engine.load(write(tmp_path, "qwen3", change))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("qwen3", {"model_type": "qwen4_exp"}, "qwen4_exp"),
        ("qwen3", {"hidden_size": "wide"}, "hidden_size"),
        ("hybrid", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("hybrid", {"attn_output_gate": False, "hidden_act": "gelu"}, "attn_output_gate"),
    ],
)
def test_a_model_that_no_path_can_run_is_refused(family, changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        Engine.load(write(tmp_path, family, **changes))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "block_size"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "sliding",
        ),
        ("mistral", {"sliding_window": 8}, "sliding"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("hybrid", {"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
    ],
)
def test_what_the_tree_pass_lacks_is_named(family, changes, message, tmp_path):
    with pytest.raises(UnimplementedError, match=message):
        read_config(write(tmp_path, family, **changes))


def test_files_that_are_not_a_model(tmp_path):
    (tmp_path / "tiny.Q4_0.gguf").write_bytes(b"GGUF")
    for model in (tmp_path / "tiny.Q4_0.gguf", tmp_path):
        with pytest.raises(ModelError, match=r"GGUF.*--model"):
            Engine.load(model)
    with pytest.raises(ModelError, match="--model"):
        Engine.load(tmp_path / "no" / "such" / "folder")
    write(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(ModelError, match="cannot read the safetensors"):
        Engine.load(tmp_path)


@pytest.mark.parametrize(
    "option",
    [
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"dtype": "int8"},
        {"quantize": "awq"},
        {"orders": 0},
        {"token_budget": 0},
        {"cache_bytes": -1},
        {"max_queue": 0.5},
        {"max_queue": None},
        {"max_request_tokens": True},
    ],
    ids=str,
)
def test_an_invalid_setting_is_an_error(option, tmp_path):
    with pytest.raises(ModelError, match=next(iter(option))):
        Engine.load(write(tmp_path, "qwen3"), **option)


def test_an_unknown_option_is_refused_and_help_lists_the_known_ones():
    with pytest.raises(TypeError, match="unexpected keyword argument 'quantise'"):
        Engine.load("no/such/folder", quantise="nf4")
    assert all(f" {name}=" in Engine.load.__doc__ for name in ABOUT)


def test_the_keywords_of_the_first_release_keep_their_defaults(tmp_path):
    unset = "quantize adapter calibration orders template device_map token_budget cache_bytes weights"
    released = dict.fromkeys(unset.split()) | {
        "device": "auto",
        "dtype": "auto",
        "generic": False,
        "trust_remote_code": False,
        "tune": True,
        "max_queue": 1024,
        "max_request_tokens": 262_144,
    }
    assert released.items() <= DEFAULTS.items()
    Engine.load(model=write(tmp_path, "qwen3"), **released).close()


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {}}], ids=str)
def test_an_index_that_names_no_shards_is_refused(index, tmp_path):
    (write(tmp_path, "qwen3") / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="has no weight_map"):
        Engine.load(tmp_path)


def test_yarn_extends_the_context(tmp_path):
    with Engine.load(write(tmp_path, "qwen3-yarn", max_position_embeddings=128), tune=False) as engine:
        assert engine.context == 8 * 128


def test_a_request_names_the_missing_tokenizer(tmp_path):
    with (
        Engine.load(write(tmp_path, "qwen3"), tune=False) as engine,
        pytest.raises(ModelError, match="tokenizer"),
    ):
        engine.system_one("x", {"q": {"type": "noul", "instructions": "Is it?"}})
