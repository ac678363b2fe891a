"""Fast CPU operators: oneDNN matmuls, flash attention merged by log-sum-exp, and compiled glue."""

import torch
from torch import Tensor

from engine_kernels import Kernels
from engine_kernels.attention import apply_gate
from engine_kernels.layout import Layout


def has_native_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def library_kernels(dtype: torch.dtype, *, prepack: bool) -> Kernels:
    """What is fast with no compiler."""
    return Kernels(name="cpu", attend=attend)


def compiled_kernels(base: Kernels) -> Kernels:
    return base


def attend(q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
    """Each run attends to itself; then all the rows below a run, which are consecutive, read it at once."""
    runs = layout.runs
    ends = [0 if run.past else run.stop for run in runs]  # of the rows below each run
    for index in reversed(range(len(runs))):
        if (parent := runs[index].parent) >= 0:
            ends[parent] = max(ends[parent], ends[index])

    out = q.new_empty(q.shape, dtype=torch.float32)
    log_mass = q.new_empty((*q.shape[:2], 1), dtype=torch.float32)
    for run in runs:
        if not run.past:
            rows = slice(run.start, run.stop)
            out[rows], log_mass[rows] = _flash(q[rows], kv[rows], causal=True)
    row = 0
    for run, end in zip(runs, ends, strict=True):
        row = row if run.past else run.stop
        if row < end:
            rows = slice(row, end)
            mixed, more = _flash(q[rows], (past if run.past else kv)[run.start : run.stop], causal=False)
            out[rows].lerp_(mixed.float(), (more - log_mass[rows]).sigmoid_())
            log_mass[rows] = log_mass[rows].logaddexp(more)
    return apply_gate(out, gate).to(q.dtype)


def _flash(q: Tensor, kv: Tensor, *, causal: bool) -> tuple[Tensor, Tensor]:
    """Output [T, H, D] and the log of the softmax's denominator [T, H, 1]."""
    keys, values = kv.transpose(0, 1)[None].chunk(2, dim=1)
    out, log_mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q.transpose(0, 1)[None], keys, values, is_causal=causal
    )
    return out[0].transpose(0, 1), log_mass[0].T[..., None]
