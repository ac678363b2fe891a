"""The short causal convolution: a window that slides down a chunk, starting from the chunk's history."""

import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Pointer, Scalar, chunk_programs, silu
from engine_kernels.layout import CHUNK, TAIL, Layout
from engine_kernels.reference.convolution import L2_EPS

_TILES = {"ROWS": 8, "HEADS": 4}


def convolve(x: Tensor, weight: Tensor, tails: Tensor, unit_heads: int, layout: Layout) -> Tensor:
    _, heads, dim = x.shape
    out = x.new_empty(x.shape)
    grid = triton.cdiv(heads, _TILES["HEADS"]), CHUNK // _TILES["ROWS"], chunk_programs(layout)
    _convolve[grid](
        x, weight, tails, out, layout.history, layout.keep, layout.counts, layout.chunks, x.stride(0), L2_EPS,
        H=heads, D=dim, UNIT_HEADS=unit_heads, TAIL=TAIL, **_TILES,
    )  # fmt: skip
    return out


@triton.jit
def _convolve(
    x: Pointer, weight: Pointer, tails: Pointer, out: Pointer, history: Pointer, keep: Pointer,
    counts: Pointer, chunks: Pointer, stride: Scalar, eps: Scalar,
    H: tl.constexpr, D: tl.constexpr, UNIT_HEADS: tl.constexpr, TAIL: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    width: tl.constexpr = H * D
    heads = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    columns, inside = heads * D + tl.arange(0, D)[None, :], heads < H
    chunk, count = tl.program_id(2), tl.load(counts + 3)
    while chunk < count:
        start = tl.load(chunks + chunk * 3) + tl.program_id(1) * ROWS
        stop = tl.minimum(start + ROWS, tl.load(chunks + chunk * 3 + 1))
        if start < stop:
            # Every load is issued before any arithmetic, so that their latencies overlap.
            taps: tl.tuple = ()
            window: tl.tuple = ()
            for age in tl.static_range(TAIL + 1):
                taps += (tl.load(weight + age * width + columns, inside),)
            for age in tl.static_range(TAIL - 1, -1, -1):
                earlier = _row(x, stride, tails, width, tl.load(history + start * TAIL + age))
                window += (tl.load(earlier + columns, inside),)
            for i in tl.static_range(ROWS):
                window += (
                    tl.load(x + (start + i) * stride + columns, heads < tl.where(start + i < stop, H, 0)),
                )
            slot = tl.load(keep + stop - 1)

            for i in tl.static_range(ROWS):
                y = window[TAIL + i] * taps[0]
                for age in tl.static_range(1, TAIL + 1):
                    y += window[TAIL + i - age] * taps[age]
                y = silu(y)
                if tl.program_id(0) * HEADS < UNIT_HEADS:
                    y *= tl.where(heads < UNIT_HEADS, tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + eps), 1.0)
                tl.store(out + (start + i) * width + columns, y, heads < tl.where(start + i < stop, H, 0))
            if slot > 0:
                for age in tl.static_range(TAIL):
                    row = stop - 1 if age == 0 else tl.load(history + (stop - 1) * TAIL + age - 1)
                    kept = tl.load(_row(x, stride, tails, width, row) + columns, inside)
                    tl.store(tails + (slot * TAIL + age) * width + columns, kept, inside)
        chunk += tl.num_programs(2)


@triton.jit
def _row(x: Pointer, stride: Scalar, tails: Pointer, width: tl.constexpr, row: Scalar) -> Pointer:
    """The start of the row that an entry of the layout's history names."""
    return tl.where(row < 0, tails + (-1 - row) * width, x + row * stride)
