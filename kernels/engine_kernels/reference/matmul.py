"""Linear layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.quant.block import Matrix, expand


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A stored weight [out, in], in the form that `linear` takes for inputs of this dtype."""
    return weight.to(dtype).contiguous()


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, expand(weight, x.dtype), bias)


def add_linear(residual: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Add a linear layer's output to the fp32 residual, in place."""
    return residual.add_(linear(x, weight, bias))


def swiglu(x: Tensor, weight: Matrix) -> Tensor:
    """The first half of a gated MLP; weight [2 * out, in] stacks the gate on the up projection."""
    return activate(linear(x, weight))


def activate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)
