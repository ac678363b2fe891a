"""Loading a model onto its device, with the fastest kernels that work there."""

import logging
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from engine.errors import UnimplementedError
from engine.model.checkpoint import Checkpoint, Header, stored_tensors
from engine.model.config import Config, read_config
from engine.model.decoder import Decoder
from engine.model.fit import Census, can_widen, free_bytes, require_fit
from engine.model.loader import Loader
from engine.model.lora import Adapter
from engine.model.quantized import EIGHT_BIT
from engine.model.source import Source
from engine.runtime.backend import Backend
from engine.runtime.graphs import Graphs, Recorder
from engine.runtime.native import keep_freed_memory
from engine.runtime.runner import Runner
from engine.runtime.scheduler import Scheduler
from engine.runtime.selfcheck import check_against_cpu, check_graphs, check_kernels
from engine.runtime.settings import Settings
from engine_kernels import Kernels
from engine_kernels.cpu import cpu_kernels
from engine_kernels.rotated import with_rotated

log = logging.getLogger("engine")

_GIB = 1 << 30


def start(source: Source, settings: Settings, tensors: Mapping[str, Tensor] | None) -> Backend:
    """Call this on the thread that will own the device."""
    device = settings.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    config = _plan(source, settings)
    if not isinstance(config, Config):
        from engine.runtime.generic import start_generic

        log.warning("%s runs on the generic transformers path, which is slower: %s.", source.name, config)
        if tensors is None:
            _require_fit(
                settings, source, Census.of(stored_tensors(source.folder), generic=True), generic=True
            )
        return start_generic(source, settings, tensors)
    plain = _load(source, config, settings, tensors)
    if device.type == "mps":
        check_against_cpu(plain)
    if device.type == "cpu":
        keep_freed_memory()
    budget = settings.moe_token_budget if config.moe else settings.token_budget
    tuned = settings.tune and device.type == "cuda"
    runner = _tuned(plain, budget, settings.quantize) if tuned else Runner(plain)
    cache_bytes = _default_cache_bytes(device) if settings.cache_bytes is None else settings.cache_bytes
    return Scheduler(runner, budget, cache_bytes)


def require_room(settings: Settings, source: Source, headers: Iterable[Header]) -> None:
    """Needs only the small files, so it can come before the download."""
    generic = not isinstance(_plan(source, settings), Config)
    _require_fit(settings, source, Census.of(headers, generic=generic), generic=generic)


def _require_fit(settings: Settings, source: Source, census: Census, *, generic: bool) -> None:
    if settings.device_map is None:
        device = settings.device
        as_stored = device.type == "cpu" and not generic
        require_fit(source.name, census, device, settings.dtype, settings.quantize, as_stored=as_stored)


def _plan(source: Source, settings: Settings) -> Config | str:
    """The tree pass's config, or why the generic path is taken. Raises if neither can run the model."""
    reason = "it was asked for"
    if not settings.generic:
        try:
            return read_config(source.folder)
        except UnimplementedError as lack:
            reason = str(lack)
    from engine.model.generic_config import load_config

    load_config(source.folder, settings.trust_remote_code)
    return reason


def _load(
    source: Source, config: Config, settings: Settings, tensors: Mapping[str, Tensor] | None
) -> Decoder:
    device, dtype, on_cpu = settings.device, settings.dtype, settings.device.type == "cpu"
    adapter = Adapter.open(source.adapter, config) if source.adapter else Adapter()
    prepack = settings.tune and on_cpu
    if tensors is None:
        stored = stored_tensors(source.folder)
        census = Census.of(stored, adapter)
        _require_fit(settings, source, census, generic=False)
        if prepack and not can_widen(census, dtype, settings.quantize):
            log.warning("Memory is short, so %s keeps its weights as stored, which is slower.", source.name)
            prepack = False
        checkpoint = Checkpoint(stored)
    else:
        checkpoint = Checkpoint.of(tensors)
    int8 = settings.quantize == "int8"
    kernels = cpu_kernels(dtype, prepack=prepack, int8=int8) if on_cpu else Kernels()
    if settings.quantize in EIGHT_BIT and not (on_cpu and int8):
        kernels = with_rotated(kernels, dtype)
    loader = Loader(checkpoint, config, device, dtype, kernels, settings.quantize, adapter)
    return Decoder(config, loader.load(), kernels)


def _tuned(plain: Decoder, token_budget: int, quantize: str | None) -> Runner:
    try:
        return _tuned_for_cuda(plain, token_budget, quantize)
    except Exception as error:  # a missing compiler, an unusual chip or shape, a wrong result
        reason = f"{type(error).__name__}: {str(error).strip()[:300]}"
        log.warning("THE TUNED CUDA PATH FAILED, so the slower plain one is used. %s", reason)
    return Runner(plain)


def _tuned_for_cuda(plain: Decoder, token_budget: int, quantize: str | None) -> Runner:
    from engine_kernels import cuda

    properties = torch.cuda.get_device_properties(plain.device)
    chip = cuda.Chip(properties.multi_processor_count, hopper=properties.major == 9)
    kernels = cuda.triton_kernels(chip)
    if quantize in EIGHT_BIT:
        kernels = cuda.with_rotated(kernels, plain.dtype, chip)
    decoder = Decoder(plain.config, plain.weights, kernels)
    check_kernels(decoder, token_budget, plain.kernels)
    runner = Runner(decoder, Graphs(decoder, token_budget, Recorder()))
    check_graphs(runner)
    return runner


def _default_cache_bytes(device: torch.device) -> int:
    return min(free_bytes(device) // 4, (16 if device.type == "cuda" else 2) * _GIB)
