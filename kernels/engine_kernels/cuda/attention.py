"""Tree attention, as flash attention that walks from a chunk's run up to the root."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Chip, Pointer, Scalar, chunk_programs, dot
from engine_kernels.layout import CHUNK, LONG_PAST, Layout

_MAX_SPLITS = 16


def attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout, *, chip: Chip) -> Tensor:
    rows, heads, dim = q.shape
    kv_heads, gate_stride = kv.shape[1] // 2, 0 if gate is None else gate.stride(0)
    tiles = _tiles(q, len(past) > LONG_PAST, chip)
    busy = triton.cdiv(rows * heads * 5, tiles["QUERIES"] * 4)  # programs, given that chunks are not full
    splits = min(max(chip.processors // busy, 1), _MAX_SPLITS) if len(past) > LONG_PAST else 1
    parts = q.new_empty(rows, splits, heads, dim)
    log_masses = q.new_empty(rows, splits, heads, dtype=torch.float32) if splits > 1 else None
    grid = kv_heads * triton.cdiv(CHUNK * heads // kv_heads, tiles["QUERIES"]), chunk_programs(layout), splits
    _attend[grid](
        q, kv, past, gate, parts, log_masses, layout.counts, layout.chunks, layout.ranges,
        math.log2(math.e) / math.sqrt(dim), gate_stride, H=heads, KV=kv_heads, D=dim, **tiles,
    )  # fmt: skip
    if splits == 1:
        return parts[:, 0]
    out = torch.empty_like(q)
    _merge[rows, heads](parts, log_masses, out, splits, heads, dim, _MAX_SPLITS, num_warps=1)
    return out


def _tiles(q: Tensor, long_past: bool, chip: Chip) -> dict[str, int]:
    rows, heads, dim = q.shape
    if q.dtype == torch.float32:
        tiles = 16, 16, 4, 1
    elif dim < 256:
        tiles = 64, 64, 4, 2
    elif not chip.hopper:
        tiles = 64, 32, 4, 2
    elif rows * heads <= 64 * chip.processors and not long_past:  # larger tiles would leave processors idle
        tiles = 64, 32, 4, 4
    else:
        tiles = 128, 32, 8, 4
    return dict(zip(("QUERIES", "KEYS", "num_warps", "num_stages"), tiles, strict=True))


@triton.jit
def _attend(
    q: Pointer, kv: Pointer, past: Pointer, gate: Pointer, out: Pointer, log_masses: Pointer,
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
    split = 0 if log_masses is None else tl.program_id(2)
    splits = 1 if log_masses is None else tl.num_programs(2)
    cells = tl.arange(0, KEYS)[:, None] * 2 * KV * D + dims

    chunk = tl.load(counts + 3) - 1 - tl.program_id(1)  # later chunks see more keys, so they start first
    while chunk >= 0:
        start, stop = tl.load(chunks + chunk * 3), tl.load(chunks + chunk * 3 + 1)
        run = tl.load(chunks + chunk * 3 + 2)
        if start + first // group < stop:
            rows = (start + queries // group)[:, None]
            reach = tl.minimum(stop, start + (first + QUERIES - 1) // group + 1)
            query = tl.load(q + rows * H * D + columns, rows < stop, 0.0)
            # Not quite -inf and 0, since a split may hold no key that a row can see.
            peak, mass = tl.full([QUERIES], -1e30, tl.float32), tl.full([QUERIES], 1e-30, tl.float32)
            mixed = tl.zeros([QUERIES, D], tl.float32)
            while run >= 0:
                begin, end = tl.load(ranges + run * 4), tl.load(ranges + run * 4 + 1)
                run, is_past = tl.load(ranges + run * 4 + 2), tl.load(ranges + run * 4 + 3) != 0
                end = tl.where(is_past, end, tl.minimum(end, reach))
                visible = tl.where(is_past, end, tl.minimum(end, rows + 1))
                source = tl.where(is_past, past, kv) + kv_head * D
                for at in range(begin + split * KEYS, end, splits * KEYS):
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
            place = (rows * splits + split) * H + heads
            tl.store(out + place * D + dims, result, rows < stop)
            if log_masses is not None:
                tl.store(log_masses + place, (peak + tl.log2(mass))[:, None], rows < stop)
        chunk -= tl.num_programs(1)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: Pointer, log_masses: Pointer, out: Pointer, splits: Scalar,
    H: tl.constexpr, D: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    first, each = row * splits * H + head, tl.arange(0, MAX_SPLITS)
    peak = tl.max(tl.load(log_masses + first + each * H, each < splits, -float("inf")))
    mixed, mass = tl.zeros([D], tl.float32), 0.0
    for split in range(splits):
        weight = tl.exp2(tl.load(log_masses + first + split * H) - peak)
        mixed += tl.load(parts + (first + split * H) * D + dims) * weight
        mass += weight
    tl.store(out + (row * H + head) * D + dims, mixed / mass)
