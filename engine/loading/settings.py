"""The load options, with `auto` resolved for this machine."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from engine.errors import ModelError
from engine.hardware.devices import before_ampere, find_device
from engine.options import LoadOptions, checked_options
from engine_kernels import cpu

# The default tokens in a pass, for a dense model and for a mixture of experts, where each expert sees only
# a few of the rows. Just enough for the matmuls to reach their full rate: new work waits for a pass to end.
_TOKEN_BUDGETS = {"cuda": (4096, 4096), "mps": (1024, 2048), "cpu": (1024, 2048)}


@dataclass(frozen=True)
class Settings:
    """All the options of `Engine.load`, with the device and the dtype that they mean on this machine."""

    options: LoadOptions
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def resolve(cls, device: str, dtype: str, **others: Any) -> Self:
        """From any options of `Engine.load`. Raises if this machine cannot honour them."""
        options = checked_options({"device": device, "dtype": dtype, **others})
        found = find_device(device)
        if options["quantize"] and (lack := lacks(found, options["quantize"])):
            raise ModelError(lack)
        return cls(options, found, getattr(torch, _fastest_dtype(found) if dtype == "auto" else dtype))

    def token_budget(self, *, moe: bool = False) -> int:
        """The most tokens in one pass, for a dense model or for a mixture of experts."""
        for_dense, for_moe = _TOKEN_BUDGETS[self.device.type]
        return self.options["token_budget"] or (for_moe if moe else for_dense)

    def for_generic_path(self) -> Self:
        """Replace an automatic fp16 by fp32: in transformers, Gemma's residual stream overflows fp16."""
        is_automatic_fp16 = self.options["dtype"] == "auto" and self.dtype == torch.float16
        return replace(self, dtype=torch.float32) if is_automatic_fp16 else self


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
