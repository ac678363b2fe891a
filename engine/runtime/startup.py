"""Choosing a device, a precision and the fastest kernels that work there."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import ModelError
from engine.model.checkpoint import Checkpoint
from engine.model.config import read_config
from engine.model.decoder import Decoder
from engine.model.weights import Loader
from engine.runtime.graphs import Graphs, Recorder
from engine.runtime.runner import Runner
from engine.runtime.selfcheck import check_kernels, warm_up
from engine_kernels import Kernels, cpu

log = logging.getLogger("engine")

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_TOKEN_BUDGETS = {"cuda": 4096, "mps": 1024, "cpu": 1024}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    token_budget: int
    tune: bool

    @classmethod
    def resolve(cls, device: str, dtype: str, token_budget: int | None, tune: bool) -> "Settings":
        place = _device(device)
        if dtype == "auto":
            dtype = "bfloat16" if _has_native_bf16(place) else "float32"
        if dtype not in _DTYPES:
            raise ModelError(f"dtype must be auto, {', '.join(_DTYPES)}; got {dtype!r}")
        if token_budget is not None and (not isinstance(token_budget, int) or token_budget < 1):
            raise ModelError(f"the token budget must be a positive integer; got {token_budget!r}")
        return cls(place, _DTYPES[dtype], token_budget or _TOKEN_BUDGETS[place.type], tune)


def _device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    kind, _, number = str(name).partition(":")
    if kind not in counts or (number and not number.isdecimal()):
        raise ModelError(f"device must be auto, cuda, cuda:N, mps or cpu; got {name!r}")
    if int(number or 0) >= counts[kind]:
        raise ModelError(f"the device {name} is not available")
    if kind == "cuda":
        return torch.device(kind, int(number or torch.cuda.current_device()))
    return torch.device(kind)


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return cpu.has_native_bf16()


def start(folder: Path, settings: Settings, tensors: Mapping[str, Tensor] | None) -> Runner:
    """Load the model and ready its runner. Call this on the thread that will own the device."""
    device, budget = settings.device, settings.token_budget
    if device.type == "cuda":
        torch.cuda.set_device(device)
    config = read_config(folder)
    checkpoint = Checkpoint.open(folder) if tensors is None else Checkpoint.of(tensors)
    kernels = cpu.library_kernels(settings.dtype, prepack=settings.tune) if device.type == "cpu" else Kernels()
    weights = Loader(checkpoint, config, device, settings.dtype, kernels.pack).load()
    plain = Decoder(config, weights, kernels)
    if settings.tune and device.type in _TUNERS:
        try:
            return _TUNERS[device.type](plain, budget)
        except Exception as error:  # a missing compiler, an unusual chip or shape, a wrong result
            reason = str(error).strip().partition("\n")[0]
            log.warning(
                "THE TUNED %s PATH FAILED, so the slower plain one is used: %s: %s",
                *(device.type.upper(), type(error).__name__, reason),
            )
    return Runner(plain, budget)


def _tune_cpu(plain: Decoder, budget: int) -> Runner:
    decoder = Decoder(plain.config, plain.weights, cpu.compiled_kernels(plain.kernels))
    warm_up(decoder)
    return Runner(decoder, budget)


def _tune_cuda(plain: Decoder, budget: int) -> Runner:
    from engine_kernels.cuda import triton_kernels

    chip = torch.cuda.get_device_properties(plain.device)
    decoder = Decoder(plain.config, plain.weights, triton_kernels(chip.shared_memory_per_block_optin))
    check_kernels(decoder)
    return Runner(decoder, budget, Graphs(decoder, budget, Recorder()))


_TUNERS = {"cpu": _tune_cpu, "cuda": _tune_cuda}
