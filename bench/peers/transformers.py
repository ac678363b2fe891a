"""The label logits of a state and its questions, computed by transformers."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from bench.harness.workloads import LABELS
from engine.checkpoint.quantized import bitsandbytes


@torch.inference_mode()
def whole_prompts(model: Any, state: list[int], questions: list[list[int]]) -> Tensor:
    """transformers on each whole prompt."""
    prompts = (torch.tensor([state + question], device=model.device) for question in questions)
    hidden = [model.model(prompt, use_cache=False).last_hidden_state[0, -1] for prompt in prompts]
    return _label_logits(model, torch.stack(hidden))


@torch.inference_mode()
def forked(model: Any, state: list[int], questions: list[list[int]]) -> Tensor:
    """transformers, prefilling the state, copying its cache per question and running one padded batch."""
    prefill = model.model(torch.tensor([state], device=model.device), use_cache=True)
    name = "cache" if "cache" in prefill else "past_key_values"  # by the version of transformers
    prefill[name].reorder_cache(torch.zeros(len(questions), dtype=torch.long, device=model.device))
    width = max(map(len, questions))
    batch = torch.tensor([q + [0] * (width - len(q)) for q in questions], device=model.device)
    hidden = model.model(batch, use_cache=True, **{name: prefill[name]}).last_hidden_state
    return _label_logits(model, hidden[range(len(questions)), [len(q) - 1 for q in questions]])


def in_nf4(model: Any) -> Any:
    """A copy as transformers quantises it, which leaves the experts as they were."""
    bitsandbytes()
    asked = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype
    )
    return type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=model.state_dict(),
        dtype=model.dtype,
        device_map={"": model.device},
        quantization_config=asked,
    )


def _label_logits(model: Any, hidden: Tensor) -> Tensor:
    return (hidden @ model.lm_head.weight[LABELS].T).float().cpu()
