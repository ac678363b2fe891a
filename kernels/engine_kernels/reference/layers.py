"""Linear layers and RMS norms. A norm's weights and arithmetic are fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.operators import LinearOp
from engine_kernels.quant.block import Matrix, expand


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).contiguous()


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, expand(weight, x.dtype), bias)


def add_linear(
    residual: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, linear: LinearOp = linear
) -> Tensor:
    return residual.add_(linear(x, weight, bias))


def swiglu(x: Tensor, weight: Matrix, *, linear: LinearOp = linear) -> Tensor:
    return silu_and_mul(linear(x, weight))


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def squared_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMS norm over the last dimension, in fp32."""
    return (x * squared_length(x).div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)


def normalize(residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return rms_norm(residual, weight, eps).to(dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    scale = F.silu(gate.to(torch.float32, copy=True), inplace=True)
    return rms_norm(x.float(), weight, eps).mul_(scale).to(x.dtype)
