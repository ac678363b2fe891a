"""Checkpoints in the layouts that publishers use, which `save_pretrained` does not write."""

import copy
import json
import re

import numpy as np
import torch
from safetensors.torch import save_file

from engine import Engine
from engine.checkpoint.quantized import bitsandbytes
from tests.support.models import TOKEN_IDS, forked_prompts, tiny, unforked

PROMPTS = forked_prompts(70, [1, 2, 65])
PROJECTIONS = r"(_proj|in_proj_(qkv|z|qkvz))\.weight"
WIDE = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}


def wide(family, **more):
    """Rows that are whole blocks of 64."""
    return tiny(family, **WIDE, shared_expert_intermediate_size=64, **more)


def per_expert(tensors):
    split = {}
    for name, tensor in tensors.items():
        if not (stacked := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name)):
            split[name] = tensor
            continue
        kinds = stacked[2].split("_")
        for expert, matrix in enumerate(tensor):
            for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                split[f"{stacked[1]}.{expert}.{kind}_proj.weight"] = rows
    return split


def save(folder, model, tensors, *, shards=1, wrapped=False, **changes):
    """wrapped: as the text model of a multimodal one, beside a vision tower and a draft head."""
    config = model.config.to_dict()
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    if wrapped:
        tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
        unused = "model.visual.blocks.0.attn.qkv.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"
        tensors |= {name: torch.ones(2) for name in unused}
        family = config["model_type"].removesuffix("_text")
        config = {"model_type": family, "text_config": config, "vision_config": {"depth": 1}}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    files = {name: f"model-{i % shards}-of-{shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def fp8(name, weight, block=32):
    """Like each form below: the tensors to store, and the values that they stand for."""
    rows, columns = weight.shape
    grid = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0].div(440).bfloat16()
    scales = torch.kron(grid.float(), torch.ones(block, block))[:rows, :columns]
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": grid}, codes.float() * scales


def four_bit(name, weight, form="nf4", nested=False):
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(weight, quant_type=form, compress_statistics=nested)
    stored = {name: codes} | {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return stored, functional.dequantize_4bit(codes, state)


def eight_bit(name, weight):
    codes, scales, _ = bitsandbytes().functional.int8_vectorwise_quant(weight.half())
    module = name.removesuffix("weight")
    stored = {
        name: codes,
        f"{module}SCB": scales,
        f"{module}weight_format": torch.tensor(0, dtype=torch.uint8),
    }
    return stored, codes * scales[:, None] / 127


def quantized(model, form, pattern):
    """The tensors with the matching matrices in that form, and a model with the values that they hold."""
    plain = copy.deepcopy(model)
    tensors = plain.state_dict()
    if re.search(pattern, "model.layers.0.mlp.experts.0.up_proj.weight"):
        tensors = per_expert(tensors)
    stored = {}
    for name, weight in tensors.items():
        if weight.ndim == 2 and re.search(pattern, name):
            more, values = form(name, weight)
            stored |= more
            weight.copy_(values)
        else:
            stored[name] = weight
    return stored, plain


def load_error(folder, model, **options):
    """The largest difference from the model's logits, over a forked request and one from the cache."""
    longer = [prompt[:70] + more for prompt in PROMPTS[:1] for more in ([3, 4, 5], [6] * 40)]
    with Engine.load(folder, device="cpu", dtype="float32", **options) as engine:
        logits = np.concatenate([engine.next_token_logits(x, TOKEN_IDS).numpy() for x in (PROMPTS, longer)])
        assert engine.stats()["cached_tokens"] > 0
        assert engine.kernels == "cpu"
    return np.abs(logits - unforked(model, PROMPTS + longer)).max()
