"""Int8 and fp8 matmuls. One kernel does any norm before a matmul, the rotation and the rounding of a row."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.cuda.common import Chip, Pointer, Scalar, dot
from engine_kernels.cuda.rotated_matmul import multiply, swiglu
from engine_kernels.quant import row as rotated


def with_row_quantized(kernels: Kernels, dtype: torch.dtype, chip: Chip) -> Kernels:
    return rotated.with_row_quantized(
        kernels,
        dtype,
        turn_in=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,  # a sum could overflow float16
        quantize=lambda x, *how: _rows(x, None, 0.0, *how),
        normalize=_rows,
        multiply=partial(multiply, chip=chip),
        gated=partial(swiglu, chip=chip),
    )


def _rows(
    x: Tensor, weight: Tensor | None, eps: float, hadamard: Tensor, code: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    codes, scales = x.new_empty(rows, width, dtype=code), x.new_empty(rows, dtype=torch.float32)
    blocks = max(triton.next_power_of_2(width // len(hadamard)), 16)
    _quantize[(rows,)](
        x, weight, None if code.is_floating_point else hadamard, codes, scales, eps, x.stride(0),
        width, blocks, len(hadamard), rotated.LARGEST[code], rotated.TINY, num_warps=8 if blocks > 64 else 4,
    )  # fmt: skip
    return codes, scales


@triton.jit
def _quantize(
    x: Pointer, weight: Pointer, hadamard: Pointer, codes: Pointer, scales: Pointer, eps: Scalar,
    stride: Scalar, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
    LARGEST: tl.constexpr, TINY: tl.constexpr,
) -> None:  # fmt: skip
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    columns = tl.arange(0, BLOCKS)[:, None] * SIZE + within[None, :]
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    if hadamard is not None:
        matrix = tl.load(hadamard + within[:, None] * SIZE + within[None, :])
        values = dot(values.to(matrix.dtype), matrix)
    # A maximum skips NaN, and the codes cannot hold it. As infinity it spoils the scale, and so the product.
    largest = tl.max(tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(largest * (1 / LARGEST), TINY)
    tl.store(scales + row, scale)
    values *= tl.div_rn(1.0, scale)  # rounded exactly, so that ties fall as they do in torch
    if codes.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    tl.store(codes + row * WIDTH + columns, values.to(codes.dtype.element_ty), inside)
