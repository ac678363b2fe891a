"""The gated delta rule over a tree, in chunks.

Per token, with state S [V, K]:  S <- decay * S;  S <- S + beta * (v - S k) k';  out = S q / sqrt(K).

Within a chunk, let G be the decay accumulated since its start and D[i, j] = G[i] / G[j] for j <= i.
The rows U that the chunk writes solve (I + A) U = beta * (V - G * K S'), where A is the part of
beta * K K' * D below the diagonal. That inverse and Q K' * D do not depend on the state, so they are
found for many chunks at once; only the short scan that applies them follows the tree.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.layout import Layout

_CHUNK = 32
_MIN_LOG_DECAY = -30  # smaller decays lead to denormal numbers, which some CPUs handle slowly


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, decay: Tensor, states: Tensor, layout: Layout, *,
    dtype: torch.dtype = torch.float32, batch: int = 64,
) -> Tensor:  # fmt: skip
    """dtype: of the matmuls' operands. batch: how many chunks are prepared at once."""
    runs = [run for run in layout.runs if not run.past]
    spans = [(at, run.stop) for run in runs for at in range(run.start, run.stop, _CHUNK)]
    b, a = gates.float().unbind(1)
    steps = torch.stack([b.sigmoid(), -decay[0] * F.softplus(a + decay[1])], dim=2)
    chunks = (
        chunk
        for batch_spans in torch.tensor(spans, device=q.device).split(batch)
        for chunk in _prepare(q, k, v, steps, batch_spans, dtype)
    )

    out = v.new_zeros(v.shape)
    scale = q.shape[2] ** -0.5
    scratch: dict[int, Tensor] = {}
    for run in runs:
        state = scratch[run.source] if run.source < 0 else states[run.source]
        for start in range(run.start, run.stop, _CHUNK):
            n = min(_CHUNK, run.stop - start)
            q_g, k_g, values, solve, scores, k_d, g = next(chunks)
            before = state.to(dtype).mT
            # Not in place: on macOS 14, a matmul into a view writes to a temporary instead.
            u = solve.bmm(values.baddbmm(k_g, before, alpha=-1))
            o = q_g.bmm(before).baddbmm_(scores, u, beta=scale, alpha=scale)
            out[start : start + n] = o[:, :n].transpose(0, 1)
            if run.target or start + n < run.stop:
                state = u.mT.bmm(k_d).float().addcmul_(state, g)
        if run.target < 0:
            scratch[run.target] = state
        elif run.target > 0:
            states[run.target] = state
    return out


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, steps: Tensor, spans: Tensor, dtype: torch.dtype
) -> Iterator[tuple[Tensor, ...]]:
    """Each chunk's terms that do not depend on the state. steps: [T, H, 2], beta and the log decay."""
    starts, stops = spans.T[..., None]
    rows = starts + torch.arange(_CHUNK, device=q.device)
    valid, rows = rows < stops, rows.minimum(stops - 1)  # a short chunk is padded with its last row

    def chunked(x: Tensor) -> Tensor:
        """[chunks, H, _CHUNK, D], with a copy of a key head for each value head."""
        heads = x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)[:, :, None]
        return heads.expand(-1, -1, v.shape[1] // x.shape[1], -1, -1).flatten(1, 2).contiguous()

    qs, ks, vs = (chunked(x).to(dtype) for x in (q, k, v))
    beta, log_decay = (chunked(steps) * valid[:, None, :, None]).unbind(-1)
    log_g = log_decay.cumsum(-1)
    d = (log_g[..., :, None] - log_g[..., None, :]).clamp_(_MIN_LOG_DECAY, 0).exp_().tril_()
    a = (ks @ ks.mT).float().mul_(d).mul_(beta[..., None])
    solve = _invert_unit_lower(a).mul_(beta[..., None, :]).to(dtype)
    g, d = log_g.clamp(min=_MIN_LOG_DECAY).exp_()[..., None], d.to(dtype)
    scores, k_d = (qs @ ks.mT).mul_(d), ks * d[:, :, -1, :, None]
    return zip(qs.mul_(g.to(dtype)), ks.mul_(g.to(dtype)), vs, solve, scores, k_d, g[:, :, -1:], strict=True)


def _invert_unit_lower(a: Tensor) -> Tensor:
    """(I + A)^-1 for the part A of `a` below the diagonal, by doubling the inverted diagonal blocks.

    This needs only matmuls, which every device runs well, and no powers of A, which lose precision.
    """
    index = torch.arange(a.shape[-1], device=a.device)
    # The highest bit in which a row and an earlier column differ is the size of the blocks they join.
    differ = (index[:, None] ^ index).tril_()
    inverse = torch.eye(len(index), device=a.device) - a * (differ == 1)
    size = 2
    while size < len(index):
        inverse -= inverse @ (a * (differ // size == 1)) @ inverse
        size *= 2
    return inverse
