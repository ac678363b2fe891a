"""The loader reads the configs and tensor names of published checkpoints."""

import json

import pytest
import torch

from engine.checkpoint.loader import Loader
from engine.checkpoint.tensors import Checkpoint, StoredTensor
from engine.model.config import read_config
from engine_kernels import Kernels
from tests.support.published import FP8, MODELS, wrapper


def listing(config, early, last, feed, prefix, scales):
    text = config.get("text_config", config)
    hidden, vocab = text["hidden_size"], text["vocab_size"]
    shapes = {f"{prefix}embed_tokens.weight": (vocab, hidden), f"{prefix}norm.weight": (hidden,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (vocab, hidden)}
    norms = dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (hidden,))
    for at, mixer in enumerate([early, early, early, last]):
        shapes |= {f"{prefix}layers.{at}.{name}": shape for name, shape in (mixer | feed | norms).items()}
    shapes |= {"mtp.fc.weight": (hidden, 2 * hidden), "model.visual.pos_embed.weight": (2304, 1024)}
    for name, shape in shapes.items():
        eight = scales and name.endswith(("_proj.weight", "qkv.weight", "_z.weight", "qkvz.weight"))
        yield name, torch.empty(shape, dtype=torch.float8_e4m3fn if eight else torch.bfloat16, device="meta")
        if eight:
            yield (
                f"{name}_scale_inv",
                torch.empty([size // 128 for size in shape], dtype=scales, device="meta"),
            )


@pytest.mark.parametrize(
    ("name", "prefix", "scales"),
    [
        ("Qwen3.5-4B", "model.language_model.", None),
        ("Qwen3.5-4B", "model." + "language_model." * 3, None),  # as many fine-tunes were saved
        ("Qwen3.5-35B-A3B", "model.language_model.", None),
        ("Qwen3.6-35B-A3B", "model.language_model.", torch.bfloat16),
        ("Qwen3-Next-80B-A3B", "model.", None),
        ("Qwen3-Next-80B-A3B", "model.", torch.float32),
        ("Qwen3-30B-A3B-2507", "model.", None),
        ("Qwen3-30B-A3B-2507", "model.", torch.bfloat16),
    ],
    ids=str,
)
def test_the_loader_takes_exactly_what_is_published(name, prefix, scales, tmp_path):
    stated = MODELS[name][0]
    (tmp_path / "config.json").write_text(
        json.dumps(stated | ({"quantization_config": FP8} if scales else {}))
    )
    config = read_config(tmp_path)
    tensors = [
        StoredTensor(key, x.shape, x.itemsize, x.__getitem__)
        for key, x in listing(*MODELS[name], prefix, scales)
    ]
    weights = Loader(Checkpoint(tensors), config, torch.device("meta"), torch.bfloat16, Kernels()).load()
    assert weights.form == (scales and "fp8")
    assert (weights.head is weights.embedding) == stated["tie_word_embeddings"]
    pairs = 32 if config.delta else 64
    assert config.frequencies == pytest.approx([1e7 ** (-at / pairs) for at in range(pairs)], rel=1e-5)
    assert config.context == 262144
    assert not config.moe or config.moe.renormalize


def test_the_config_of_the_27b_and_of_a_mixture_saved_again_in_4_bits(tmp_path):
    def read(stated):
        (tmp_path / "config.json").write_text(json.dumps(stated))
        return read_config(tmp_path)

    sizes = {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
    }
    dense = read(wrapper("qwen3_5", False, **sizes, linear_num_value_heads=48, output_gate_type="swish"))
    assert (dense.recurrent, dense.delta.conv_heads, dense.tied) == ((True, True, True, False), 80, False)
    stated = MODELS["Qwen3-30B-A3B-2507"][0] | {"num_local_experts": 96}
    del stated["num_experts"]
    bnb = {"quant_method": "bitsandbytes", "_load_in_4bit": True, "load_in_4bit": True}
    mixture = read(stated | {"quantization_config": bnb | {"bnb_4bit_quant_type": "nf4"}})
    assert (mixture.moe.experts, mixture.fp8_block) == (96, None)
