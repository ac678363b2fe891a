"""Linear layers and RMS norms. A matmul with no epilogue to fuse is left to cuBLAS."""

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
_NORM_HEADS = 16  # per program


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


def normalize(residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    _normalize[(rows,)](residual, weight, out, eps, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _normalize(
    residual: Pointer, weight: Pointer, out: Pointer, eps: Scalar,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    scale = tl.load(weight + columns, inside)
    x = tl.load(residual + at, inside, 0.0)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, heads, dim = x.shape
    out = torch.empty_like(x)
    grid = rows, triton.cdiv(heads, _NORM_HEADS)
    _gated_norm[grid](x, gate, weight, out, eps, gate.stride(0), heads, dim, _NORM_HEADS)
    return out


@triton.jit
def _gated_norm(
    x: Pointer, gate: Pointer, weight: Pointer, out: Pointer, eps: Scalar, gate_stride: Scalar,
    H: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dims = tl.arange(0, D)[None, :]
    columns, scale = heads * D + dims, tl.load(weight + dims)
    values = tl.load(x + row * H * D + columns, heads < H).to(tl.float32)
    gates = tl.load(gate + row * gate_stride + columns, heads < H).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
    tl.store(out + row * H * D + columns, values * scale * silu(gates), heads < H)
