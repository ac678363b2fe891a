"""RMS normalisation. Weights and arithmetic are fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def squared_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * squared_length(x).div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)


def normalize(residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """The norm of the fp32 residual [T, hidden], rounded for the next matmul."""
    return rms_norm(residual, weight, eps).to(dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each head of x [T, H, D] and scale it by SiLU of gate [T, H, D]."""
    scale = F.silu(gate.to(torch.float32, copy=True), inplace=True)
    return rms_norm(x.float(), weight, eps).mul_(scale).to(x.dtype)
