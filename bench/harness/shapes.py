"""Real model shapes with random weights, which time the same as trained ones and need no download."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _dense(
    family: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, head_dim: int, **more: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": True,
        "max_position_embeddings": 40960,
        "vocab_size": 49152 if family == "llama" else 151936,
    } | more


def _hybrid(
    layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, value_heads: int, *, tied: bool = True
) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return _dense("qwen3_5_text", layers, hidden, mlp, heads, kv_heads, 256) | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "tie_word_embeddings": tied,
        "max_position_embeddings": 262144,
        "vocab_size": 248320,
    }


def _experts(family: str, count: int, top: int, width: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_experts": count, "num_experts_per_tok": top, "moe_intermediate_size": width}
    return {"model_type": family, "tie_word_embeddings": False, "norm_topk_prob": True} | sizes | more


_NEXT = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "vocab_size": 151936,
}

_NO_TOKENS: dict[str, Any] = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])

_TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "max_position_embeddings": 4096,
}

SHAPES = {
    "SmolLM2-135M": _dense("llama", 30, 576, 1536, 9, 3, 64),
    "SmolLM2-360M": _dense("llama", 32, 960, 2560, 15, 5, 64),
    "SmolLM2-1.7B": _dense("llama", 24, 2048, 8192, 32, 32, 64),
    "SmolLM3-3B": _dense("smollm3", 36, 2048, 11008, 16, 4, 128, vocab_size=128256, **_NO_TOKENS),
    "Qwen2.5-1.5B": _dense("qwen2", 28, 1536, 8960, 12, 2, 128),
    "Qwen3-0.6B": _dense("qwen3", 28, 1024, 3072, 16, 8, 128),
    "Qwen3-4B": _dense("qwen3", 36, 2560, 9728, 32, 8, 128),
    "Qwen3.5-0.8B": _hybrid(24, 1024, 3584, 8, 2, 16),
    "Qwen3.5-2B": _hybrid(24, 2048, 6144, 8, 2, 16),
    "Qwen3.5-4B": _hybrid(32, 2560, 9216, 16, 4, 32),
    "Qwen3.5-9B": _hybrid(32, 4096, 12288, 16, 4, 32, tied=False),
    "Qwen3.8-27B": _hybrid(64, 5120, 17408, 24, 4, 48, tied=False),
    "Qwen3-30B-A3B": _dense("qwen3", 48, 2048, 6144, 32, 4, 128) | _experts("qwen3_moe", 128, 8, 768),
    "Qwen3.6-35B-A3B": _hybrid(40, 2048, 0, 16, 2, 32)
    | _experts("qwen3_5_moe_text", 256, 8, 512, shared_expert_intermediate_size=512),
    "Qwen3-Next-80B-A3B": _hybrid(48, 2048, 5120, 16, 2, 32)
    | _experts("qwen3_next", 512, 10, 512, shared_expert_intermediate_size=512, **_NEXT),
}


def shape_config(name: str, **changes: Any) -> PreTrainedConfig:
    """The transformers config of one of `SHAPES`, with some fields changed."""
    return AutoConfig.for_model(**SHAPES[name] | changes)


def shrunk(name: str, **changes: int) -> dict[str, Any]:
    """Changes that make a shape's time negligible. They name only its own fields: a load refuses others."""
    return {field: size for field, size in _TINY.items() if field in SHAPES[name]} | changes


def add_model_or_shape(parser: ArgumentParser) -> None:
    """Add the model argument, which may name a shape, and --set."""

    def change(text: str) -> tuple[str, int]:
        name, _, value = text.partition("=")
        return name, int(value)

    add = parser.add_argument
    add("model", help=f"a hub id, a folder, or for random weights one of: {', '.join(SHAPES)}")
    add("--set", type=change, nargs="+", default=[], metavar="NAME=N", help="change a shape's config")


@torch.no_grad()
def random_model(config: PreTrainedConfig, device: torch.device | str, dtype: torch.dtype) -> PreTrainedModel:
    """A transformers model whose output depends on its norms, positions and recurrent state.

    The default initialisation forgets the state within a token or two, which would hide a broken fork.
    """
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(0.001, 0.05).log_()
        elif "conv1d" in name:
            weight.normal_(std=0.5)
        elif weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.2)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def saved_shape(name: str, work: Path, **changes: int) -> Path:
    """A folder under `work` with the shape's random bf16 weights and SmolLM2's tokenizer, written once."""
    folder = work / "-".join([name, *(f"{key}={value}" for key, value in sorted(changes.items()))])
    if not folder.exists():
        tokenizer, config = AutoTokenizer.from_pretrained(TOKENIZER), shape_config(name, **changes)
        if config.vocab_size < len(tokenizer):
            raise SystemExit(f"vocab_size must be at least the tokenizer's, {len(tokenizer)}")
        work.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=work) as scratch:
            partial = Path(scratch, "model")
            random_model(config, "cpu", torch.bfloat16).save_pretrained(partial)
            tokenizer.save_pretrained(partial)
            partial.rename(folder)
    return folder
