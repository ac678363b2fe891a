"""The decoder's weights, fused and laid out for its operators."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass

import torch
from torch import Tensor

from engine_kernels.quant.block import BlockQuantized, Matrix
from engine_kernels.quant.row import RowQuantized
from engine_kernels.reference.experts import Experts


@dataclass(frozen=True)
class Attention:
    project: Matrix  # query, key, value and, in hybrids, gate heads
    bias: Tensor | None
    norm: Tensor | None  # a row per query and key head
    out: Matrix
    out_bias: Tensor | None


@dataclass(frozen=True)
class DeltaNet:
    project: Matrix  # query, key, value and gate heads, then b and a
    conv: Tensor
    decay: Tensor
    norm: Tensor
    out: Matrix
    out_bias: None = None


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Mixture:
    router: Tensor  # a row per expert, then the shared expert's gate and padding
    experts: Experts
    shared: Mlp | None


@dataclass(frozen=True)
class Layer:
    mixer_norm: Tensor
    mixer: Attention | DeltaNet
    mixer_dtype: torch.dtype  # that its first matmul takes
    mlp_norm: Tensor
    mlp: Mlp | Mixture
    mlp_dtype: torch.dtype


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Tensor

    @property
    def bytes(self) -> int:
        return sum({id(x): x.numel() * x.itemsize for x in _within(self) if isinstance(x, Tensor)}.values())

    @property
    def form(self) -> str | None:
        """How the quantised matrices are kept, if there are any."""
        return (
            "+".join(sorted({x.form for x in _within(self) if isinstance(x, BlockQuantized | RowQuantized)}))
            or None
        )


def _within(value: object) -> Iterator[object]:
    yield value
    for member in vars(value).values() if is_dataclass(value) else value if isinstance(value, list) else ():
        yield from _within(member)
