"""Loading a model onto its device, with the fastest kernels that work there."""

import logging
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from engine.checkpoint.config_keys import refuse_unknown_keys
from engine.checkpoint.loader import Loader
from engine.checkpoint.lora import Adapter
from engine.checkpoint.memory import ParameterCounts, can_widen, free_bytes, require_fit
from engine.checkpoint.source import ModelSource
from engine.checkpoint.tensors import Checkpoint, Header, stored_tensors
from engine.errors import UnimplementedError
from engine.hardware.native import keep_freed_memory
from engine.loading.cuda import cuda_runner
from engine.loading.selfcheck import check_against_cpu
from engine.loading.settings import Settings
from engine.model.config import Config, read_config
from engine.model.decoder import Decoder
from engine.runtime.backend import Backend
from engine.runtime.runner import Runner
from engine.runtime.scheduler import Scheduler
from engine_kernels.select import select_kernels

log = logging.getLogger("engine")

_GIB = 1 << 30


def start(source: ModelSource, settings: Settings, tensors: Mapping[str, Tensor] | None) -> Backend:
    """Load the model and return its scheduler. Call this on the thread that will own the device."""
    device = settings.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    config = _plan(source, settings)
    if not isinstance(config, Config):
        from engine.loading.generic import start_generic

        log.warning("%s runs on the generic transformers path, which is slower: %s.", source.name, config)
        settings = settings.for_generic_path()
        if tensors is None:
            counts = ParameterCounts.of(stored_tensors(source.folder), generic=True)
            _require_fit(settings, source, counts, generic=True)
        return start_generic(source, settings, tensors)
    plain, fallback = _load(source, config, settings, tensors)
    if device.type == "mps":
        check_against_cpu(plain)
    if device.type == "cpu":
        keep_freed_memory()
    budget = settings.moe_token_budget if config.moe else settings.token_budget
    runner = cuda_runner(plain, settings, budget) if device.type == "cuda" else Runner(plain, None, fallback)
    cache_bytes = _default_cache_bytes(device) if settings.cache_bytes is None else settings.cache_bytes
    return Scheduler(runner, budget, cache_bytes)


def require_room(settings: Settings, source: ModelSource, headers: Iterable[Header]) -> None:
    """Refuse a model that cannot fit. This needs only the tensors' headers, so it precedes the download."""
    generic = not isinstance(_plan(source, settings), Config)
    settings = settings.for_generic_path() if generic else settings
    _require_fit(settings, source, ParameterCounts.of(headers, generic=generic), generic=generic)


def _require_fit(settings: Settings, source: ModelSource, counts: ParameterCounts, *, generic: bool) -> None:
    if settings.device_map is None:
        device = settings.device
        as_stored = device.type == "cpu" and not generic
        require_fit(source.name, counts, device, settings.dtype, settings.quantize, as_stored=as_stored)


def _plan(source: ModelSource, settings: Settings) -> Config | str:
    """The tree pass's config, or why the generic path is taken. Raises if neither can run the model."""
    plan: Config | str
    try:
        plan = "it was asked for" if settings.generic else read_config(source.folder)
    except UnimplementedError as error:
        plan = str(error)
    if isinstance(plan, str):
        from engine.generic.config import load_config

        load_config(source.folder, settings.trust_remote_code)  # raises if transformers cannot run it either
    refuse_unknown_keys(source, may_run_code=settings.trust_remote_code and isinstance(plan, str))
    return plan


def _load(
    source: ModelSource, config: Config, settings: Settings, tensors: Mapping[str, Tensor] | None
) -> tuple[Decoder, str | None]:
    """The decoder with the kernels that need no compiler, and why it is slower than asked, if it is."""
    device, dtype = settings.device, settings.dtype
    adapter = Adapter.open(source.adapter, config) if source.adapter else Adapter()
    prepack, fallback = settings.tune and device.type == "cpu", None
    if tensors is None:
        stored = stored_tensors(source.folder)
        counts = ParameterCounts.of(stored, adapter)
        _require_fit(settings, source, counts, generic=False)
        if prepack and not can_widen(counts, dtype, settings.quantize):
            log.warning("Memory is short, so %s keeps its weights as stored, which is slower.", source.name)
            prepack, fallback = False, "there is too little memory to reorder the weights"
        checkpoint = Checkpoint(stored)
    else:
        checkpoint = Checkpoint.of(tensors)
    kernels, fault = select_kernels(device.type, dtype, settings.quantize, fast=prepack)
    loader = Loader(checkpoint, config, device, dtype, kernels, settings.quantize, adapter)
    return Decoder(config, loader.load(), kernels), fallback or fault


def _default_cache_bytes(device: torch.device) -> int:
    return min(free_bytes(device) // 4, (16 if device.type == "cuda" else 2) * _GIB)
