"""Tree attention, as flash attention that walks from a chunk's run up to the root."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import chunk_programs, dot
from engine_kernels.layout import CHUNK, Layout


@triton.jit
def _attend(
    q, kv, past, gate, out, counts, chunks, ranges, scale, gate_stride,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # A chunk's queries are its tokens times the heads that share one key head; a program takes QUERIES.
    group: tl.constexpr = H // KV
    kv_head = tl.program_id(0) % KV
    first = tl.program_id(0) // KV * QUERIES
    queries = first + tl.arange(0, QUERIES)
    dims = tl.arange(0, D)[None, :]
    columns = (kv_head * group + queries % group)[:, None] * D + dims

    chunk = tl.load(counts + 3) - 1 - tl.program_id(1)  # later chunks see more keys, so they start first
    while chunk >= 0:
        start, stop, run = (
            tl.load(chunks + chunk * 3),
            tl.load(chunks + chunk * 3 + 1),
            tl.load(chunks + chunk * 3 + 2),
        )
        if start + first // group < stop:
            rows = (start + queries // group)[:, None]
            query = tl.load(q + rows * H * D + columns, rows < stop, 0.0)
            peak = tl.full([QUERIES], -float("inf"), tl.float32)
            mass = tl.zeros([QUERIES], tl.float32)
            mixed = tl.zeros([QUERIES, D], tl.float32)
            reach = tl.minimum(stop, start + (first + QUERIES - 1) // group + 1)
            while run >= 0:
                begin, end = tl.load(ranges + run * 4), tl.load(ranges + run * 4 + 1)
                is_past = tl.load(ranges + run * 4 + 3) != 0
                end = tl.where(is_past, end, tl.minimum(end, reach))
                visible = tl.where(is_past, end, tl.minimum(end, rows + 1))
                source = tl.where(is_past, past, kv) + kv_head * D
                for at in range(begin, end, KEYS):
                    keys = at + tl.arange(0, KEYS)
                    block = (
                        source
                        + tl.cast(at, tl.int64) * 2 * KV * D
                        + (tl.arange(0, KEYS)[:, None] * 2 * KV * D + dims)
                    )
                    scores = dot(query, tl.trans(tl.load(block, keys[:, None] < end, 0.0)))
                    scores = tl.where(keys[None, :] < visible, scores * scale, -float("inf"))
                    higher = tl.maximum(peak, tl.max(scores, 1))
                    fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
                    peak, mass = higher, mass * fade + tl.sum(weights, 1)
                    values = tl.load(block + KV * D, keys[:, None] < end, 0.0)
                    mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
                run = tl.load(ranges + run * 4 + 2)
            mixed *= (1 / mass)[:, None]
            if gate is not None:
                mixed *= tl.sigmoid(tl.load(gate + rows * gate_stride + columns, rows < stop).to(tl.float32))
            tl.store(out + rows * H * D + columns, mixed, rows < stop)
        chunk -= tl.num_programs(1)


def _tiles(dim: int, dtype: torch.dtype, roomy: bool) -> dict[str, int]:
    if dtype == torch.float32:
        return {"QUERIES": 16, "KEYS": 16, "num_warps": 4, "num_stages": 1}
    if roomy:
        return {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 2}
    return {"QUERIES": 64, "KEYS": 64 if dim < 256 else 32, "num_warps": 4, "num_stages": 2}


def attend(
    q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout, *, roomy: bool
) -> Tensor:
    _, heads, dim = q.shape
    kv_heads = kv.shape[1] // 2
    out = torch.empty_like(q)
    tiles = _tiles(dim, q.dtype, roomy)
    grid = kv_heads * triton.cdiv(CHUNK * heads // kv_heads, tiles["QUERIES"]), chunk_programs(layout)
    _attend[grid](
        q, kv, past, gate, out, layout.counts, layout.chunks, layout.ranges,
        math.log2(math.e) / math.sqrt(dim), 0 if gate is None else gate.stride(0),
        H=heads, KV=kv_heads, D=dim, **tiles,
    )  # fmt: skip
    return out
