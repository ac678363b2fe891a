"""RMS normalisation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import Pointer, Scalar, silu

_HEADS = 16  # per program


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
    grid = rows, triton.cdiv(heads, _HEADS)
    _gated_norm[grid](x, gate, weight, out, eps, gate.stride(0), heads, dim, _HEADS)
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
