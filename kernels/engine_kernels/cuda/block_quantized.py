"""Dequantising block-quantised weights, a tile at a time."""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Block, Pointer, Scalar
from engine_kernels.quant import block
from engine_kernels.quant.block import BlockQuantized, Matrix, Part

_ROWS = 64


def tile_arguments(part: Part) -> dict[str, Any]:
    """The arguments that a kernel passes on to `load_tile`. A tile's DEPTH columns share one scale."""
    if isinstance(part, Tensor):
        form, size, pointers = "plain", part.shape[-1], {"weight": part, "scales": None, "table": None}
    else:
        form, size = "nibbles" if part.table.shape[1] == 2 else part.form, part.block
        pointers = {"weight": part.codes, "scales": part.scales, "table": part.table}
    return dict(pointers, FORM=form, K=part.shape[-1], BLOCK=size, DEPTH=gcd(size, 64))


@triton.jit
def load_tile(
    weight: Pointer, scales: Pointer, table: Pointer, rows: Block, k: Scalar,
    FORM: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> Block:  # fmt: skip
    """Dequantise columns k to k + DEPTH of the given rows, which are int64 [N, 1]."""
    if FORM == "nibbles":
        codes = tl.load(weight + rows * (K // 2) + k // 2 + tl.arange(0, DEPTH // 2)[None, :]).to(tl.int32)
        # The table's first 16 entries hold all 16 values in their second column, within one cache line.
        values = tl.interleave(tl.load(table + 2 * (codes >> 4) + 1), tl.load(table + 2 * (codes & 15) + 1))
    else:
        values = tl.load(weight + rows * K + k + tl.arange(0, DEPTH)[None, :])
    if FORM == "fp8":
        # Shift the bits into a float16 and correct the exponent's bias, which needs no fp8 hardware.
        bits = values.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif FORM == "int8":
        values = values.to(tl.int8, bitcast=True).to(tl.float32)
    if FORM != "plain":
        values *= tl.load(scales + rows * (K // BLOCK) + k // BLOCK)
    return values


def _launch(part: BlockQuantized, out: Tensor) -> None:
    tile = tile_arguments(part)
    _dequantize[tile["K"] // tile["DEPTH"], triton.cdiv(len(part), _ROWS)](out, len(part), ROWS=_ROWS, **tile)


def expand(weight: Matrix, dtype: torch.dtype) -> Tensor:
    return block.expand(weight, dtype, _launch)


@triton.jit
def _dequantize(
    out: Pointer, count: Scalar, weight: Pointer, scales: Pointer, table: Pointer, ROWS: tl.constexpr,
    FORM: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.program_id(0) * DEPTH
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    values = load_tile(weight, scales, table, tl.minimum(rows, count - 1), k, FORM, K, BLOCK, DEPTH)
    tl.store(out + rows * K + k + tl.arange(0, DEPTH)[None, :], values, rows < count)
