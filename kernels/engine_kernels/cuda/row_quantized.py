"""W8A8 in int8 or fp8. One kernel normalises, rotates and quantises a row; the matmul fuses its epilogue.

On Hopper the matmul is persistent, with one program per SM, and moves its tiles through TMA descriptors.
Other GPUs use pointers: without TMA, Triton would load a descriptor's tile a byte at a time.

Hopper sums fp8 products in about 14 bits. A second, exact accumulator would halve the tile, to remove an
error that is small beside the codes' own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_kernels import Kernels
from engine_kernels.cuda import Gpu
from engine_kernels.cuda.common import Block, Pointer, Scalar, dot, grouped_tile, silu
from engine_kernels.operators import bind
from engine_kernels.quant.row import MAX_CODE, MIN_SCALE, RowQuantized, with_w8a8

_DEPTH = 128
_ALIGNED = 16  # a descriptor's rows start at multiples of this many bytes
# Rows and columns of a tile, and the stages that fit in shared memory.
_HOPPER_TILES = {(128, 256): 4, (128, 128): 5, (64, 128): 6, (64, 64): 8}
_OTHER_TILES = {(128, 128): 3, (64, 128): 3, (64, 64): 4}


def with_triton_w8a8(kernels: Kernels, dtype: torch.dtype, gpu: Gpu) -> Kernels:
    """The same table with W8A8 linear layers."""
    return with_w8a8(
        kernels,
        dtype,
        rotation_dtype=dtype if dtype == torch.bfloat16 else torch.float32,  # a sum could overflow float16
        quantize=quantize,
        multiply=bind(multiply, gpu),
        fused_swiglu=bind(swiglu, gpu),
    )


def quantize(x: Tensor, norm: Tensor | None, eps: float, hadamard: Tensor, code: torch.dtype) -> RowQuantized:
    rows, width = x.shape
    codes, scales = x.new_empty(rows, width, dtype=code), x.new_empty(rows, dtype=torch.float32)
    blocks = max(triton.next_power_of_2(width // len(hadamard)), 16)
    _quantize[(rows,)](
        x, norm, None if code.is_floating_point else hadamard, codes, scales, eps, x.stride(0),
        width, blocks, len(hadamard), MAX_CODE[code], MIN_SCALE, num_warps=8 if blocks > 64 else 4,
    )  # fmt: skip
    return RowQuantized(codes, scales)


@triton.jit
def _quantize(
    x: Pointer, norm: Pointer, hadamard: Pointer, codes: Pointer, scales: Pointer, eps: Scalar,
    stride: Scalar, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
    MAX_CODE: tl.constexpr, MIN_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    columns = tl.arange(0, BLOCKS)[:, None] * SIZE + within[None, :]
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(norm + columns, inside, 0.0)
    if hadamard is not None:
        matrix = tl.load(hadamard + within[:, None] * SIZE + within[None, :])
        values = dot(values.to(matrix.dtype), matrix)
    # tl.max skips NaN, and int8 cannot hold it. Counted as infinity, it reaches the product via the scale.
    absmax = tl.max(tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(absmax * (1 / MAX_CODE), MIN_SCALE)
    tl.store(scales + row, scale)
    values *= tl.div_rn(1.0, scale)  # rounded exactly, so that ties fall as they do in torch
    if codes.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    tl.store(codes + row * WIDTH + columns, values.to(codes.dtype.element_ty), inside)


def multiply(gpu: Gpu, x: RowQuantized, weight: RowQuantized, out: Tensor | torch.dtype) -> Tensor:
    if isinstance(out, Tensor):
        return _launch("add", x, weight, out, gpu)
    return _launch("store", x, weight, _empty_output(x, len(weight.codes), out), gpu)


def swiglu(gpu: Gpu, x: RowQuantized, weight: RowQuantized, dtype: torch.dtype) -> Tensor:
    return _launch("swiglu", x, weight, _empty_output(x, len(weight.codes) // 2, dtype), gpu)


def _empty_output(x: RowQuantized, width: int, dtype: torch.dtype) -> Tensor:
    return x.codes.new_empty(len(x.codes), width + -width % _ALIGNED, dtype=dtype)[:, :width]


def _launch(epilogue: str, x: RowQuantized, weight: RowQuantized, out: Tensor, gpu: Gpu) -> Tensor:
    (rows, width), depth, parts = out.shape, x.codes.shape[1], 2 if epilogue == "swiglu" else 1

    def count(tile: tuple[int, int]) -> int:
        return triton.cdiv(rows, tile[0]) * triton.cdiv(width, tile[1] // parts)

    def loads(tile: tuple[int, int]) -> int:
        """The rows that the busiest SM loads. In 8 bits, loading takes longer than the arithmetic."""
        return triton.cdiv(count(tile), gpu.sms) * sum(tile)

    def operand(tensor: Tensor, *block: int) -> TensorDescriptor | Tensor:
        return TensorDescriptor.from_tensor(tensor, list(block)) if gpu.hopper else tensor

    tiles = _HOPPER_TILES if gpu.hopper else _OTHER_TILES
    height, columns = tile = min(tiles, key=loads)
    _multiply[(min(count(tile), gpu.sms) if gpu.hopper else count(tile),)](
        operand(x.codes, height, _DEPTH),
        operand(weight.codes.view(parts, width, depth), parts, columns // parts, _DEPTH),
        out if epilogue == "add" else operand(out, height, columns // 2),
        x.scales, weight.scales, rows, EPILOGUE=epilogue, HOPPER=gpu.hopper, WIDTH=width,
        STRIDE=out.stride(0), K=depth, HEIGHT=height, HALF=columns // 2, DEPTH=_DEPTH,
        num_warps=height // 16, num_stages=tiles[tile] - (gpu.hopper and out.itemsize == 4),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor_descriptor | Pointer, weight: tl.tensor_descriptor | Pointer,
    out: tl.tensor_descriptor | Pointer, x_scales: Pointer, weight_scales: Pointer, rows: Scalar,
    EPILOGUE: tl.constexpr, HOPPER: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, K: tl.constexpr,
    HEIGHT: tl.constexpr, HALF: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's two halves are a gate and its up projection, or adjacent columns that are stored in turn."""
    COLUMNS: tl.constexpr = HALF if EPILOGUE == "swiglu" else 2 * HALF
    CODE: tl.constexpr = x.dtype if HOPPER else x.dtype.element_ty
    down, across, within = tl.cdiv(rows, HEIGHT), tl.cdiv(WIDTH, COLUMNS), tl.arange(0, 2 * HALF)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=HOPPER):
        row, column = grouped_tile(tile, down, across, HEIGHT, COLUMNS)
        x_rows = tl.minimum(row + tl.arange(0, HEIGHT), rows - 1)
        weight_rows = tl.minimum(column + within % COLUMNS, WIDTH - 1) + within // COLUMNS * WIDTH
        acc = tl.zeros([HEIGHT, 2 * HALF], tl.int32 if CODE.is_int() else tl.float32)
        for k in range(0, K, DEPTH):
            if HOPPER:
                a, b = x.load([row, k]), weight.load([0, column, k]).reshape(2 * HALF, DEPTH)
            else:
                a, b = _load(x, x_rows, k, K, DEPTH), _load(weight, weight_rows, k, K, DEPTH)
            acc = tl.dot(a, b.T, acc, out_dtype=acc.dtype)
        product = acc.to(tl.float32) * tl.load(x_scales + x_rows)[:, None]
        left, right = product.reshape(HEIGHT, 2, HALF).permute(0, 2, 1).split()
        left = _scaled(left, weight_scales, column, WIDTH)
        if EPILOGUE == "swiglu":
            gated = silu(left) * _scaled(right, weight_scales + WIDTH, column, WIDTH)
            _store(gated, out, row, column, rows, EPILOGUE, HOPPER, WIDTH, STRIDE)
        else:
            _store(left, out, row, column, rows, EPILOGUE, HOPPER, WIDTH, STRIDE)
            right = _scaled(right, weight_scales, column + HALF, WIDTH)
            _store(right, out, row, column + HALF, rows, EPILOGUE, HOPPER, WIDTH, STRIDE)


