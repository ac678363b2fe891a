"""Finding out at load what transformers' own model can be trusted with."""

import random
from collections import deque

import torch
from torch import Tensor

from engine.errors import ModelError
from engine.generic.model import GenericModel
from engine.generic.passes import Passes, distinct_suffixes
from engine.runtime.job import Job, TokenIds
from engine.tokens import TokenTree

# Relative RMS error of the logits. In bf16, rounding gives SmolLM2 0.03, and a lost state 0.25 or more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SAMPLE = 1024  # token ids compared


def checked_vocab(model: GenericModel, dtype: torch.dtype) -> int:
    """How many token ids can be both read and predicted. Raises unless the narrowed head is right."""
    prompt = [5, 6, 7]
    expected = model.plain(prompt)
    vocab = min(len(expected), len(model.model.get_input_embeddings().weight))
    ids = _sample(vocab)
    logits, _ = model.forward([prompt], ids)
    # A logit that is not finite passes here, and fails the jobs that meet it.
    if (logits[0] - expected[ids]).norm() > _TOLERANCE[dtype] * expected[ids].norm():
        raise ModelError("its logits cannot be computed for the labels alone")
    return vocab


def fork_fault(model: GenericModel, vocab: int, dtype: torch.dtype) -> str | None:
    """Why a state's cache cannot be shared, or None if it can."""
    rng, ids = random.Random(0), tuple(_sample(vocab))
    state, *suffixes = (rng.choices(ids, k=length) for length in (17, 1, 2, 4, 7))
    try:
        if not _reads_its_cache(model, state, suffixes[1], ids, _TOLERANCE[dtype]):
            return "it does not resume from all of its cache"
        off = _fork_error(model, state, suffixes, ids)
    except Exception as error:  # a cache of another kind can fail in any way
        return f"its cache cannot be forked ({type(error).__name__}: {str(error).strip()[:160]})"
    return None if off <= _TOLERANCE[dtype] else f"forked logits are off by {off:.2g} of their spread"


@torch.inference_mode()
def _reads_its_cache(
    model: GenericModel, state: list[int], suffix: list[int], ids: TokenIds, tolerance: float
) -> bool:
    """Whether spoiling each shape of tensor in the cache spoils the answer.

    Some recurrent layers restart from zero when given several tokens. Beside attention layers that do
    remember, the loss can hide in half precision's rounding.
    """
    _, past = model.forward([state], (), keep=True)
    if past is None:
        return False
    twin, tensors = past.dissect()
    shapes = {tensor.shape for tensor in tensors if tensor.is_floating_point() and tensor.numel()}
    sound, _ = model.forward([suffix], ids, twin)
    for shape in shapes:
        twin, tensors = past.dissect()
        for tensor in tensors:
            if tensor.shape == shape and tensor.is_floating_point():
                tensor.normal_(std=1000, generator=torch.Generator(tensor.device).manual_seed(0))
        if _distance(model.forward([suffix], ids, twin)[0], sound) <= tolerance:
            return False
    return True


def _fork_error(model: GenericModel, state: list[int], suffixes: list[list[int]], ids: TokenIds) -> float:
    """The state comes in three chunks: a first, a later one and a single token each take their own code."""
    logits = []
    for series in (Passes.forked, Passes.whole):
        job = Job(state, TokenTree(suffixes), ids)
        deque(series(Passes(model, job, len(state) // 2), distinct_suffixes(job.suffixes)), 0)
        logits.append(torch.stack([torch.from_numpy(row) for _, row in sorted(job.rows.items())]))
    return _distance(*logits)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    """Of the worst row. A row's mean moves no probability, and in some models it dwarfs the rest."""
    return ((ours - theirs).std(1) / theirs.std(1)).max().item()


def _sample(vocab: int) -> range:
    """From the lower half, since multimodal models keep ids for images near the top."""
    return range(vocab // 8, vocab // 2, 1 + vocab // 2 // _SAMPLE)
