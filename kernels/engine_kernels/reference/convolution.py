"""The short causal convolution in front of the delta rule, following the tree."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.layout import TAIL, Layout
from engine_kernels.reference.layers import squared_length

L2_EPS = 1e-6
_ROWS = 512  # rows held in fp32 at once


def filter_rows(rows: Tensor, history: Tensor, weight: Tensor, at: slice | Tensor) -> Tensor:
    """The convolution's output for the rows that `at` selects, in fp32."""
    y = rows[at] * weight[0]
    for age in range(TAIL):
        y.addcmul_(rows[history[at, age]], weight[age + 1])
    return y


def convolve(
    x: Tensor,
    weight: Tensor,
    tails: Tensor,
    unit_heads: int,
    layout: Layout,
    *,
    filter_rows: Callable[[Tensor, Tensor, Tensor, slice], Tensor] = filter_rows,
) -> Tensor:
    rows = torch.cat([x, tails.flatten(0, 1).flip(0)])  # negative history indices land in the tails
    for run in layout.runs:
        if run.target > 0:
            tails[run.target, 0] = x[run.stop - 1]
            tails[run.target, 1:] = rows[layout.history[run.stop - 1, :-1]]
    out = x.new_empty(x.shape)
    for at in (slice(start, min(start + _ROWS, len(x))) for start in range(0, len(x), _ROWS)):
        y = F.silu(filter_rows(rows, layout.history, weight, at), inplace=True)
        unit = y[:, :unit_heads]
        unit *= squared_length(unit).add_(L2_EPS).rsqrt_()
        out[at] = y
    return out
