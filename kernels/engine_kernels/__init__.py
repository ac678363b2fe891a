"""The decoder's operators over a packed token tree.

Each module here holds one operator in plain torch: it runs on any device and is the reference for the
fast versions in `cpu` and `cuda`. Shapes use T for rows, H for heads and D for the head size.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from engine_kernels.reference.attention import attend
from engine_kernels.reference.convolution import convolve
from engine_kernels.reference.delta import delta_rule
from engine_kernels.reference.experts import Stack, add_experts, stack
from engine_kernels.reference.matmul import add_linear, linear, pack, swiglu
from engine_kernels.reference.norm import gated_norm, normalize
from engine_kernels.reference.rope import apply_rope


@dataclass(frozen=True)
class Kernels:
    """One implementation of every operator; the defaults are the portable ones.

    What `pack`, `normalize` and `swiglu` return is read only by the linear layers of the same table.
    """

    name: str = "portable"
    pack: Callable[[Tensor, torch.dtype], Any] = pack
    stack: Callable[..., Stack] = stack
    linear: Callable[..., Tensor] = linear
    add_linear: Callable[..., Tensor] = add_linear
    swiglu: Callable[..., Any] = swiglu
    add_experts: Callable[..., Tensor] = add_experts
    normalize: Callable[..., Any] = normalize
    gated_norm: Callable[..., Tensor] = gated_norm
    apply_rope: Callable[..., Tensor] = apply_rope
    attend: Callable[..., Tensor] = attend
    convolve: Callable[..., Tensor] = convolve
    delta_rule: Callable[..., Tensor] = delta_rule

    @property
    def portable(self) -> tuple[str, ...]:
        """The operators that this table leaves as they are, apart from those that only lay out weights."""
        operators = (field for field in fields(self) if field.name not in ("name", "pack", "stack"))
        return tuple(field.name for field in operators if getattr(self, field.name) is field.default)
