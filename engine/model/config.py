"""A checkpoint's configuration, reduced to what the decoder needs and checked against what it can do."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import ModelError, UnimplementedError
from engine_kernels.layout import TAIL

_HYBRIDS = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
FAMILIES = ("llama", "mistral", "smollm3", "qwen2", "qwen3", "qwen3_moe", *_HYBRIDS)
_STATIC_ROPES = ("linear", "llama3", "yarn")  # the others change their frequencies with the prompt's length
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
_UNSTATED_CONTEXT = 32_768  # Mamba and BLOOM have no position table; this is the wire contract's limit


@dataclass(frozen=True)
class DeltaConfig:
    """The sizes of the Gated DeltaNet layers."""

    key_heads: int
    value_heads: int
    head_dim: int
    interleaved: bool = False  # the projections are stored key head by key head, as in Qwen3-Next

    @property
    def conv_heads(self) -> int:
        """Query, key and value heads together."""
        return 2 * self.key_heads + self.value_heads


@dataclass(frozen=True)
class MoeConfig:
    """The sizes of the mixture-of-experts layers."""

    layers: tuple[int, ...]  # those with experts in place of the MLP
    experts: int
    top: int  # experts per token
    width: int  # of each expert's MLP
    shared: int  # the width of the expert that every token takes, or 0
    renormalize: bool


@dataclass(frozen=True)
class Config:
    """The architecture of a model, in the same terms for every family."""

    vocab: int
    hidden: int
    mlp: int
    context: int
    eps: float
    tied: bool
    recurrent: tuple[bool, ...]  # per layer: Gated DeltaNet, or else attention
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    frequencies: tuple[float, ...]  # of the rope, one per rotated pair
    rope_scale: float
    rotary: tuple[bool, ...]  # per layer: whether its attention applies the rope; some of SmolLM3's do not
    delta: DeltaConfig | None  # set for hybrids, which also gate attention and store norm weights minus 1
    moe: MoeConfig | None
    fp8_block: tuple[int, int] | None  # the rows and columns that share a scale, in an FP8 checkpoint


def read_config(folder: Path) -> Config:
    """Read config.json. `UnimplementedError` means that the generic path may still run the model."""
    path = folder / "config.json"
    try:
        family = json.loads(path.read_bytes()).get("model_type")
        if str(family).startswith("qwen4"):
            raise ModelError(
                f"model_type {family!r} is not implemented: its sparse attention has no forked form"
            )
        if family not in FAMILIES:
            raise UnimplementedError(f"the tree pass lacks model_type {family!r}")
        outer = AutoConfig.from_pretrained(folder)
    except ModelError:
        raise
    except Exception as error:  # transformers' validation raises many unrelated types
        raise ModelError(f"cannot read {path}: {error}") from error

    text: Any = outer.get_text_config()
    _refuse_unimplemented(text)
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    frequencies, rope_scale = _rope(text, head_dim)
    bias = getattr(text, "attention_bias", False)
    return Config(
        vocab=text.vocab_size,
        hidden=text.hidden_size,
        mlp=getattr(text, "intermediate_size", 0),
        context=context(outer),
        eps=text.rms_norm_eps,
        tied=any(getattr(level, "tie_word_embeddings", False) for level in (outer, text)),
        recurrent=tuple(kind == "linear_attention" for kind in _layer_types(text)),
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_dim=head_dim,
        qkv_bias=bias or family == "qwen2",
        out_bias=bias and family != "qwen2",
        qk_norm=family.startswith("qwen3"),
        frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        rotary=_rotary(text),
        delta=_delta(text) if family in _HYBRIDS else None,
        moe=_moe(text) if getattr(text, "num_experts", 0) else None,
        fp8_block=_fp8_block(outer),
    )


def _rotary(text: Any) -> tuple[bool, ...]:
    if text.model_type != "smollm3":
        return (True,) * text.num_hidden_layers
    if len(text.no_rope_layers) < text.num_hidden_layers:
        raise ModelError("config.json has fewer entries in no_rope_layers than it has layers")
    return tuple(map(bool, text.no_rope_layers[: text.num_hidden_layers]))  # despite the name, 1 means rope


def _delta(text: Any) -> DeltaConfig:
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    return DeltaConfig(*heads, text.linear_key_head_dim, interleaved=text.model_type == "qwen3_next")


def _moe(text: Any) -> MoeConfig:
    step, dense = getattr(text, "decoder_sparse_step", 1), getattr(text, "mlp_only_layers", None) or ()
    return MoeConfig(
        layers=tuple(i for i in range(step - 1, text.num_hidden_layers, step) if i not in dense),
        experts=text.num_experts,
        top=text.num_experts_per_tok,
        width=text.moe_intermediate_size,
        shared=text.shared_expert_intermediate_size if text.model_type in _HYBRIDS else 0,
        renormalize=text.model_type == "qwen3_5_moe_text" or text.norm_topk_prob,
    )


def stored_quantization(config: Any) -> dict[str, Any]:
    """The `quantization_config` of a transformers config or of its text config, or else an empty one."""
    levels = config, config.get_text_config()
    return next(filter(None, (getattr(level, "quantization_config", None) for level in levels)), {})


def _fp8_block(config: Any) -> tuple[int, int] | None:
    """An FP8 checkpoint's block size. Its list of skipped modules is unreliable, so the tensors decide."""
    stated = stored_quantization(config)
    _require("quant_method", stated.get("quant_method"), None, "bitsandbytes", "fp8")
    if stated.get("quant_method") != "fp8":
        return None
    _require("activation_scheme", stated.get("activation_scheme", "dynamic"), "dynamic")
    block = stated.get("weight_block_size", [128, 128])
    _require("weight_block_size", block, [128, 128], [64, 64], [32, 32])
    return block[0], block[1]


