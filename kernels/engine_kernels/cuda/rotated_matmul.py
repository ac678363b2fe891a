"""The matmul of int8 or fp8 codes, fused with the step after it.

On Hopper each processor keeps one program, which moves its tiles through descriptors. Other chips use
pointers: without hardware for descriptors, Triton would load a byte at a time.

Hopper sums fp8 products in about 14 bits. A second, exact total would halve the tile, to remove an error
that is small beside the codes' own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_kernels.cuda.common import Block, Chip, Pointer, Scalar, banded, silu
from engine_kernels.quant.row import RowQuantized

_DEPTH = 128
_ALIGNED = 16  # a descriptor's rows start at multiples of this many bytes
# Rows and columns of a tile, and the stages that fit in shared memory.
_HOPPER_TILES = {(128, 256): 4, (128, 128): 5, (64, 128): 6, (64, 64): 8}
_OTHER_TILES = {(128, 128): 3, (64, 128): 3, (64, 64): 4}


def multiply(x: RowQuantized, weight: RowQuantized, out: Tensor | torch.dtype, *, chip: Chip) -> Tensor:
    if isinstance(out, Tensor):
        return _launch("add", x, weight, out, chip)
    return _launch("store", x, weight, _room(x, len(weight.codes), out), chip)


def swiglu(x: RowQuantized, weight: RowQuantized, dtype: torch.dtype, *, chip: Chip) -> Tensor:
    return _launch("swiglu", x, weight, _room(x, len(weight.codes) // 2, dtype), chip)


def _room(x: RowQuantized, width: int, dtype: torch.dtype) -> Tensor:
    return x.codes.new_empty(len(x.codes), width + -width % _ALIGNED, dtype=dtype)[:, :width]


def _launch(step: str, x: RowQuantized, weight: RowQuantized, out: Tensor, chip: Chip) -> Tensor:
    (rows, width), depth, parts = out.shape, x.codes.shape[1], 2 if step == "swiglu" else 1

    def count(tile: tuple[int, int]) -> int:
        return triton.cdiv(rows, tile[0]) * triton.cdiv(width, tile[1] // parts)

    def loads(tile: tuple[int, int]) -> int:
        """Of the busiest processor. In 8 bits they take longer than the arithmetic."""
        return triton.cdiv(count(tile), chip.processors) * sum(tile)

    def operand(tensor: Tensor, *block: int) -> TensorDescriptor | Tensor:
        return TensorDescriptor.from_tensor(tensor, list(block)) if chip.hopper else tensor

    tiles = _HOPPER_TILES if chip.hopper else _OTHER_TILES
    height, columns = tile = min(tiles, key=loads)
    _multiply[(min(count(tile), chip.processors) if chip.hopper else count(tile),)](
        operand(x.codes, height, _DEPTH),
        operand(weight.codes.view(parts, width, depth), parts, columns // parts, _DEPTH),
        out if step == "add" else operand(out, height, columns // 2),
        x.scales, weight.scales, rows, STEP=step, HOPPER=chip.hopper, WIDTH=width, STRIDE=out.stride(0),
        K=depth, HEIGHT=height, HALF=columns // 2, DEPTH=_DEPTH,
        num_warps=height // 16, num_stages=tiles[tile] - (chip.hopper and out.itemsize == 4),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor_descriptor | Pointer, weight: tl.tensor_descriptor | Pointer,
    out: tl.tensor_descriptor | Pointer, x_scales: Pointer, weight_scales: Pointer, rows: Scalar,
    STEP: tl.constexpr, HOPPER: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, K: tl.constexpr,
    HEIGHT: tl.constexpr, HALF: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's halves are a gate and its up projection, or else neighbours, which leave one at a time."""
    COLUMNS: tl.constexpr = HALF if STEP == "swiglu" else 2 * HALF
    CODE: tl.constexpr = x.dtype if HOPPER else x.dtype.element_ty
    down, across, within = tl.cdiv(rows, HEIGHT), tl.cdiv(WIDTH, COLUMNS), tl.arange(0, 2 * HALF)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=HOPPER):
        row, column = banded(tile, down, across, HEIGHT, COLUMNS)
        own = tl.minimum(row + tl.arange(0, HEIGHT), rows - 1)
        theirs = tl.minimum(column + within % COLUMNS, WIDTH - 1) + within // COLUMNS * WIDTH
        total = tl.zeros([HEIGHT, 2 * HALF], tl.int32 if CODE.is_int() else tl.float32)
        for k in range(0, K, DEPTH):
            if HOPPER:
                a, b = x.load([row, k]), weight.load([0, column, k]).reshape(2 * HALF, DEPTH)
            else:
                a, b = _load(x, own, k, K, DEPTH), _load(weight, theirs, k, K, DEPTH)
            total = tl.dot(a, b.T, total, out_dtype=total.dtype)
        product = total.to(tl.float32) * tl.load(x_scales + own)[:, None]
        left, right = product.reshape(HEIGHT, 2, HALF).permute(0, 2, 1).split()
        left = _scaled(left, weight_scales, column, WIDTH)
        if STEP == "swiglu":
            gated = silu(left) * _scaled(right, weight_scales + WIDTH, column, WIDTH)
            _deliver(gated, out, row, column, rows, STEP, HOPPER, WIDTH, STRIDE)
        else:
            _deliver(left, out, row, column, rows, STEP, HOPPER, WIDTH, STRIDE)
            right = _scaled(right, weight_scales, column + HALF, WIDTH)
            _deliver(right, out, row, column + HALF, rows, STEP, HOPPER, WIDTH, STRIDE)


@triton.jit
def _load(codes: Pointer, rows: Block, k: Scalar, K: tl.constexpr, DEPTH: tl.constexpr) -> Block:
    depths = k + tl.arange(0, DEPTH)[None, :]
    return tl.load(codes + rows.to(tl.int64)[:, None] * K + depths, depths < K, 0.0)


@triton.jit
def _scaled(half: Block, scales: Pointer, column: Scalar, WIDTH: tl.constexpr) -> Block:
    columns = column + tl.arange(0, half.shape[1])
    return half * tl.load(scales + columns, columns < WIDTH, 0.0)[None, :]


@triton.jit
def _deliver(
    half: Block, out: tl.tensor_descriptor | Pointer, row: Scalar, column: Scalar, rows: Scalar,
    STEP: tl.constexpr, HOPPER: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    own, columns = row + tl.arange(0, half.shape[0])[:, None], column + tl.arange(0, half.shape[1])[None, :]
    at, inside = own.to(tl.int64) * STRIDE + columns, (own < rows) & (columns < WIDTH)
    if STEP == "add":
        # No two programs meet. Unlike a load and a store, this does not wait for memory.
        tl.atomic_add(out + at, half, inside, sem="relaxed")
    elif HOPPER:
        out.store([row, column], half.to(out.dtype))
    else:
        tl.store(out + at, half, inside)
