"""Loading a model onto its device, with the fastest kernels that work there."""

import logging
from collections.abc import Iterable

import torch

from engine.checkpoint.config_keys import refuse_unknown_keys
from engine.checkpoint.loader import Loader
from engine.checkpoint.lora import Adapter
from engine.checkpoint.memory import ParameterCounts, can_widen, free_bytes, require_fit
from engine.checkpoint.source import ModelSource
from engine.checkpoint.tensors import Checkpoint, Header, stored_tensors
from engine.errors import UnimplementedError
from engine.hardware.native import keep_freed_memory
from engine.loading.selfcheck import check_against_cpu, check_graphs, check_kernels
from engine.loading.settings import Settings
from engine.model.config import Config, read_config
from engine.model.decoder import Decoder
from engine.options import LoadOptions
from engine.runtime.backend import Backend
from engine.runtime.graphs import GraphCapture, GraphLimits, Graphs
from engine.runtime.runner import Runner
from engine.runtime.scheduler import Scheduler
from engine_kernels.cuda import Gpu
from engine_kernels.select import select_kernels

log = logging.getLogger("engine")

_GIB = 1 << 30


def start(source: ModelSource, settings: Settings) -> Backend:
    """Load the model and return its scheduler. Call this on the thread that will own the device."""
    device, options = settings.device, settings.options
    if device.type == "cuda":
        torch.cuda.set_device(device)
    config = _plan(source, options)
    if not isinstance(config, Config):
        from engine.loading.generic import start_generic

        log.warning("%s runs on the generic transformers path, which is slower: %s.", source.name, config)
        settings = settings.for_generic_path()
        if options["weights"] is None:
            counts = ParameterCounts.of(stored_tensors(source.folder), generic=True)
            _require_fit(settings, source, counts, generic=True)
        return start_generic(source, settings)
    plain, fallback = _load(source, config, settings)
    if device.type == "mps":
        check_against_cpu(plain)
    if device.type == "cpu":
        keep_freed_memory()
    budget = settings.token_budget(moe=config.moe is not None)
    runner = cuda_runner(plain, options, budget) if device.type == "cuda" else Runner(plain, None, fallback)
    if (cache_bytes := options["cache_bytes"]) is None:
        cache_bytes = min(free_bytes(device) // 4, (16 if device.type == "cuda" else 2) * _GIB)
    return Scheduler(runner, budget, cache_bytes)


def require_room(settings: Settings, source: ModelSource, headers: Iterable[Header]) -> None:
    """Refuse a model that cannot fit. This needs only the tensors' headers, so it precedes the download."""
    generic = not isinstance(_plan(source, settings.options), Config)
    settings = settings.for_generic_path() if generic else settings
    _require_fit(settings, source, ParameterCounts.of(headers, generic=generic), generic=generic)


def _require_fit(settings: Settings, source: ModelSource, counts: ParameterCounts, *, generic: bool) -> None:
    if settings.options["device_map"] is None:
        device, quantize = settings.device, settings.options["quantize"]
        as_stored = device.type == "cpu" and not generic
        require_fit(source.name, counts, device, settings.dtype, quantize, as_stored=as_stored)


def _plan(source: ModelSource, options: LoadOptions) -> Config | str:
    """The tree pass's config, or why the generic path is taken. Raises if neither can run the model."""
    wants_generic = options["generic"] or options["device_map"] is not None
    try:
        plan = "it was asked for" if wants_generic else read_config(source.folder)
    except UnimplementedError as error:
        plan = str(error)
    if isinstance(plan, str):
        from engine.generic.config import load_config

        load_config(source.folder, options["trust_remote_code"])  # raises if transformers cannot run it
    refuse_unknown_keys(source, may_run_code=options["trust_remote_code"] and isinstance(plan, str))
    return plan


def _load(source: ModelSource, config: Config, settings: Settings) -> tuple[Decoder, str | None]:
    """The decoder with the kernels that need no compiler, and why it is slower than asked, if it is."""
    device, dtype, quantize = settings.device, settings.dtype, settings.options["quantize"]
    adapter = Adapter.open(source.adapter, config) if source.adapter else Adapter()
    prepack, fallback = settings.options["tune"] and device.type == "cpu", None
    if (tensors := settings.options["weights"]) is None:
        stored = stored_tensors(source.folder)
        counts = ParameterCounts.of(stored, adapter)
        _require_fit(settings, source, counts, generic=False)
        if prepack and not can_widen(counts, dtype, quantize):
            log.warning("Memory is short, so %s keeps its weights as stored, which is slower.", source.name)
            prepack, fallback = False, "there is too little memory to reorder the weights"
        checkpoint = Checkpoint(stored)
    else:
        checkpoint = Checkpoint.of(tensors)
    kernels, fault = select_kernels(device.type, dtype, quantize, fast=prepack)
    loader = Loader(checkpoint, config, device, dtype, kernels, quantize, adapter)
    return Decoder(config, loader.load(), kernels), fallback or fault


def cuda_runner(plain: Decoder, options: LoadOptions, token_budget: int) -> Runner:
    """The fastest runner that passes its checks, given a decoder that has the reference operators.

    If it is slower than was asked for, its `fallback` says why.
    """
    try:
        kernels, fallback = select_kernels(
            "cuda", plain.dtype, options["quantize"], fast=options["tune"], gpu=Gpu.of(plain.device)
        )
        if kernels.name != "triton":
            if fallback:
                log.warning("The portable path is used, because %s.", fallback)
            return Runner(plain, fallback=fallback)
        decoder = Decoder(plain.config, plain.weights, kernels)
        check_kernels(decoder, token_budget, plain.kernels)
    except Exception as error:  # a missing compiler, an unusual GPU or shape, a wrong result
        return _fall_back(plain, "the Triton kernels", error)
    # A reference operator walks the tree on the host, so no CUDA graph can capture it.
    if not (options["tune"] and options["graphs"]) or decoder.kernels.portable:
        return Runner(decoder)
    try:
        limits = GraphLimits.within(free_bytes(decoder.device), decoder, token_budget)
        runner = Runner(decoder, Graphs(decoder, limits, GraphCapture()))
        check_graphs(runner)
    except Exception as error:  # too little memory, a wrong result
        return _fall_back(decoder, "the CUDA graphs", error)
    return runner


def _fall_back(decoder: Decoder, part: str, error: Exception) -> Runner:
    reason = f"{part} failed with {type(error).__name__}: {str(error).strip()[:300]}"
    log.warning("THE TUNED CUDA PATH FAILED, so a slower one is used: %s", reason)
    return Runner(decoder, fallback=reason)
