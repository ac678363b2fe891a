"""The rope, and tree attention as flash attention that walks from a chunk's run up to the root.

As in flash attention, m_i is a row's running maximum, l_i its sum of exponentials, and alpha rescales l_i
and the accumulator when m_i grows. When few rows read a long past, the keys are split among programs as in
flash decoding, and the splits are merged by their log-sum-exp (lse). Logarithms are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda import Gpu
from engine_kernels.cuda.common import Pointer, Scalar, chunk_programs, dot
from engine_kernels.layout import CHUNK, LONG_PAST, Layout

_MAX_SPLITS = 16
_ROPE_HEADS = 8  # per program


def apply_rope(qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, kv: Tensor) -> Tensor:
    rows, heads, dim = qkv.shape
    half = cos.shape[1]
    assert half == triton.next_power_of_2(half), "the rotated width must be a power of two"
    q = qkv.new_empty(rows, heads - kv.shape[1], dim)
    _apply_rope[rows, triton.cdiv(heads, _ROPE_HEADS)](
        qkv, cos, sin, norm, q, kv, eps, qkv.stride(0),
        H=q.shape[1], KV=kv.shape[1] // 2, D=dim, HALF=half, HEADS=_ROPE_HEADS,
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


def attend(gpu: Gpu, q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    rows, heads, dim = q.shape
    kv_heads, gate_stride = kv.shape[1] // 2, 0 if gate is None else gate.stride(0)
    tiles = _tiles(q, len(past) > LONG_PAST, gpu)
    busy = triton.cdiv(rows * heads * 5, tiles["QUERIES"] * 4)  # programs, if chunks are 4/5 full
    splits = min(max(gpu.sms // busy, 1), _MAX_SPLITS) if len(past) > LONG_PAST else 1
    partials = q.new_empty(rows, splits, heads, dim)
    lse = q.new_empty(rows, splits, heads, dtype=torch.float32) if splits > 1 else None
    grid = kv_heads * triton.cdiv(CHUNK * heads // kv_heads, tiles["QUERIES"]), chunk_programs(layout), splits
    _attend[grid](
        q, kv, past, gate, partials, lse, layout.counts, layout.chunks, layout.ranges,
        math.log2(math.e) / math.sqrt(dim), gate_stride, H=heads, KV=kv_heads, D=dim, **tiles,
    )  # fmt: skip
    if splits == 1:
        return partials[:, 0]
    out = torch.empty_like(q)
    _merge[rows, heads](partials, lse, out, splits, heads, dim, _MAX_SPLITS, num_warps=1)
    return out


def _tiles(q: Tensor, long_past: bool, gpu: Gpu) -> dict[str, int]:
    rows, heads, dim = q.shape
    if q.dtype == torch.float32:
        tiles = 16, 16, 4, 1
    elif dim < 256:
        tiles = 64, 64, 4, 2
    elif not gpu.hopper:
        tiles = 64, 32, 4, 2
    elif rows * heads <= 64 * gpu.sms and not long_past:  # larger tiles would leave SMs idle
        tiles = 64, 32, 4, 4
    else:
        tiles = 128, 32, 8, 4
    return dict(zip(("QUERIES", "KEYS", "num_warps", "num_stages"), tiles, strict=True))


@triton.jit
def _attend(
    q: Pointer, kv: Pointer, past: Pointer, gate: Pointer, out: Pointer, lse: Pointer,
    counts: Pointer, chunks: Pointer, ranges: Pointer, scale: Scalar, gate_stride: Scalar,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # A chunk's queries are its tokens times the heads that share one key head; a program takes QUERIES.
    group: tl.constexpr = H // KV
    kv_head, first = tl.program_id(0) % KV, tl.program_id(0) // KV * QUERIES
    queries, dims = first + tl.arange(0, QUERIES), tl.arange(0, D)[None, :]
    heads = (kv_head * group + queries % group)[:, None]
    columns = heads * D + dims
    # Splits take the blocks of keys in turn.
    split = 0 if lse is None else tl.program_id(2)
    splits = 1 if lse is None else tl.num_programs(2)
    offsets = tl.arange(0, KEYS)[:, None] * 2 * KV * D + dims

    chunk = tl.load(counts + 3) - 1 - tl.program_id(1)  # later chunks see more keys, so they start first
    while chunk >= 0:
        start, stop = tl.load(chunks + chunk * 3), tl.load(chunks + chunk * 3 + 1)
        run = tl.load(chunks + chunk * 3 + 2)
        if start + first // group < stop:
            rows = (start + queries // group)[:, None]
            causal_end = tl.minimum(stop, start + (first + QUERIES - 1) // group + 1)
            query = tl.load(q + rows * H * D + columns, rows < stop, 0.0)
            # These start just short of -inf and 0, since a split may hold no key that a row can see.
            m_i, l_i = tl.full([QUERIES], -1e30, tl.float32), tl.full([QUERIES], 1e-30, tl.float32)
            acc = tl.zeros([QUERIES, D], tl.float32)
            while run >= 0:
                begin, end = tl.load(ranges + run * 4), tl.load(ranges + run * 4 + 1)
                run, is_past = tl.load(ranges + run * 4 + 2), tl.load(ranges + run * 4 + 3) != 0
                end = tl.where(is_past, end, tl.minimum(end, causal_end))
                visible = tl.where(is_past, end, tl.minimum(end, rows + 1))
                source = tl.where(is_past, past, kv) + kv_head * D
                for at in range(begin + split * KEYS, end, splits * KEYS):
                    keys = at + tl.arange(0, KEYS)
                    block = source + tl.cast(at, tl.int64) * 2 * KV * D + offsets
                    scores = dot(query, tl.trans(tl.load(block, keys[:, None] < end, 0.0)))
                    scores = tl.where(keys[None, :] < visible, scores * scale, -float("inf"))
                    m_new = tl.maximum(m_i, tl.max(scores, 1))
                    alpha, p = tl.exp2(m_i - m_new), tl.exp2(scores - m_new[:, None])
                    m_i, l_i = m_new, l_i * alpha + tl.sum(p, 1)
                    values = tl.load(block + KV * D, keys[:, None] < end, 0.0)
                    acc = dot(p.to(values.dtype), values, acc * alpha[:, None])
            result = (acc * (1 / l_i)[:, None]).to(query.dtype)
            if gate is not None:
                result *= tl.sigmoid(tl.load(gate + rows * gate_stride + columns, rows < stop).to(tl.float32))
            at_out = (rows * splits + split) * H + heads
            tl.store(out + at_out * D + dims, result, rows < stop)
            if lse is not None:
                tl.store(lse + at_out, (m_i + tl.log2(l_i))[:, None], rows < stop)
        chunk -= tl.num_programs(1)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: Pointer, lse: Pointer, out: Pointer, splits: Scalar,
    H: tl.constexpr, D: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    first, each = row * splits * H + head, tl.arange(0, MAX_SPLITS)
    m_i = tl.max(tl.load(lse + first + each * H, each < splits, -float("inf")))
    acc, l_i = tl.zeros([D], tl.float32), 0.0
    for split in range(splits):
        weight = tl.exp2(tl.load(lse + first + split * H) - m_i)
        acc += tl.load(partials + (first + split * H) * D + dims) * weight
        l_i += weight
    tl.store(out + (row * H + head) * D + dims, acc / l_i)