def context(config: Any) -> int:
    """The context length. YaRN extends it, whether or not the config's stated length was raised too."""
    text = config.get_text_config()
    stated = next(filter(None, (getattr(text, name, None) for name in _CONTEXT_NAMES)), _UNSTATED_CONTEXT)
    extended = [
        int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated))
        for rope in ropes(text, "yarn")
    ]
    return max([stated, *extended])


def ropes(text: Any, kind: str) -> list[dict[str, Any]]:
    """The sets of rope parameters of this `rope_type`. A config has one set, or one per type of layer."""
    outer = getattr(text, "rope_parameters", None) or {}
    return [r for r in (outer, *outer.values()) if isinstance(r, dict) and r.get("rope_type") == kind]


def _layer_types(text: Any) -> list[str]:
    kind = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return getattr(text, "layer_types", None) or [kind] * text.num_hidden_layers


def _require(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise UnimplementedError(f"the tree pass lacks {name} = {value!r}")


def _refuse_unimplemented(text: Any) -> None:
    # transformers ignores these two, so the generic path would misread the model.
    for name, allowed in {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}.items():
        if (value := getattr(text, name, None)) not in (None, *allowed):
            raise ModelError(f"config.json has {name} = {value!r}, which is not implemented")
    _require("hidden_act", text.hidden_act, "silu", "swish")
    _require("mlp_bias", getattr(text, "mlp_bias", False), False)
    _require("is_causal", getattr(text, "is_causal", True), True)
    _require("rope_type", text.rope_parameters["rope_type"], "default", *_STATIC_ROPES)
    hybrid = text.model_type in _HYBRIDS
    implemented = ("full_attention", "linear_attention") if hybrid else ("full_attention",)
    for kind in _layer_types(text):
        _require("layer_types", kind, *implemented)
    if hybrid:
        _require("linear_conv_kernel_dim", text.linear_conv_kernel_dim, TAIL + 1)
        _require("linear_value_head_dim", text.linear_value_head_dim, text.linear_key_head_dim)
    else:
        _require("partial_rotary_factor", text.rope_parameters.get("partial_rotary_factor", 1), 1)


def _rope(text: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope = text.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](text)
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    return 1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated), 1.0
