"""RMS normalisation, fused with the step on either side. Weights and arithmetic are fp32."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).mul_(weight)


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add update [T, hidden] to the fp32 residual in place; return the sum's norm in the update's dtype."""
    return rms_norm(residual.add_(update), weight, eps).to(update.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each head of x [T, H, D] and scale it by SiLU of gate [T, H, D]."""
    return rms_norm(x.float(), weight, eps).mul_(F.silu(gate.float())).to(x.dtype)
