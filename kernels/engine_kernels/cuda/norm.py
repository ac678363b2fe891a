"""RMS normalisation, fused with the step on either side."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import silu


@triton.jit
def _add_norm(residual, update, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, 0.0) + tl.load(update + at, inside, 0.0).to(tl.float32)
    scale = tl.load(weight + columns, inside)
    tl.store(residual + at, x, inside)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = update.shape
    out = torch.empty_like(update)
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](residual, update, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=8)
    return out


@triton.jit
def _gated_norm(
    x, gate, weight, out, eps, gate_stride, H: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, D)[None, :]
    columns = heads * D + dims
    values = tl.load(x + row * H * D + columns, heads < H).to(tl.float32)
    gates = tl.load(gate + row * gate_stride + columns, heads < H).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
    tl.store(out + row * H * D + columns, values * tl.load(weight + dims) * silu(gates), heads < H)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, heads, dim = x.shape
    out = torch.empty_like(x)
    grid = rows, triton.cdiv(heads, 16)
    _gated_norm[grid](x, gate, weight, out, eps, gate.stride(0), H=heads, D=dim, BLOCK=16)
    return out
