"""The QK norm and the rope, fused with the split into queries, keys and values."""

import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Pointer, Scalar

_HEADS = 8  # per program


def apply_rope(qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, kv: Tensor) -> Tensor:
    rows, heads, dim = qkv.shape
    half = cos.shape[1]
    assert half == triton.next_power_of_2(half), "the rotated width must be a power of two"
    q = qkv.new_empty(rows, heads - kv.shape[1], dim)
    _apply_rope[rows, triton.cdiv(heads, _HEADS)](
        qkv, cos, sin, norm, q, kv, eps, qkv.stride(0),
        H=q.shape[1], KV=kv.shape[1] // 2, D=dim, HALF=half, HEADS=_HEADS,
    )  # fmt: skip
    return q


@triton.jit
def _apply_rope(
    qkv: Pointer, cos: Pointer, sin: Pointer, norm: Pointer, q: Pointer, kv: Pointer,
    eps: Scalar, stride: Scalar, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr,
    HALF: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dims = tl.arange(0, D)[None, :]
    inside, query_or_key, rotary = heads < H + 2 * KV, heads < H + KV, dims < 2 * HALF
    # Rope pairs each dimension with the one half a rotated width away.
    pairs = tl.max_contiguous(tl.multiple_of(dims ^ HALF, [1, HALF]), [1, HALF])
    source, angle = qkv + row * stride + heads * D, row * HALF + dims % HALF
    raw = tl.load(source + dims, inside, 0.0).to(tl.float32)
    x, partner = raw, tl.load(source + pairs, query_or_key & rotary, 0.0).to(tl.float32)
    cosine, sine = tl.load(cos + angle, rotary, 1.0), tl.load(sin + angle, rotary, 0.0)
    if norm is not None:
        x *= tl.load(norm + heads * D + dims, query_or_key, 0.0)
        partner *= tl.load(norm + heads * D + pairs, query_or_key & rotary, 0.0)
    x = x * cosine + tl.where(dims < HALF, -partner, partner) * sine
    if norm is not None:
        x *= tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / D + eps)
    x = tl.where(query_or_key, x, raw)
    tl.store(q + (row * H + heads) * D + dims, x, heads < H)
    tl.store(kv + (row * 2 * KV + heads - H) * D + dims, x, inside & (heads >= H))
