"""The gated MLP's first half."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from engine_kernels.cuda.common import silu


@triton.jit
def _activate(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, silu(gate) * up, inside)


def swiglu(x: Tensor, weight: Tensor) -> Tensor:
    width = len(weight) // 2
    out = x.new_empty(len(x), width)
    _activate[triton.cdiv(width, 1024), len(x)](F.linear(x, weight), out, WIDTH=width, BLOCK=1024)
    return out
