"""The gated delta rule over a tree; `engine_kernels.delta` derives the chunked form.

One launch prepares every chunk. The next scans the runs that others continue, in order, and the last
scans all the leaves side by side, each reading its parent's state in place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import chunk_programs, dot
from engine_kernels.layout import CHUNK, MAX_FORKS, Layout

_PREPARE = {"num_warps": 4}


@triton.jit
def _prepare(
    q, k, gates, decay, solves, scores, fades, counts, chunks, stride, gates_stride,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    columns = head // GROUP * D + tl.arange(0, D)[None, :]
    rate, bias = tl.load(decay + head), tl.load(decay + H + head)
    # The inverse's entries are small, so fp16 holds them with three more bits than bf16.
    work: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16

    chunk, count = tl.program_id(1), tl.load(counts + 3)
    while chunk < count:
        rows = tl.load(chunks + chunk * 3) + tl.arange(0, CHUNK)
        real = rows < tl.load(chunks + chunk * 3 + 1)
        key = tl.load(k + rows[:, None] * stride + columns, real[:, None], 0.0)
        query = tl.load(q + rows[:, None] * stride + columns, real[:, None], 0.0)
        beta = tl.sigmoid(tl.load(gates + rows * gates_stride + head, real, 0.0).to(tl.float32))
        a = tl.load(gates + rows * gates_stride + H + head, real, 0.0).to(tl.float32) + bias
        steps = tl.where(real, -rate * _softplus(a), 0.0)
        log_g = tl.cumsum(steps, 0)
        d = tl.where(i >= j, tl.exp(tl.minimum(log_g[:, None] - log_g[None, :], 0.0)), 0.0)

        at = rows * H + head
        tl.store(fades + at * 2, tl.exp(log_g), real)
        tl.store(fades + at * 2 + 1, tl.exp(tl.min(log_g) - log_g), real)
        tl.store(scores + at[:, None] * CHUNK + j, dot(query, tl.trans(key)) * d, real[:, None])

        lower = tl.where(i > j, dot(key, tl.trans(key)) * d * beta[:, None], 0.0).to(work)
        inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(work)
        for level in tl.static_range(1, 6):
            joins = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(work)
            inverse += dot(dot(inverse, joins).to(work), inverse).to(work)
        tl.store(solves + at[:, None] * CHUNK + j, inverse * beta[None, :], real[:, None])
        chunk += tl.num_programs(1)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    # log(1 + small) loses all its digits as small vanishes; its series does not.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _scan(
    q, k, v, solves, scores, fades, out, states, scratch, counts, scans, stride, scale,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
    LEAVES: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    # A program owns VALUES rows of one head's state. Everything is transposed to [values, tokens], so
    # that each matmul's result feeds the next as its left operand, straight from registers.
    head = tl.program_id(0) // (D // VALUES)
    values = tl.program_id(0) % (D // VALUES) * VALUES + tl.arange(0, VALUES)
    dims, j = tl.arange(0, D)[None, :], tl.arange(0, CHUNK)[None, :]
    cells = (head * D + values[:, None]) * D + dims
    dtype: tl.constexpr = k.dtype.element_ty

    scan, last = tl.load(counts + LEAVES) + tl.program_id(1), tl.load(counts + LEAVES + 1)
    while scan < last:
        start, stop = tl.load(scans + scan * 4), tl.load(scans + scan * 4 + 1)
        state = tl.load(_slot(states, scratch, tl.load(scans + scan * 4 + 2), H * D * D) + cells)
        for first in tl.range(start, stop, CHUNK, num_stages=STAGES):
            rows = first + tl.arange(0, CHUNK)
            real, at = rows < stop, rows * H + head
            keys = rows[:, None] * stride + head // GROUP * D + dims
            key, query = tl.load(k + keys, real[:, None], 0.0), tl.load(q + keys, real[:, None], 0.0)
            value = tl.load(v + rows[None, :] * stride + head * D + values[:, None], real[None, :], 0.0)
            solve = tl.load(solves + at[:, None] * CHUNK + j, real[:, None], 0.0)
            score = tl.load(scores + at[:, None] * CHUNK + j, real[:, None], 0.0)
            since_start = tl.load(fades + at * 2, real, 0.0)[None, :]
            until_end = tl.load(fades + at * 2 + 1, real, 0.0)[None, :]
            whole = tl.load(fades + ((tl.minimum(first + CHUNK, stop) - 1) * H + head) * 2)

            rounded = state.to(dtype)
            error = value - dot(rounded, tl.trans(key)) * since_start
            mixed = dot(rounded, tl.trans(query)) * since_start
            u = dot(error.to(dtype), tl.trans(solve))
            mixed = dot(u.to(dtype), tl.trans(score), mixed)
            state = dot((u * until_end).to(dtype), key, state * whole)
            tl.store(out + at[None, :] * D + values[:, None], mixed * scale, real[None, :])
        if not LEAVES:
            tl.store(_slot(states, scratch, tl.load(scans + scan * 4 + 3), H * D * D) + cells, state)
            tl.debug_barrier()  # the next run may read it back through other threads
        scan += tl.num_programs(1)


@triton.jit
def _slot(states, scratch, slot, size):
    return tl.where(slot < 0, scratch + (-1 - slot) * size, states + slot * size)


def _tiles(dim: int, dtype: torch.dtype, roomy: bool, leaves: int) -> dict[str, int]:
    if dtype == torch.float32:
        return {"VALUES": 16, "STAGES": 1, "num_warps": 8}
    return {"VALUES": min(dim, 64), "STAGES": 3 if roomy and not leaves else 1, "num_warps": 4}


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    decay: Tensor,
    states: Tensor,
    layout: Layout,
    *,
    roomy: bool,
) -> Tensor:
    rows, heads, dim = v.shape
    assert q.stride(0) == k.stride(0) == v.stride(0)
    shape = {"H": heads, "GROUP": heads // k.shape[1], "D": dim, "CHUNK": CHUNK}
    solves, scores = v.new_empty(2, rows, heads, CHUNK)
    fades = decay.new_empty(rows, heads, 2)  # the decay since the chunk's start, and until its end
    programs = chunk_programs(layout)
    _prepare[heads, programs](
        q, k, gates, decay, solves, scores, fades, layout.counts, layout.chunks, q.stride(0), gates.stride(0),
        **shape, **_PREPARE,
    )  # fmt: skip

    out = v.new_empty(v.shape)
    scratch = states.new_empty(min(MAX_FORKS, len(layout.scans)), *states.shape[1:])
    for leaves, lanes in enumerate((1, min(programs, 16))):
        tiles = _tiles(dim, v.dtype, roomy, leaves)
        _scan[heads * dim // tiles["VALUES"], lanes](
            q, k, v, solves, scores, fades, out, states, scratch, layout.counts, layout.scans,
            q.stride(0), dim**-0.5, LEAVES=leaves, **shape, **tiles,
        )  # fmt: skip
    return out
