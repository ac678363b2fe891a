"""From the attention projection to queries, keys and values."""

import torch
from torch import Tensor

from engine_kernels.reference.norm import rms_norm


def apply_rope(qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, kv: Tensor) -> Tensor:
    """Normalise and rotate the query and key heads; write keys and values to kv, and return the queries.

    qkv: [T, H + 2 * Hkv, D]
    cos, sin: fp32 [T, R / 2], for the first R of the D dimensions
    norm: fp32 [H + Hkv, D], for models that normalise each head
    kv: [T, 2 * Hkv, D], keys first
    """
    kv_heads, half = kv.shape[1] // 2, cos.shape[1]
    x = qkv[:, :-kv_heads].to(torch.float32, copy=True)
    if norm is not None:
        x = rms_norm(x, norm, eps)
    low, high, cos, sin = x[..., :half], x[..., half : 2 * half], cos[:, None], sin[:, None]
    carried = low * sin
    low.mul_(cos).addcmul_(high, sin, value=-1)
    high.mul_(cos).add_(carried)
    kv[:, :kv_heads] = x[:, -kv_heads:]
    kv[:, kv_heads:] = qkv[:, -kv_heads:]
    return x[:, :-kv_heads].to(qkv.dtype)