@triton.jit
def _load(codes: Pointer, rows: Block, k: Scalar, K: tl.constexpr, DEPTH: tl.constexpr) -> Block:
    depths = k + tl.arange(0, DEPTH)[None, :]
    return tl.load(codes + rows.to(tl.int64)[:, None] * K + depths, depths < K, 0.0)


@triton.jit
def _scaled(half: Block, scales: Pointer, column: Scalar, WIDTH: tl.constexpr) -> Block:
    columns = column + tl.arange(0, half.shape[1])
    return half * tl.load(scales + columns, columns < WIDTH, 0.0)[None, :]


@triton.jit
def _store(
    half: Block, out: tl.tensor_descriptor | Pointer, row: Scalar, column: Scalar, rows: Scalar,
    EPILOGUE: tl.constexpr, HOPPER: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    i, j = row + tl.arange(0, half.shape[0])[:, None], column + tl.arange(0, half.shape[1])[None, :]
    at, inside = i.to(tl.int64) * STRIDE + j, (i < rows) & (j < WIDTH)
    if EPILOGUE == "add":
        # No two programs share an address. The atomic is used because, unlike a load, it does not stall.
        tl.atomic_add(out + at, half, inside, sem="relaxed")
    elif HOPPER:
        out.store([row, column], half.to(out.dtype))
    else:
        tl.store(out + at, half, inside)
