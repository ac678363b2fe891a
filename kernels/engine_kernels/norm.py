"""RMS normalisation. Weights and arithmetic are fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).mul_(weight)


def normalize(residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """The norm of the fp32 residual [T, hidden], rounded for the next matmul."""
    return rms_norm(residual, weight, eps).to(dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each head of x [T, H, D] and scale it by SiLU of gate [T, H, D]."""
    return rms_norm(x.float(), weight, eps).mul_(F.silu(gate.float())).to(x.dtype)
