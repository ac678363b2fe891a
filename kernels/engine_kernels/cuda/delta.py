"""The gated delta rule over a tree; `engine_kernels.reference.delta` derives the chunked form.

One launch prepares every chunk. The next scans the runs that have children, in order, and the last
scans all the leaves in parallel, each reading its parent's state in place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda import Gpu
from engine_kernels.cuda.common import Block, Pointer, Scalar, chunk_programs, dot
from engine_kernels.layout import CHUNK, MAX_FORKS, Layout

_LANES = 16  # leaves scanned in parallel


def delta_rule(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, decay: Tensor, states: Tensor, layout: Layout
) -> Tensor:
    rows, heads, dim = v.shape
    assert q.stride(0) == k.stride(0) == v.stride(0)
    shared = {"STRIDE": q.stride(0), "H": heads, "GROUP": heads // k.shape[1], "D": dim, "CHUNK": CHUNK}
    solves, scores = v.new_empty(2, rows, heads, CHUNK)
    decays = decay.new_empty(rows, heads, 2)  # the decay since the chunk's start, and until its end
    programs = chunk_programs(layout)
    _prepare[heads, programs](
        q, k, gates, decay, solves, scores, decays, layout.counts, layout.chunks, gates.stride(0),
        **shared,
    )  # fmt: skip

    out = v.new_empty(v.shape)
    scratch = states.new_empty(min(MAX_FORKS, len(layout.scans)), *states.shape[1:])
    for leaves, lanes in enumerate((1, min(programs, _LANES))):
        tiles = _tiles(v, gpu, leaves)
        _scan[heads * dim // tiles["VALUES"], lanes](
            q, k, v, solves, scores, decays, out, states, scratch, layout.counts, layout.scans, dim**-0.5,
            LEAVES=leaves, **shared, **tiles,
        )  # fmt: skip
    return out


def _tiles(v: Tensor, gpu: Gpu, leaves: int) -> dict[str, int]:
    if gpu.major >= 10:
        # On Blackwell, Triton 3.6 and 3.7 compile a data race into a loop of matmuls at 4 warps or more.
        return {"VALUES": 16, "STAGES": 1 if leaves or v.dtype == torch.float32 else 2, "num_warps": 2}
    if v.dtype == torch.float32:
        return {"VALUES": 16, "STAGES": 1, "num_warps": 8}
    if leaves:
        return {"VALUES": min(v.shape[2], 64), "STAGES": 1}
    return {"VALUES": min(v.shape[2], 32), "STAGES": 3 if gpu.hopper else 2}


@triton.jit
def _prepare(
    q: Pointer, k: Pointer, gates: Pointer, decay: Pointer, solves: Pointer, scores: Pointer, decays: Pointer,
    counts: Pointer, chunks: Pointer, gates_stride: Scalar, STRIDE: tl.constexpr,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    columns = head // GROUP * D + tl.arange(0, D)[None, :]
    rate, bias = tl.load(decay + head), tl.load(decay + H + head)
    # The inverse needs more bits than the model's dtype. Its entries are small, so fp16 serves for bf16.
    precise: tl.constexpr = tl.float16 if k.dtype.element_ty == tl.bfloat16 else tl.float32

    chunk, count = tl.program_id(1), tl.load(counts + 3)
    while chunk < count:
        rows = tl.load(chunks + chunk * 3) + tl.arange(0, CHUNK)
        valid = rows < tl.load(chunks + chunk * 3 + 1)
        b = tl.load(gates + rows * gates_stride + head, valid, 0.0).to(tl.float32)
        a = tl.load(gates + rows * gates_stride + H + head, valid, 0.0).to(tl.float32)
        key = tl.load(k + rows[:, None] * STRIDE + columns, valid[:, None], 0.0)
        query = tl.load(q + rows[:, None] * STRIDE + columns, valid[:, None], 0.0)
        beta, log_g = tl.sigmoid(b), tl.cumsum(tl.where(valid, -rate * _softplus(a + bias), 0.0), 0)
        d = tl.where(i >= j, tl.exp(log_g[:, None] - log_g[None, :]), 0.0)

        at = rows * H + head
        tl.store(decays + at * 2, tl.exp(log_g), valid)
        tl.store(decays + at * 2 + 1, tl.exp(tl.min(log_g) - log_g), valid)
        tl.store(scores + at[:, None] * CHUNK + j, dot(query, tl.trans(key)) * d, valid[:, None])

        minus_a = (dot(key, tl.trans(key)) * d * -beta[:, None]).to(precise)
        inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, minus_a, 0.0)).to(precise)
        for level in tl.static_range(1, 6):  # blocks of 2 up to CHUNK / 2
            joins = tl.where((i ^ j) >> level == 1, minus_a, 0.0).to(precise)
            inverse += dot(dot(inverse, joins).to(precise), inverse).to(precise)
        tl.store(solves + at[:, None] * CHUNK + j, inverse * beta[None, :], valid[:, None])
        chunk += tl.num_programs(1)


@triton.jit
def _softplus(x: Block) -> Block:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) loses all its digits as small vanishes; its series does not.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _scan(
    q: Pointer, k: Pointer, v: Pointer, solves: Pointer, scores: Pointer, decays: Pointer, out: Pointer,
    states: Pointer, scratch: Pointer, counts: Pointer, scans: Pointer, scale: Scalar, STRIDE: tl.constexpr,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
    LEAVES: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns VALUES rows of one head's state, which it holds transposed.
    head, part = tl.program_id(0) // (D // VALUES), tl.program_id(0) % (D // VALUES) * VALUES
    offsets = (head * D + part + tl.arange(0, VALUES)[None, :]) * D + tl.arange(0, D)[:, None]
    pointers = (
        q + head // GROUP * D, k + head // GROUP * D, v + head * D + part,
        solves + head * CHUNK, scores + head * CHUNK, decays + head * 2, out + head * D + part,
    )  # fmt: skip

    scan, last = tl.load(counts + LEAVES) + tl.program_id(1), tl.load(counts + LEAVES + 1)
    while scan < last:
        start, stop = tl.load(scans + scan * 4), tl.load(scans + scan * 4 + 1)
        state = tl.load(_slot(states, scratch, tl.load(scans + scan * 4 + 2), H * D * D) + offsets)
        # Nothing reads the state after a leaf's last chunk.
        final = start + (stop - start - 1) // CHUNK * CHUNK if LEAVES else stop
        for first in tl.range(start, final, CHUNK, num_stages=STAGES):
            state = _step(state, pointers, first, stop, scale, STRIDE, H, D, CHUNK, VALUES)
        if LEAVES:
            _step(state, pointers, final, stop, scale, STRIDE, H, D, CHUNK, VALUES)
        else:
            tl.store(_slot(states, scratch, tl.load(scans + scan * 4 + 3), H * D * D) + offsets, state)
            tl.debug_barrier()  # the next run may read it back through other threads
        scan += tl.num_programs(1)


@triton.jit
def _step(
    state: Block, pointers: tl.tuple, first: Scalar, stop: Scalar, scale: Scalar, STRIDE: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr, VALUES: tl.constexpr,
) -> Block:  # fmt: skip
    """Write one chunk's output, and return the state after it."""
    q, k, v, solves, scores, decays, out = pointers
    dtype: tl.constexpr = k.dtype.element_ty
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dims, values = tl.arange(0, D)[None, :], tl.arange(0, VALUES)[None, :]
    valid = i < stop - first
    key = tl.load(k + first * STRIDE + (i * STRIDE + dims), valid, 0.0)
    query = tl.load(q + first * STRIDE + (i * STRIDE + dims), valid, 0.0)
    value = tl.load(v + first * STRIDE + (i * STRIDE + values), valid, 0.0)
    solve = tl.load(solves + first * H * CHUNK + (i * H * CHUNK + j), valid, 0.0)
    score = tl.load(scores + first * H * CHUNK + (i * H * CHUNK + j), valid, 0.0)
    t = tl.arange(0, CHUNK)
    since_start = tl.load(decays + first * H * 2 + t * H * 2, t < stop - first, 0.0)
    until_end = tl.load(decays + first * H * 2 + t * H * 2 + 1, t < stop - first, 0.0)
    chunk_decay = tl.load(decays + (tl.minimum(first + CHUNK, stop) - 1) * H * 2)

    rounded = state.to(dtype)
    k_state, o = dot(key, rounded), dot(query, rounded)
    u = dot(solve, (value - k_state * since_start[:, None]).to(dtype))
    o = dot(score, u.to(dtype), o * since_start[:, None])
    state = dot(tl.trans(key), (u * until_end[:, None]).to(dtype), state * chunk_decay)
    tl.store(out + first * H * D + (i * H * D + values), o * scale, valid)
    return state


@triton.jit
def _slot(states: Pointer, scratch: Pointer, slot: Scalar, size: tl.constexpr) -> Pointer:
    return tl.where(slot < 0, scratch + (-1 - slot) * size, states + slot * size)
