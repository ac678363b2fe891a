"""Tiny random models of every family, and trees to run through them."""

import random
from functools import cache

import numpy as np
import torch

from bench.harness.shapes import random_model, shape_config
from engine.checkpoint.loader import Loader
from engine.checkpoint.tensors import Checkpoint
from engine.model.config import read_config
from engine.model.decoder import Decoder
from engine.runtime.job import Job
from engine.runtime.runner import Runner
from engine.runtime.scheduler import Scheduler
from engine_kernels import Kernels

VOCAB = 97
TOKEN_IDS = list(range(VOCAB))
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1024,
}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = {"shared_expert_intermediate_size": 48}
NEXT = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "decoder_sparse_step": 2,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": ("SmolLM2-135M", {}),
    "llama3": ("SmolLM2-135M", {"rope_parameters": LLAMA3 | SCALED, "attention_bias": True}),
    "mistral": ("SmolLM2-135M", {"model_type": "mistral", "sliding_window": None}),
    "smollm3": ("SmolLM3-3B", {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}),
    "qwen2": ("Qwen2.5-1.5B", {"tie_word_embeddings": False}),
    "qwen3": ("Qwen3-0.6B", {}),
    "qwen3-yarn": ("Qwen3-0.6B", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
    "hybrid": ("Qwen3.5-4B", HYBRID),
    "qwen3-moe": (
        "Qwen3-30B-A3B",
        MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "hybrid-moe": ("Qwen3.6-35B-A3B", HYBRID | MOE | SHARED),
    "qwen3-next": ("Qwen3-Next-80B-A3B", HYBRID | MOE | SHARED | NEXT),
}


@cache
def tiny(family, **more):
    shape, changes = FAMILIES[family]
    # The cache needs tuples, and transformers needs lists.
    more = {name: list(value) if isinstance(value, tuple) else value for name, value in more.items()}
    return random_model(shape_config(shape, **TINY | changes | more), "cpu", torch.float32)


def decoder_for(model, folder, kernels=None, dtype=torch.float32, device="cpu", quantize=None):
    kernels = kernels or Kernels()
    model.config.save_pretrained(folder)
    config = read_config(folder)
    loader = Loader(Checkpoint.of(model.state_dict()), config, torch.device(device), dtype, kernels, quantize)
    return Decoder(config, loader.load(), kernels)


@torch.no_grad()
def unforked(model, prompts):
    """transformers' next-token logits, each prompt run whole."""
    rows = [model(torch.tensor([prompt]), use_cache=False).logits[0, -1].float() for prompt in prompts]
    return torch.stack(rows).numpy()


def scheduler_for(decoder, budget=1024, cache_bytes=0, graphs=None):
    return Scheduler(Runner(decoder, graphs), budget, cache_bytes)


def job_of(prompts, scope=""):
    return Job.of_prompts(prompts, range(VOCAB), scope)


def error(scheduler, model, prompts):
    return np.abs(scheduler.run(job_of(prompts)) - unforked(model, prompts)).max()


def forked_prompts(state, suffixes, seed=0):
    """A state with suffixes of the given lengths, which differ from their first token."""
    rng = random.Random(seed)
    prefix = rng.choices(TOKEN_IDS, k=state)
    return [[*prefix, i, *rng.choices(TOKEN_IDS, k=length - 1)] for i, length in enumerate(suffixes)]


def tangled_prompts(seed, count=10, lengths=(0, 1, 2, 3, 9, 31, 33, 63, 64, 65)):
    """Each continues a random prefix of an earlier one: deep forks, duplicates, prefixes, several roots."""
    rng = random.Random(seed)
    prompts = [rng.choices(TOKEN_IDS, k=70)]
    while len(prompts) < count:
        other = rng.choice(prompts)
        cut = rng.choice([len(other), len(other) - 1, rng.randrange(len(other)), rng.randrange(3)])
        prompts.append(other[:cut] + rng.choices(TOKEN_IDS, k=rng.choice(lengths)) or [0])
    return prompts
