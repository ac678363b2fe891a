"""The rope, and tree attention as masked attention over each run's path from the root."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.layout import Layout
from engine_kernels.reference.layers import rms_norm

_QUERY_BLOCK = 256  # bounds the mask, and the scores on devices that materialise them


def apply_rope(qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, kv: Tensor) -> Tensor:
    kv_heads, half = kv.shape[1] // 2, cos.shape[1]
    x = qkv[:, :-kv_heads].to(torch.float32, copy=True)
    if norm is not None:
        x = rms_norm(x, norm, eps)
    low, high, cos, sin = x[..., :half], x[..., half : 2 * half], cos[:, None], sin[:, None]
    carried = low * sin
    low.mul_(cos).addcmul_(high, sin, value=-1)
    high.mul_(cos).add_(carried)
    kv[:, :kv_heads] = x[:, -kv_heads:]
    kv[:, kv_heads:] = qkv[:, -kv_heads:]
    return x[:, :-kv_heads].to(qkv.dtype)


def attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    out = q.new_zeros(q.shape)
    kv_heads = kv.shape[1] // 2
    group = q.shape[1] // kv_heads
    paths: list[list[Tensor]] = []
    for run in layout.runs:
        ancestors = paths[run.parent] if run.parent >= 0 else []
        paths.append([*ancestors, (past if run.past else kv)[run.start : run.stop]])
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
            attended = F.scaled_dot_product_attention(queries, keys, values, visible.repeat(group, 1))
            out[start:stop] = attended.reshape(q.shape[1], -1, q.shape[2]).transpose(0, 1)
    return apply_gate(out, gate)


def apply_gate(out: Tensor, gate: Tensor | None) -> Tensor:
    return out if gate is None else out.mul_(gate.float().sigmoid())
