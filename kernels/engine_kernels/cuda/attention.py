"""Tree attention, as flash attention that walks from a chunk's run up to the root."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Chip, Pointer, Scalar, chunk_programs, dot
from engine_kernels.layout import CHUNK, Layout


def attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout, *, chip: Chip) -> Tensor:
    _, heads, dim = q.shape
    kv_heads = kv.shape[1] // 2
    out = torch.empty_like(q)
    tiles = _tiles(q, chip)
    grid = kv_heads * triton.cdiv(CHUNK * heads // kv_heads, tiles["QUERIES"]), chunk_programs(layout)
    _attend[grid](
        q, kv, past, gate, out, layout.counts, layout.chunks, layout.ranges,
        math.log2(math.e) / math.sqrt(dim), 0 if gate is None else gate.stride(0),
        H=heads, KV=kv_heads, D=dim, **tiles,
    )  # fmt: skip
    return out


def _tiles(q: Tensor, chip: Chip) -> dict[str, int]:
    rows, heads, dim = q.shape
    if q.dtype == torch.float32:
        tiles = 16, 16, 4, 1
    elif dim < 256:
        tiles = 64, 64, 4, 2
    elif not chip.hopper:
        tiles = 64, 32, 4, 2
    elif rows * heads <= 64 * chip.processors:  # larger tiles would leave processors idle
        tiles = 64, 32, 4, 4
    else:
        tiles = 128, 32, 8, 4
    return dict(zip(("QUERIES", "KEYS", "num_warps", "num_stages"), tiles, strict=True))


@triton.jit
def _attend(
    q: Pointer, kv: Pointer, past: Pointer, gate: Pointer, out: Pointer,
    counts: Pointer, chunks: Pointer, ranges: Pointer, scale: Scalar, gate_stride: Scalar,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # A chunk's queries are its tokens times the heads that share one key head; a program takes QUERIES.
    group: tl.constexpr = H // KV
    kv_head, first = tl.program_id(0) % KV, tl.program_id(0) // KV * QUERIES
    queries, dims = first + tl.arange(0, QUERIES), tl.arange(0, D)[None, :]
    columns = (kv_head * group + queries % group)[:, None] * D + dims
    cells = tl.arange(0, KEYS)[:, None] * 2 * KV * D + dims

    chunk = tl.load(counts + 3) - 1 - tl.program_id(1)  # later chunks see more keys, so they start first
    while chunk >= 0:
        start, stop = tl.load(chunks + chunk * 3), tl.load(chunks + chunk * 3 + 1)
        run = tl.load(chunks + chunk * 3 + 2)
        if start + first // group < stop:
            rows = (start + queries // group)[:, None]
            reach = tl.minimum(stop, start + (first + QUERIES - 1) // group + 1)
            query = tl.load(q + rows * H * D + columns, rows < stop, 0.0)
            peak, mass = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
            mixed = tl.zeros([QUERIES, D], tl.float32)
            while run >= 0:
                begin, end = tl.load(ranges + run * 4), tl.load(ranges + run * 4 + 1)
                run, is_past = tl.load(ranges + run * 4 + 2), tl.load(ranges + run * 4 + 3) != 0
                end = tl.where(is_past, end, tl.minimum(end, reach))
                visible = tl.where(is_past, end, tl.minimum(end, rows + 1))
                source = tl.where(is_past, past, kv) + kv_head * D
                for at in range(begin, end, KEYS):
                    keys = at + tl.arange(0, KEYS)
                    block = source + tl.cast(at, tl.int64) * 2 * KV * D + cells
                    scores = dot(query, tl.trans(tl.load(block, keys[:, None] < end, 0.0)))
                    scores = tl.where(keys[None, :] < visible, scores * scale, -float("inf"))
                    higher = tl.maximum(peak, tl.max(scores, 1))
                    fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
                    peak, mass = higher, mass * fade + tl.sum(weights, 1)
                    values = tl.load(block + KV * D, keys[:, None] < end, 0.0)
                    mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
            result = (mixed * (1 / mass)[:, None]).to(query.dtype)
            if gate is not None:
                result *= tl.sigmoid(tl.load(gate + rows * gate_stride + columns, rows < stop).to(tl.float32))
            tl.store(out + rows * H * D + columns, result, rows < stop)
        chunk -= tl.num_programs(1)
