"""Starting the generic path, and its checks at load: can the head be narrowed, and the cache forked?"""

import logging
import random

import torch
from torch import Tensor

from engine.checkpoint.source import ModelSource
from engine.errors import ModelError
from engine.generic.config import load_config, steady_length
from engine.generic.loader import load_model, quantized_form
from engine.generic.model import GenericModel
from engine.generic.scheduler import GenericScheduler, JobPasses, distinct_suffixes
from engine.loading.settings import Settings
from engine.model.config import context
from engine.runtime.backend import Backend, ModelInfo
from engine.runtime.job import Job, TokenIds
from engine.tokens import TokenTree

log = logging.getLogger("engine")

# Relative RMS error of the logits. In bf16, rounding gives SmolLM2 0.03, and a lost state 0.25 or more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SAMPLE = 1024  # token ids compared


def start_generic(source: ModelSource, settings: Settings) -> Backend:
    """Load transformers' own model and check it. Call this on the thread that will own the device."""
    options, dtype = settings.options, settings.dtype
    config = load_config(source.folder, options["trust_remote_code"])
    quantized = quantized_form(config, options["quantize"])
    try:
        loaded = load_model(source, config, options, settings.device, dtype, quantized)
        model = GenericModel(loaded)
        vocab = _checked_vocab(model, dtype)
        fault = _fork_fault(model, vocab, dtype)
    except Exception as error:  # transformers and the libraries below it raise many unrelated types
        raise ModelError(f"cannot load {source.name}: {str(error).strip()[:600]}") from error
    if fault:
        log.warning("%s reads the whole state again for each question: %s.", source.name, fault)
    fallback = "the state is read again for each question" if fault else None
    size = loaded.get_memory_footprint()
    info = ModelInfo(model.device, dtype, "generic", vocab, context(config), size, quantized, fallback)
    return GenericScheduler(model, info, settings.token_budget(), 0 if fault else steady_length(config))


def _checked_vocab(model: GenericModel, dtype: torch.dtype) -> int:
    """How many token ids can be both read and predicted. Raises if the label-only head is wrong."""
    prompt = [5, 6, 7]
    expected = model.plain(prompt)
    vocab = min(len(expected), len(model.model.get_input_embeddings().weight))
    ids = _sample(vocab)
    logits, _ = model.forward([prompt], ids)
    # A logit that is not finite passes here, and fails the jobs that meet it.
    if (logits[0] - expected[ids]).norm() > _TOLERANCE[dtype] * expected[ids].norm():
        raise ModelError("its logits cannot be computed for the labels alone")
    return vocab


def _fork_fault(model: GenericModel, vocab: int, dtype: torch.dtype) -> str | None:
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
    """Whether the model reads all of its cache: noise in each shape of tensor must change the logits.

    Some recurrent layers restart from zero when given several tokens. If the attention layers do
    remember, that error can be smaller than half precision's rounding.
    """
    _, past = model.forward([state], (), keep=True)
    if past is None:
        return False
    copy, tensors = past.copy_with_tensors()
    shapes = {tensor.shape for tensor in tensors if tensor.is_floating_point() and tensor.numel()}
    intact, _ = model.forward([suffix], ids, copy)
    for shape in shapes:
        copy, tensors = past.copy_with_tensors()
        for tensor in tensors:
            if tensor.shape == shape and tensor.is_floating_point():
                tensor.normal_(std=1000, generator=torch.Generator(tensor.device).manual_seed(0))
        if _distance(model.forward([suffix], ids, copy)[0], intact) <= tolerance:
            return False
    return True


def _fork_error(model: GenericModel, state: list[int], suffixes: list[list[int]], ids: TokenIds) -> float:
    """How far forked logits are from those of whole prompts.

    The state takes three chunks: models have separate code for a first, a later and a one-token chunk.
    """
    logits = []
    for method in (JobPasses.forked, JobPasses.whole):
        job = Job(state, TokenTree(suffixes), ids)
        list(method(JobPasses(model, job, len(state) // 2), distinct_suffixes(job.suffixes)))
        logits.append(torch.stack([torch.from_numpy(row) for _, row in sorted(job.rows.items())]))
    return _distance(*logits)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    """The worst row's relative error, ignoring its mean, which can be huge and moves no probability."""
    return ((ours - theirs).std(1) / theirs.std(1)).max().item()


def _sample(vocab: int) -> range:
    """Token ids from the lower half, since multimodal models keep ids for images near the top."""
    return range(vocab // 8, vocab // 2, 1 + vocab // 2 // _SAMPLE)
