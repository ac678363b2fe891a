"""Int8 matmuls. One kernel does the step before a matmul, the rotation and the rounding of a row."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels import Kernels, rotated
from engine_kernels.cuda.common import Chip, Pointer, Scalar, dot, silu
from engine_kernels.rotated import Rotated


def with_rotated(kernels: Kernels, dtype: torch.dtype, code: torch.dtype, chip: Chip) -> Kernels:
    return rotated.with_rotated(
        kernels,
        dtype,
        code,
        turn_in=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,  # a sum could overflow float16
        quantize=lambda x, *how: _rows("none", x, None, 0.0, *how),
        normalize=partial(_rows, "norm"),
        activate=lambda gate_up, *how: _rows("swiglu", gate_up, None, 0.0, *how),
        multiply=partial(multiply, chip=chip),
    )


def _rows(
    step: str, x: Tensor, weight: Tensor | None, eps: float, hadamard: Tensor, code: torch.dtype
) -> tuple[Tensor, Tensor]:
    width = x.shape[1] // (2 if step == "swiglu" else 1)
    codes, scales = x.new_empty(len(x), width, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    blocks = max(triton.next_power_of_2(width // len(hadamard)), 16)
    _quantize[(len(x),)](
        x, weight, hadamard, codes, scales, eps, x.stride(0), step, width, blocks, len(hadamard),
        rotated.LARGEST[code], rotated.TINY, num_warps=8 if blocks > 64 else 4,
    )  # fmt: skip
    return codes, scales


@triton.jit
def _quantize(
    x: Pointer, weight: Pointer, hadamard: Pointer, codes: Pointer, scales: Pointer, eps: Scalar,
    stride: Scalar, STEP: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
    LARGEST: tl.constexpr, TINY: tl.constexpr,
) -> None:  # fmt: skip
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    columns = tl.arange(0, BLOCKS)[:, None] * SIZE + within[None, :]
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if STEP == "norm":
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    elif STEP == "swiglu":
        values = silu(values) * tl.load(x + row * stride + WIDTH + columns, inside, 0.0).to(tl.float32)
    matrix = tl.load(hadamard + within[:, None] * SIZE + within[None, :])
    turned = dot(values.to(matrix.dtype), matrix)
    # The sum is 0 unless a value is not finite. It then spoils the scale, as the codes cannot hold it.
    scale = tl.maximum(tl.max(tl.abs(turned)) / LARGEST, TINY) + tl.sum(turned * 0)
    tl.store(scales + row, scale)
    tl.store(codes + row * WIDTH + columns, tl.floor(turned / scale + 0.5).to(tl.int8), inside)


def multiply(x: Rotated, weight: Rotated, out: Tensor | torch.dtype, *, chip: Chip) -> Tensor:
    (rows, depth), width, add = x.codes.shape, len(weight.codes), isinstance(out, Tensor)
    result = out if isinstance(out, Tensor) else x.codes.new_empty(rows, width, dtype=out)
    # The largest tiles that still give every processor one.
    shapes = [(128, 256)] * chip.hopper + [(128, 128), (64, 128), (64, 64)]
    tiles = {shape: triton.cdiv(rows, shape[0]) * triton.cdiv(width, shape[1]) for shape in shapes}
    height, columns = shape = next(
        (x for x in shapes if tiles[x] >= chip.processors and x[0] <= rows), shapes[-1]
    )
    _multiply[(tiles[shape],)](
        x.codes, x.scales, weight.codes, weight.scales, result, rows, N=width, K=depth, ADD=add,
        HEIGHT=height, COLUMNS=columns, DEPTH=128, num_warps=8 if height == 128 else 4, num_stages=3,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: Pointer, x_scales: Pointer, weight: Pointer, weight_scales: Pointer, out: Pointer, rows: Scalar,
    N: tl.constexpr, K: tl.constexpr, ADD: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs share their weights, which are the larger operand.
    down = tl.cdiv(rows, HEIGHT)
    own = (tl.program_id(0) % down * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    safe_rows, safe_columns, depths = (
        tl.minimum(own, rows - 1),
        tl.minimum(columns, N - 1),
        tl.arange(0, DEPTH),
    )
    total = tl.zeros([HEIGHT, COLUMNS], tl.int32)
    for k in range(0, K, DEPTH):
        a = tl.load(x + safe_rows * K + k + depths[None, :], k + depths[None, :] < K, 0)
        b = tl.load(weight + safe_columns * K + k + depths[:, None], k + depths[:, None] < K, 0)
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    product = total.to(tl.float32) * tl.load(weight_scales + safe_columns) * tl.load(x_scales + safe_rows)
    at, inside = out + own * N + columns, (own < rows) & (columns < N)
    tl.store(at, product + tl.load(at, inside) if ADD else product, inside)
