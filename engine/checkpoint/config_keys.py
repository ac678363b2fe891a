"""Refusing a config key that may change the forward pass, and that nothing here would read.

transformers keeps a key that it does not know as an attribute, and runs the model without it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig
from transformers.modeling_rope_utils import RopeParameters

from engine.checkpoint.source import ADAPTER_CONFIG, ModelSource, read_json
from engine.errors import ModelError
from engine.model.config import FAMILIES

# Keys that published configs carry and their class does not declare, whatever their value.
_HARMLESS = re.compile(
    r"""
    # Where the files came from, and settings for other programs.
    _.* | unsloth_.* | transformers\.js_config | .*version | (base_)?model_(name|id).* | base_model | name
    | name_or_path | license | description | notes? | auto_map | custom_pipelines | task_specific_params
    | prefix | finetuning_task | tokenizer_.* | language_model_only | is_llama_config | torchscript
    # Training, and draft layers.
    | .*(dropout|pdrop|loss|initializer).* | gradient_checkpointing.* | pretraining_tp | mtp_.*
    | output_(attentions|router_logits) | num_nextn_predict_layers | keys_to_ignore_at_inference
    # Tokens and lengths.
    | .*token_(ids?|index) | (original_)?max_position_embeddings | max_seq(uence)?_len(gth)? | seq_length
    | model_max_length
    # Precision, and the choice of kernels.
    | .*dtype | use_bfloat16 | .*_in_fp32 | (attn|experts)_implementation | (use_)?flash_att.*
    | use_memory_efficient_attention
    # Shapes, which the tensors have to match.
    | .*intermediate_size | (attention_|mlp_|qkv_)?bias | multiple_of | ffn_dim_multiplier
    # Read by transformers or by the tree pass all the same.
    | head_dim | layer_types | full_attention_interval | (use_)?sliding_window | max_window_layers
    | rope_(theta|scaling|local_base_freq) | partial_rotary_factor | quantization_config | tie_word_embeddings
    # Optional in Qwen2.5-1M: it starts past 262,144 tokens.
    | dual_chunk_attention_config
    # Other families' own configs, restating what their classes do.
    | rope_pct | full_attn_mod | scale_attn_weights | attn_type_list | attn_rotary_emb | layernorm_.*
    """,
    re.VERBOSE,
)
# Keys that are harmless while they have the value that describes what runs anyway.
_USUAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "attention_mode": ("causal",),
    "attn_output_gate": (True,),
    "decoder_sparse_step": (1,),
    "is_causal": (True,),
    "is_decoder": (False, True),
    "norm_topk_prob": (True,),
    "output_gate_type": ("silu", "swish"),
    "position_embedding_type": ("rope",),
    "query_pre_attn_scalar": (256,),  # Gemma 3n's configs have it, and its attention is unscaled
    "rope_interleaved": (False,),
    "tie_encoder_decoder": (False,),
    "use_bidirectional_attention": (False, "vision"),
    "use_mrope": (False,),
    "use_qk_norm": (True,),  # its tensors are then there
}
_ROPE_KEYS = {*RopeParameters.__annotations__, "type", "truncate", "finetuned", "mscale", "mscale_all_dim"}
_ROPE_KEYS |= {"mrope_section", "mrope_interleaved"}  # these concern the positions of images
# Nobody has listed the harmless keys of every other family, so there a key's name has to suggest a change.
_SUGGESTS_A_CHANGE = re.compile(
    r"(^|_)(attention|attn|causal|bidir\w*|mask|rope|softcap\w*|logits?|readout|pooling|overrides?)(_|$)"
)


def refuse_unknown_keys(source: ModelSource, *, may_run_code: bool) -> None:
    """Raise for such a key. With `may_run_code`, a model's own classes are trusted to read all its keys."""
    own_code = may_run_code and "auto_map" in _read(source.folder / "config.json")
    for folder in filter(None, [None if own_code else source.folder, source.adapter]):
        _refuse(folder / "config.json", dict(_unknown_in_config(_read(folder / "config.json"))))
    if source.adapter:
        path = source.adapter / ADAPTER_CONFIG
        _refuse(path, {k: v for k, v in _read(path).items() if _may_matter(k, v, listed_family=False)})


def _refuse(path: Path, unknown: Mapping[str, Any]) -> None:
    if unknown:
        keys = ", ".join(f"{key} = {json.dumps(value)[:80]}" for key, value in list(unknown.items())[:5])
        raise ModelError(
            f"{path} has {keys}, which may change the forward pass and which neither transformers nor this "
            "engine implements. If you know that it changes nothing, remove it in a copy of the folder."
        )


def _read(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or unreadable, which the load itself reports."""
    with suppress(ModelError):
        return read_json(path)
    return {}


def _unknown_in_config(stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The suspect keys at the top level and in `text_config`. No text goes through the other sub-models."""
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        return
    try:
        config = CONFIG_MAPPING[family].from_dict(deepcopy(stored))
        text = config.get_text_config()
    except Exception:  # transformers' validation raises many unrelated types, which the load reports
        return
    listed, in_text = family in FAMILIES, _declared(text)
    inner = stored.get("text_config") if text is not config else None
    for level, parsed, prefix in (stored, config, ""), (inner or {}, text, "text_config."):
        declared = _declared(parsed) if parsed is not text else in_text
        for key, value in level.items():
            # Trainers copy some of the text model's values to the top.
            copied = parsed is not text and key in in_text and getattr(text, key, None) == value
            consumed = not listed and key not in vars(parsed)  # an older name, which the class translated
            if not (key in declared or copied or consumed) and _may_matter(key, value, listed_family=listed):
                yield prefix + key, value
    if listed:
        rope = getattr(text, "rope_parameters", None) or {}
        yield from ((f"rope_parameters.{key}", value) for key, value in rope.items() if key not in _ROPE_KEYS)


def _declared(config: Any) -> set[str]:
    """The keys that a transformers config class knows."""
    names = {field.name for field in fields(config)} | set(signature(type(config).__init__).parameters)
    aliases = {*config.attribute_map, *config.attribute_map.values()}
    with suppress(Exception):  # a few classes have no complete defaults
        names |= vars(type(config)()).keys()  # what it derives from its other keys, and then saves
    return names | aliases | {"model_type", "num_labels", *vars(GenerationConfig())}


def _may_matter(key: str, value: object, *, listed_family: bool) -> bool:
    """Whether an undeclared key is suspect. For a `listed_family`, the tables name every harmless one."""
    if value in (None, [], {}, "", *_USUAL_VALUES.get(key, ())) or _HARMLESS.fullmatch(key):
        return False
    return listed_family or bool(_SUGGESTS_A_CHANGE.search(key))
