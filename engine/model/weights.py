"""The decoder's weights, fused and laid out for its operators."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass

import torch
from torch import Tensor

from engine_kernels.operators import Experts
from engine_kernels.quant.block import BlockQuantized, Matrix
from engine_kernels.quant.row import RowQuantized


@dataclass(frozen=True)
class Attention:
    """A softmax attention layer."""

    project: Matrix  # query, key, value and, in hybrids, gate heads
    bias: Tensor | None
    norm: Tensor | None  # the QK norm, with a row per query and key head
    out: Matrix
    out_bias: Tensor | None


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet layer."""

    project: Matrix  # query, key, value and gate heads, then b and a
    conv: Tensor
    decay: Tensor
    norm: Tensor
    out: Matrix
    out_bias: None = None


@dataclass(frozen=True)
class Mlp:
    """A SwiGLU MLP."""

    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, with any shared expert that every token takes."""

    router: Tensor  # a row per expert, then the shared expert's gate and padding
    experts: Experts
    shared: Mlp | None


@dataclass(frozen=True)
class Layer:
    """A pre-norm block: a token mixer, then an MLP."""

    mixer_norm: Tensor
    mixer: Attention | DeltaNet
    mixer_dtype: torch.dtype  # of the input to the mixer's first matmul, which is 8-bit under W8A8
    mlp_norm: Tensor
    mlp: Mlp | Mixture
    mlp_dtype: torch.dtype


@dataclass(frozen=True)
class Weights:
    """A whole model. If the head is tied, it is the same tensor as the embedding."""

    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Tensor

    @property
    def bytes(self) -> int:
        """The memory that the weights take, counting a shared tensor once."""
        return sum({id(x): x.numel() * x.itemsize for x in _within(self) if isinstance(x, Tensor)}.values())

    @property
    def form(self) -> str | None:
        """How the quantised matrices are kept, if there are any."""
        forms = {x.form for x in _within(self) if isinstance(x, BlockQuantized | RowQuantized)}
        return "+".join(sorted(forms)) or None


def _within(value: object) -> Iterator[object]:
    """The value, and everything nested in its fields and lists."""
    yield value
    if is_dataclass(value) or isinstance(value, list):
        for member in value if isinstance(value, list) else vars(value).values():
            yield from _within(member)
