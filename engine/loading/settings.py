"""Load options, checked and with `auto` resolved for this machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from engine.errors import ModelError
from engine.hardware.devices import before_ampere, find_device
from engine_kernels import cpu

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_QUANTIZED = ("nf4", "int8", "fp8")
# Large enough for the matmuls to reach their full rate, and no larger: new work waits for a pass to end.
# Experts need the second figure, as each sees only a few of the rows.
_TOKEN_BUDGETS = {"cuda": (4096, 4096), "mps": (1024, 2048), "cpu": (1024, 2048)}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    tune: bool
    token_budget: int
    moe_token_budget: int  # the same for a mixture of experts
    cache_bytes: int | None  # None depends on the memory left after loading
    quantize: str | None = None
    generic: bool = False  # run transformers' own model, even where the tree pass could
    device_map: str | Mapping[str, int | str] | None = None
    trust_remote_code: bool = False
    graphs: bool = True  # whether tuning on CUDA goes on from the kernels to graphs of them
    auto_dtype: bool = False  # whether the dtype was left to the engine

    @classmethod
    def resolve(
        cls,
        device: str,
        dtype: str,
        *,
        tune: bool = True,
        graphs: bool = True,
        token_budget: int | None = None,
        cache_bytes: int | None = None,
        quantize: str | None = None,
        generic: bool = False,
        device_map: str | Mapping[str, int | str] | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        place, auto_dtype = find_device(device), dtype == "auto"
        if auto_dtype:
            dtype = _fastest_dtype(place)
        if dtype not in _DTYPES:
            raise ModelError(f"dtype must be auto, {', '.join(_DTYPES)}; got {dtype!r}")
        if quantize not in (None, *_QUANTIZED):
            raise ModelError(f"quantize must be one of {', '.join(_QUANTIZED)}; got {quantize!r}")
        if quantize and (lack := lacks(place, quantize)):
            raise ModelError(lack)
        if token_budget is not None:
            require_count("token_budget", token_budget)
        budgets = _TOKEN_BUDGETS[place.type] if token_budget is None else (token_budget, token_budget)
        if cache_bytes is not None:
            require_count("cache_bytes", cache_bytes, least=0)
        generic = generic or device_map is not None
        return cls(
            place,
            _DTYPES[dtype],
            tune,
            *budgets,
            cache_bytes,
            quantize,
            generic,
            device_map,
            trust_remote_code,
            graphs,
            auto_dtype,
        )

    def for_generic_path(self) -> Self:
        """`auto` is never fp16 there: transformers keeps the residual stream in it, and Gemma's overflows."""
        return replace(self, dtype=torch.float32) if self.auto_dtype and self.dtype == torch.float16 else self


def lacks(device: torch.device, quantize: str) -> str | None:
    """Why the device cannot run that form, or None if it can."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    has_int8 = capability >= (8, 0) or (device.type == "cpu" and torch.backends.mkldnn.is_available())
    if quantize == "int8" and not has_int8:
        need = "a CUDA GPU of compute capability 8.0 or more, or a CPU with oneDNN"
    elif quantize == "fp8" and capability < (8, 9):
        need = "a CUDA GPU of compute capability 8.9 or more, such as an L4, an RTX 4090 or an H100"
    else:
        return None
    return f"{quantize} needs {need}; on {device}, use {'int8' if has_int8 else 'nf4 to save memory'}"


def require_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ModelError(f"{name} must be an integer of at least {least}; got {value!r}")


def _fastest_dtype(device: torch.device) -> str:
    if before_ampere(device):  # tensor cores, for fp16, came with compute capability 7.0
        return "float16" if torch.cuda.get_device_capability(device) >= (7, 0) else "float32"
    if device.type == "mps":
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    return "bfloat16" if device.type == "cuda" or cpu.has_native_bf16() else "float32"
