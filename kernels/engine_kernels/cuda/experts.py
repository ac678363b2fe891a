"""A mixture of experts as grouped matmuls, whose group sizes never leave the device.

A pair is a row and one of its chosen experts, numbered row * top + rank. Routing lists each expert's
pairs; each matmul program then finds its own expert and pairs from the counts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda import Gpu
from engine_kernels.cuda.block_quantized import load_tile, tile_arguments
from engine_kernels.cuda.common import Pointer, Scalar, dot, silu
from engine_kernels.operators import Experts, Stack


def add_experts(gpu: Gpu, residual: Tensor, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
    (rows, count), top = scores.shape, experts.top
    lanes = triton.next_power_of_2(count)
    counts = scores.new_zeros(lanes, dtype=torch.int32)
    members, weights = counts.new_empty(count, rows), scores.new_empty(rows, top)
    _route[(rows,)](
        scores, counts, members, weights, rows, scores.stride(0),
        E=count, LANES=lanes, TOP=top, RENORMALIZE=experts.renormalize, num_warps=1,
    )  # fmt: skip

    # A tile of twice the mean count holds most experts whole, so their weights are read once.
    tallest = 128 if gpu.hopper and x.itemsize == 2 else 64 if x.itemsize == 2 else 32
    height = min(max(triton.next_power_of_2(2 * rows * top // count), 16), tallest)
    tiles = rows * top // height + min(count, rows * top)

    def multiply(inputs: Tensor, stack: Stack, *, gated: bool) -> Tensor:
        if isinstance(stack, list):
            raise NotImplementedError("one layer's experts are stored in different forms")
        width, columns = (stack.shape[1] // 2, 64) if gated else (stack.shape[1], 128)
        out = x.new_empty(rows * top, width)
        _grouped[(tiles * triton.cdiv(width, columns),)](
            inputs, out, counts, members, weights, rows, **tile_arguments(stack),
            GATED=gated, N=width, TOP=top, LANES=lanes, HEIGHT=height, COLUMNS=columns,
            num_warps=8 if height == 128 else 4, num_stages=3 if x.itemsize == 2 else 2,
        )  # fmt: skip
        return out

    outputs = multiply(multiply(x, experts.gate_up, gated=True), experts.down, gated=False)
    # Summed in a fixed order: atomic adds would make the last bits differ from run to run.
    return residual.add_(outputs.view(rows, top, -1).sum(1, dtype=torch.float32))


@triton.jit(do_not_specialize=["rows"])
def _route(
    scores: Pointer, counts: Pointer, members: Pointer, weights: Pointer, rows: Scalar, stride: Scalar,
    E: tl.constexpr, LANES: tl.constexpr, TOP: tl.constexpr, RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    row, experts = tl.program_id(0), tl.arange(0, LANES)
    logits = tl.load(scores + row * stride + experts, experts < E, -float("inf"))
    # A CUDA graph's padding rows may hold anything, NaN too, and must still choose TOP different experts.
    left = tl.where(experts < E, tl.where(tl.abs(logits) < 1e30, logits, 0.0), -float("inf"))
    rank = tl.full([LANES], -1, tl.int32)
    for place in tl.static_range(TOP):
        best = experts == tl.argmax(left, 0)
        rank, left = tl.where(best, place, rank), tl.where(best, -float("inf"), left)
    chosen, pairs = rank >= 0, row * TOP + rank
    p = tl.exp(logits - tl.max(logits, 0))
    tl.store(weights + pairs, p / tl.sum(tl.where(chosen, p, 0.0) if RENORMALIZE else p, 0), chosen)
    slots = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(members + experts * rows + slots, pairs, chosen)


@triton.jit(do_not_specialize=["rows"])
def _grouped(
    x: Pointer, out: Pointer, counts: Pointer, members: Pointer, weights: Pointer, rows: Scalar,
    weight: Pointer, scales: Pointer, table: Pointer,
    FORM: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    GATED: tl.constexpr, N: tl.constexpr, TOP: tl.constexpr, LANES: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """If GATED, each pair's SwiGLU from its row of x. If not, its down projection times its weight."""
    tile, across = tl.program_id(0) // tl.cdiv(N, COLUMNS), tl.program_id(0) % tl.cdiv(N, COLUMNS)
    tiles = tl.cdiv(tl.load(counts + tl.arange(0, LANES)), HEIGHT)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert == LANES:
        return
    slots = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    valid = slots < tl.load(counts + expert)
    pairs = tl.load(members + expert * rows + slots, valid, 0).to(tl.int64)
    inputs = x + (pairs // TOP if GATED else pairs) * K + tl.arange(0, DEPTH)[None, :]
    columns = across * COLUMNS + tl.arange(0, COLUMNS)
    first = expert.to(tl.int64) * (2 * N if GATED else N) + tl.minimum(columns, N - 1)[:, None]

    acc, up = tl.zeros([HEIGHT, COLUMNS], tl.float32), tl.zeros([HEIGHT, COLUMNS], tl.float32)
    for k in range(0, K, DEPTH):
        a = tl.load(inputs + k)
        acc = dot(a, load_tile(weight, scales, table, first, k, FORM, K, BLOCK, DEPTH).to(a.dtype).T, acc)
        if GATED:
            up = dot(
                a, load_tile(weight, scales, table, first + N, k, FORM, K, BLOCK, DEPTH).to(a.dtype).T, up
            )
    acc = silu(acc) * up if GATED else acc * tl.load(weights + pairs)
    tl.store(out + pairs * N + columns[None, :], acc, valid & (columns < N)[None, :])
