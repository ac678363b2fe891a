"""Linear layers, fused with their epilogues. Plain ones are left to cuBLAS."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_kernels.cuda import Gpu
from engine_kernels.cuda.block_quantized import expand
from engine_kernels.cuda.common import Pointer, Scalar, grouped_tile, silu
from engine_kernels.quant.block import Matrix

_TILE, _DEPTH = 128, 64
_MIN_WAVES = 3.5  # with fewer tiles per SM, cuBLAS's choice of tiles gains more than the fusion


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, expand(weight, x.dtype), bias)


def add_linear(residual: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    weight = expand(weight, x.dtype)
    if bias is not None:
        residual += bias
    if x.dtype == residual.dtype:
        return residual.addmm_(x, weight.T)
    return torch.addmm(residual, x, weight.T, out_dtype=residual.dtype, out=residual)


def swiglu(gpu: Gpu, x: Tensor, weight: Matrix) -> Tensor:
    weight = expand(weight, x.dtype)
    (rows, depth), width = x.shape, len(weight) // 2
    out = x.new_empty(rows, width)
    tiles = triton.cdiv(rows, _TILE) * triton.cdiv(width, _TILE)
    if gpu.hopper and x.itemsize == 2 and tiles >= _MIN_WAVES * gpu.sms:
        _swiglu[(gpu.sms,)](
            TensorDescriptor.from_tensor(x, [_TILE, _DEPTH]),
            TensorDescriptor.from_tensor(weight.view(2, width, depth), [2, _TILE, _DEPTH]),
            TensorDescriptor.from_tensor(out, [_TILE, _TILE]),
            rows, WIDTH=width, K=depth, TILE=_TILE, DEPTH=_DEPTH, num_warps=8, num_stages=4,
        )  # fmt: skip
    else:
        _silu_and_mul[triton.cdiv(width, 1024), rows](F.linear(x, weight), out, width, BLOCK=1024)
    return out


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, rows: Scalar,
    WIDTH: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(rows, TILE), tl.cdiv(WIDTH, TILE)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = grouped_tile(tile, down, across, TILE, TILE)
        acc = tl.zeros([TILE, 2 * TILE], tl.float32)
        for k in range(0, K, DEPTH):
            acc = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * TILE, DEPTH).T, acc)
        gate, up = acc.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        out.store([row, column], (silu(gate) * up).to(out.dtype))


@triton.jit
def _silu_and_mul(gate_up: Pointer, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, silu(gate) * up, inside)
