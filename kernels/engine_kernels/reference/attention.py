"""Tree attention: a token sees its own run up to itself, and every run above that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.layout import Layout

_QUERY_BLOCK = 256  # bounds the mask, and the scores on devices that materialise them


def attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    """Attention output [T, H, D], scaled by the sigmoid of the gate if there is one.

    q, gate: [T, H, D]
    kv: [T, 2 * Hkv, D], keys first; past: [P, 2 * Hkv, D], the same for the runs of earlier passes
    """
    out = q.new_zeros(q.shape)
    kv_heads = kv.shape[1] // 2
    group = q.shape[1] // kv_heads
    paths: list[list[Tensor]] = []
    for run in layout.runs:
        above = paths[run.parent] if run.parent >= 0 else []
        paths.append([*above, (past if run.past else kv)[run.start : run.stop]])
        if run.past:
            continue
        path = torch.cat(paths[-1]).transpose(0, 1)[None]
        for start in range(run.start, run.stop, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, run.stop)
            keys, values = path[:, :, : path.shape[2] - (run.stop - stop)].chunk(2, dim=1)
            visible = q.new_ones(stop - start, keys.shape[2], dtype=torch.bool)
            visible = visible.tril_(keys.shape[2] - (stop - start))
            # A group of query heads becomes more rows of one head: not every device takes GQA with a mask.
            queries = q[start:stop].transpose(0, 1).reshape(1, kv_heads, -1, q.shape[2])
            mixed = F.scaled_dot_product_attention(queries, keys, values, visible.repeat(group, 1))
            out[start:stop] = mixed.reshape(q.shape[1], -1, q.shape[2]).transpose(0, 1)
    return apply_gate(out, gate)


def apply_gate(out: Tensor, gate: Tensor | None) -> Tensor:
    return out if gate is None else out.mul_(gate.float().sigmoid())
