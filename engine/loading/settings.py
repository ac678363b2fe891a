"""The load options that decide how a model runs, with `auto` resolved for this machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from engine.errors import ModelError
from engine.hardware.devices import before_ampere, find_device
from engine.options import checked_options
from engine_kernels import cpu

# The default tokens in a pass, for a dense model and for a mixture of experts, where each expert sees only
# a few of the rows. Just enough for the matmuls to reach their full rate: new work waits for a pass to end.
_TOKEN_BUDGETS = {"cuda": (4096, 4096), "mps": (1024, 2048), "cpu": (1024, 2048)}


@dataclass(frozen=True)
class Settings:
    """What start-up needs of the load options. `LoadOptions` describes the fields of the same name."""

    device: torch.device
    dtype: torch.dtype
    auto_dtype: bool  # whether the dtype was left to the engine
    token_budget: int
    moe_token_budget: int  # used instead for a mixture of experts
    cache_bytes: int | None  # None: decided by the memory left after loading
    quantize: str | None
    generic: bool
    device_map: str | Mapping[str, int | str] | None
    trust_remote_code: bool
    tune: bool
    graphs: bool

    @classmethod
    def resolve(cls, device: str, dtype: str, **others: Any) -> Self:
        """From any options of `Engine.load`. Raises if this machine cannot honour them."""
        options = checked_options({"dtype": dtype, **others})
        found, quantize, budget = find_device(device), options["quantize"], options["token_budget"]
        if quantize and (lack := lacks(found, quantize)):
            raise ModelError(lack)
        dense_budget, moe_budget = _TOKEN_BUDGETS[found.type]
        return cls(
            device=found,
            dtype=getattr(torch, _fastest_dtype(found) if dtype == "auto" else dtype),
            auto_dtype=dtype == "auto",
            token_budget=budget or dense_budget,
            moe_token_budget=budget or moe_budget,
            cache_bytes=options["cache_bytes"],
            quantize=quantize,
            generic=options["generic"] or options["device_map"] is not None,
            device_map=options["device_map"],
            trust_remote_code=options["trust_remote_code"],
            tune=options["tune"],
            graphs=options["graphs"],
        )

    def for_generic_path(self) -> Self:
        """Replace an automatic fp16 by fp32: in transformers, Gemma's residual stream overflows fp16."""
        return replace(self, dtype=torch.float32) if self.auto_dtype and self.dtype == torch.float16 else self


def lacks(device: torch.device, quantize: str) -> str | None:
    """Why the device cannot run that quantisation, or None if it can."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    has_int8 = capability >= (8, 0) or (device.type == "cpu" and torch.backends.mkldnn.is_available())
    if quantize == "int8" and not has_int8:
        need = "a CUDA GPU of compute capability 8.0 or more, or a CPU with oneDNN"
    elif quantize == "fp8" and capability < (8, 9):
        need = "a CUDA GPU of compute capability 8.9 or more, such as an L4, an RTX 4090 or an H100"
    else:
        return None
    return f"{quantize} needs {need}; on {device}, use {'int8' if has_int8 else 'nf4 to save memory'}"


def _fastest_dtype(device: torch.device) -> str:
    if before_ampere(device):  # tensor cores, for fp16, came with compute capability 7.0
        return "float16" if torch.cuda.get_device_capability(device) >= (7, 0) else "float32"
    if device.type == "mps":
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    return "bfloat16" if device.type == "cuda" or cpu.has_native_bf16() else "float32"
