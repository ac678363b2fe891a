"""From the attention projection to queries, keys and values."""

import triton
import triton.language as tl
from torch import Tensor

_HEADS = 8  # per program


@triton.jit
def _rotate(
    qkv, cos, sin, norm, q, kv, eps, stride,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, D)[None, :]
    inside, query_or_key, turns = heads < H + 2 * KV, heads < H + KV, dims < 2 * HALF
    # Rope pairs each dimension with the one half a rotated width away.
    pairs = tl.max_contiguous(tl.multiple_of(dims ^ HALF, [1, HALF]), [1, HALF])
    source = qkv + row * stride + heads * D
    raw = tl.load(source + dims, inside, 0.0).to(tl.float32)
    x, partner = raw, tl.load(source + pairs, query_or_key & turns, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x *= scale * tl.load(norm + heads * D + dims, query_or_key, 0.0)
        partner *= scale * tl.load(norm + heads * D + pairs, query_or_key & turns, 0.0)
    angle = row * HALF + dims % HALF
    x *= tl.load(cos + angle, turns, 1.0)
    x += tl.where(dims < HALF, -partner, partner) * tl.load(sin + angle, turns, 0.0)
    x = tl.where(query_or_key, x, raw)
    tl.store(q + (row * H + heads) * D + dims, x, heads < H)
    tl.store(kv + (row * 2 * KV + heads - H) * D + dims, x, inside & (heads >= H))


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, kv: Tensor) -> Tensor:
    rows, heads, dim = qkv.shape
    half = cos.shape[1]
    assert half == triton.next_power_of_2(half), "the rotated width must be a power of two"
    q = qkv.new_empty(rows, heads - kv.shape[1], dim)
    _rotate[rows, triton.cdiv(heads, _HEADS)](
        qkv, cos, sin, norm, q, kv, eps, qkv.stride(0),
        H=q.shape[1], KV=kv.shape[1] // 2, D=dim, HALF=half, BLOCK=_HEADS,
    )  # fmt: skip
    return q
