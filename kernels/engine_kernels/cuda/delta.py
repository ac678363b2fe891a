"""The gated delta rule over a tree; `engine_kernels.reference.delta` derives the chunked form.

One launch prepares every chunk. The next scans the runs that others continue, in order, and the last
scans all the leaves side by side, each reading its parent's state in place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Block, Chip, Pointer, Scalar, chunk_programs, dot
from engine_kernels.layout import CHUNK, MAX_FORKS, Layout

_LANES = 16  # leaves scanned side by side


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    decay: Tensor,
    states: Tensor,
    layout: Layout,
    *,
    chip: Chip,
) -> Tensor:
    rows, heads, dim = v.shape
    assert q.stride(0) == k.stride(0) == v.stride(0)
    shared = {"STRIDE": q.stride(0), "H": heads, "GROUP": heads // k.shape[1], "D": dim, "CHUNK": CHUNK}
    solves, scores = v.new_empty(2, rows, heads, CHUNK)
    fades = decay.new_empty(rows, heads, 2)  # the decay since the chunk's start, and until its end
    programs = chunk_programs(layout)
    _prepare[heads, programs](
        q, k, gates, decay, solves, scores, fades, layout.counts, layout.chunks, gates.stride(0),
        **shared,
    )  # fmt: skip

    out = v.new_empty(v.shape)
    scratch = states.new_empty(min(MAX_FORKS, len(layout.scans)), *states.shape[1:])
    for leaves, lanes in enumerate((1, min(programs, _LANES))):
        tiles = _tiles(v, chip, leaves)
        _scan[heads * dim // tiles["VALUES"], lanes](
            q, k, v, solves, scores, fades, out, states, scratch, layout.counts, layout.scans, dim**-0.5,
            LEAVES=leaves, **shared, **tiles,
        )  # fmt: skip
    return out


def _tiles(v: Tensor, chip: Chip, leaves: int) -> dict[str, int]:
    if chip.major >= 10:
        # On Blackwell, Triton 3.6 and 3.7 give a recurrence of matmuls a race when it has 4 warps or more.
        return {"VALUES": 16, "STAGES": 1 if leaves or v.dtype == torch.float32 else 2, "num_warps": 2}
    if v.dtype == torch.float32:
        return {"VALUES": 16, "STAGES": 1, "num_warps": 8}
    if leaves:
        return {"VALUES": min(v.shape[2], 64), "STAGES": 1}
    return {"VALUES": min(v.shape[2], 32), "STAGES": 3 if chip.hopper else 2}


@triton.jit
def _prepare(
    q: Pointer, k: Pointer, gates: Pointer, decay: Pointer, solves: Pointer, scores: Pointer, fades: Pointer,
    counts: Pointer, chunks: Pointer, gates_stride: Scalar, STRIDE: tl.constexpr,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    columns = head // GROUP * D + tl.arange(0, D)[None, :]
    rate, bias = tl.load(decay + head), tl.load(decay + H + head)
    # The inverse needs more bits than the model's dtype. Its entries are small, so fp16 serves for bf16.
    work: tl.constexpr = tl.float16 if k.dtype.element_ty == tl.bfloat16 else tl.float32

    chunk, count = tl.program_id(1), tl.load(counts + 3)
    while chunk < count:
        rows = tl.load(chunks + chunk * 3) + tl.arange(0, CHUNK)
        real = rows < tl.load(chunks + chunk * 3 + 1)
        b = tl.load(gates + rows * gates_stride + head, real, 0.0).to(tl.float32)
        a = tl.load(gates + rows * gates_stride + H + head, real, 0.0).to(tl.float32)
        key = tl.load(k + rows[:, None] * STRIDE + columns, real[:, None], 0.0)
        query = tl.load(q + rows[:, None] * STRIDE + columns, real[:, None], 0.0)
        beta, log_g = tl.sigmoid(b), tl.cumsum(tl.where(real, -rate * _softplus(a + bias), 0.0), 0)
        d = tl.where(i >= j, tl.exp(log_g[:, None] - log_g[None, :]), 0.0)

        at = rows * H + head
        tl.store(fades + at * 2, tl.exp(log_g), real)
        tl.store(fades + at * 2 + 1, tl.exp(tl.min(log_g) - log_g), real)
        tl.store(scores + at[:, None] * CHUNK + j, dot(query, tl.trans(key)) * d, real[:, None])

        minus_a = (dot(key, tl.trans(key)) * d * -beta[:, None]).to(work)
        inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, minus_a, 0.0)).to(work)
        for level in tl.static_range(1, 6):  # blocks of 2 up to CHUNK / 2
            joins = tl.where((i ^ j) >> level == 1, minus_a, 0.0).to(work)
            inverse += dot(dot(inverse, joins).to(work), inverse).to(work)
        tl.store(solves + at[:, None] * CHUNK + j, inverse * beta[None, :], real[:, None])
        chunk += tl.num_programs(1)


@triton.jit
def _softplus(x: Block) -> Block:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) loses all its digits as small vanishes; its series does not.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _scan(
    q: Pointer, k: Pointer, v: Pointer, solves: Pointer, scores: Pointer, fades: Pointer, out: Pointer,
    states: Pointer, scratch: Pointer, counts: Pointer, scans: Pointer, scale: Scalar, STRIDE: tl.constexpr,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
    LEAVES: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns VALUES rows of one head's state, which it holds transposed.
    head, part = tl.program_id(0) // (D // VALUES), tl.program_id(0) % (D // VALUES) * VALUES
    cells = (head * D + part + tl.arange(0, VALUES)[None, :]) * D + tl.arange(0, D)[:, None]
    own = (
        q + head // GROUP * D, k + head // GROUP * D, v + head * D + part,
        solves + head * CHUNK, scores + head * CHUNK, fades + head * 2, out + head * D + part,
    )  # fmt: skip

    scan, last = tl.load(counts + LEAVES) + tl.program_id(1), tl.load(counts + LEAVES + 1)
    while scan < last:
        start, stop = tl.load(scans + scan * 4), tl.load(scans + scan * 4 + 1)
        state = tl.load(_slot(states, scratch, tl.load(scans + scan * 4 + 2), H * D * D) + cells)
        # Nothing reads the state after a leaf's last chunk.
        final = start + (stop - start - 1) // CHUNK * CHUNK if LEAVES else stop
        for first in tl.range(start, final, CHUNK, num_stages=STAGES):
            state = _step(state, own, first, stop, scale, STRIDE, H, D, CHUNK, VALUES)
        if LEAVES:
            _step(state, own, final, stop, scale, STRIDE, H, D, CHUNK, VALUES)
        else:
            tl.store(_slot(states, scratch, tl.load(scans + scan * 4 + 3), H * D * D) + cells, state)
            tl.debug_barrier()  # the next run may read it back through other threads
        scan += tl.num_programs(1)


@triton.jit
def _step(
    state: Block, own: tl.tuple, first: Scalar, stop: Scalar, scale: Scalar, STRIDE: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr, VALUES: tl.constexpr,
) -> Block:  # fmt: skip
    """Write one chunk's output, and return the state after it."""
    q, k, v, solves, scores, fades, out = own
    dtype: tl.constexpr = k.dtype.element_ty
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dims, values = tl.arange(0, D)[None, :], tl.arange(0, VALUES)[None, :]
    real = i < stop - first
    key = tl.load(k + first * STRIDE + (i * STRIDE + dims), real, 0.0)
    query = tl.load(q + first * STRIDE + (i * STRIDE + dims), real, 0.0)
    value = tl.load(v + first * STRIDE + (i * STRIDE + values), real, 0.0)
    solve = tl.load(solves + first * H * CHUNK + (i * H * CHUNK + j), real, 0.0)
    score = tl.load(scores + first * H * CHUNK + (i * H * CHUNK + j), real, 0.0)
    t = tl.arange(0, CHUNK)
    since_start = tl.load(fades + first * H * 2 + t * H * 2, t < stop - first, 0.0)
    until_end = tl.load(fades + first * H * 2 + t * H * 2 + 1, t < stop - first, 0.0)
    whole = tl.load(fades + (tl.minimum(first + CHUNK, stop) - 1) * H * 2)

    rounded = state.to(dtype)
    recalled, mixed = dot(key, rounded), dot(query, rounded)
    u = dot(solve, (value - recalled * since_start[:, None]).to(dtype))
    mixed = dot(score, u.to(dtype), mixed * since_start[:, None])
    state = dot(tl.trans(key), (u * until_end[:, None]).to(dtype), state * whole)
    tl.store(out + first * H * D + (i * H * D + values), mixed * scale, real)
    return state


@triton.jit
def _slot(states: Pointer, scratch: Pointer, slot: Scalar, size: tl.constexpr) -> Pointer:
    return tl.where(slot < 0, scratch + (-1 - slot) * size, states + slot * size)
