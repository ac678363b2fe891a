"""What the engine needs from the config of any causal language model."""

import json
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from engine.checkpoint.unsupported import bidirectional_signs
from engine.errors import ModelError
from engine.model.config import context, ropes

_SPARSE_NAMES = ("index_topk", "indexer_budget")


def load_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """transformers' config. Refuses all but causal language models, and code that is not trusted."""
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        needs_code = stored.get("auto_map") and stored.get("model_type") not in CONFIG_MAPPING
        if needs_code and not trust_remote_code:
            raise ModelError(
                f"{folder} needs the Python code that comes with it. Read that code, then allow it with "
                "--trust-remote-code (in Python, trust_remote_code=True)."
            )
        # With None in place of False, transformers would ask on the terminal.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=bool(trust_remote_code))
    except ModelError:
        raise
    except Exception as error:  # transformers' validation raises many unrelated types
        raise ModelError(f"cannot read {path}: {error}") from error
    if fault := _not_causal(config):
        raise ModelError(f"model_type {config.model_type!r} {fault}; only causal language models can run")
    return config


def auto_class(config: Any) -> Any:
    """The class that loads the model. Some multimodal wrappers have no text-only form."""
    own_classes = getattr(config, "auto_map", ())
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_classes:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def steady_length(config: Any) -> int:
    """The longest prompt that is safe to fork, given that the checks at load try only short ones.

    Past it, LongRoPE rotates even the first tokens differently, and sparse attention starts to pick keys.
    """
    text = config.get_text_config()
    rotated = [rope["original_max_position_embeddings"] for rope in ropes(text, "longrope")]
    picked = filter(None, (getattr(text, name, None) for name in _SPARSE_NAMES))
    return min([context(config), *rotated, *picked])


def _not_causal(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "is an encoder-decoder model"
    # BERT and similar models also have a causal class, which loads their weights without complaint.
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "is an encoder-only model"
    if sign := next(bidirectional_signs(config.get_text_config().to_dict()), None):
        return f"is set to bidirectional attention ({sign})"
    return None if auto_class(config) else "has no language-model head"
