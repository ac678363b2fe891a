"""Tree attention on the CPU, as two matmuls and a softmax for each block of rows.

torch's flash kernel multiplies through MKL, which is several times slower in bf16 than `bmm` through oneDNN.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from engine_kernels.layout import Layout, Run
from engine_kernels.reference.attention import apply_gate

_ROWS = 128  # per block of queries
_ALIGNED = 32  # keys are padded to a multiple of this, because the softmax is slow on a ragged end
_SCORES = 1 << 21  # heads are batched up to this many scores, so that the scores stay in the cache


class _QueryBlock(NamedTuple):
    rows: slice
    spans: list[tuple[bool, slice]]  # the keys that any of the rows sees, and whether they lie in the past
    padding: int
    keys: int  # how many, with the padding
    bias: Tensor  # [rows, 1, n], the additive mask of the last n keys


def attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    kv_heads, size = kv.shape[1] // 2, q.shape[2]
    out = q.new_empty(q.shape)
    # Head-major, with each group of query heads as more rows of one head.
    queries, outs = (x.unflatten(1, (kv_heads, -1)).transpose(0, 1) for x in (q, out))
    own, earlier, zeros = (
        x.unflatten(1, (2, kv_heads)).movedim(0, 2) for x in (kv, past, kv.new_zeros(_ALIGNED, *kv.shape[1:]))
    )
    for rows, spans, padding, count, bias in _blocks(tuple(layout.runs), q.dtype):
        step = max(_SCORES // (len(bias) * queries.shape[2] * count), 1)
        for heads in (slice(at, at + step) for at in range(0, kv_heads, step)):
            parts = [(earlier if is_past else own)[:, heads, span] for is_past, span in spans]
            keys, values = torch.cat([*parts, zeros[:, heads, :padding]], dim=2)
            query = queries[heads, rows]
            scores = q.new_empty(*query.shape[:3], count)
            flat = scores.flatten(1, 2).baddbmm_(query.flatten(1, 2), keys.mT, beta=0, alpha=size**-0.5)
            scores[..., count - bias.shape[2] :].add_(bias)
            outs[heads, rows] = torch.softmax(flat, -1, out=flat).bmm(values).view(query.shape)
    return apply_gate(out, gate)


@lru_cache(maxsize=1)  # every layer of a pass has the same blocks
def _blocks(runs: tuple[Run, ...], dtype: torch.dtype) -> list[_QueryBlock]:
    # The first and the end row of each run's subtree, whose rows are consecutive.
    firsts, ends, row = [], [], 0
    for run in runs:
        firsts.append(row)
        ends.append(row := row if run.past else run.stop)
    for index in reversed(range(len(runs))):
        if (parent := runs[index].parent) >= 0:
            ends[parent] = max(ends[parent], ends[index])
    subtrees = list(zip(runs, firsts, ends, strict=True))

    # Rows with different pasts do not share a block, where each would pay for the other's keys.
    edges = {0, row, *(edge for run, *both in subtrees if run.past for edge in both)}
    return [
        _block(start, min(start + _ROWS, right), subtrees, dtype)
        for left, right in pairwise(sorted(edges))
        for start in range(left, right, _ROWS)
    ]


def _block(start: int, stop: int, subtrees: list[tuple[Run, int, int]], dtype: torch.dtype) -> _QueryBlock:
    rows = torch.arange(start, stop)[:, None]
    spans: list[tuple[bool, slice]] = []
    visible: list[Tensor] = []  # the mask, starting at the first key that some row does not see
    for run, first, end in subtrees:
        if first >= stop or end <= start:
            continue
        span = slice(run.start, run.stop if run.past else min(run.stop, stop))
        if not run.past:
            skipped = start if end >= stop and not visible else 0
            keys = torch.arange(min(max(span.start, skipped), span.stop), span.stop)
            visible += [(keys <= rows) & (rows < end)] if len(keys) else []
        if spans and spans[-1][0] == run.past and spans[-1][1].stop == span.start:
            span = slice(spans.pop()[1].start, span.stop)
        spans.append((run.past, span))
    count = sum(span.stop - span.start for _, span in spans)
    padding = -count % _ALIGNED
    seen = torch.cat([*visible, torch.zeros(len(rows), padding, dtype=torch.bool)], dim=1)
    return _QueryBlock(slice(start, stop), spans, padding, count + padding, seen[:, None].to(dtype).log())
