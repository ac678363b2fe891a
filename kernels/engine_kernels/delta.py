"""The gated delta rule over a tree, in chunks.

Per token, with state S [V, K]:  S <- decay * S;  S <- S + beta * (v - S k) k';  out = S q / sqrt(K).

Within a chunk, let G be the decay accumulated since its start and D[i, j] = G[i] / G[j] for j <= i.
The rows U that the chunk writes solve (I + A) U = beta * (V - G * K S'), where A is the part of
beta * K K' * D below the diagonal. That inverse and Q K' * D do not depend on the state, so they are
found for all chunks at once; only the short scan that applies them follows the tree.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.layout import Layout

_CHUNK = 32


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, decay: Tensor, states: Tensor, layout: Layout
) -> Tensor:
    """The rule's output [T, H, V].

    q, k: [T, Hk, K], of unit length; v: [T, H, V]. A key head serves consecutive value heads.
    gates: [T, 2, H], the projections b and a
    decay: fp32 [2, H], rate and bias: the log decay is -rate * softplus(a + bias), and beta is sigmoid(b)
    states: fp32 [slots, H, V, K]; read and written as the layout says
    """
    runs = [run for run in layout.runs if not run.past]
    spans = [(at, run.stop) for run in runs for at in range(run.start, run.stop, _CHUNK)]
    starts, stops = torch.tensor(spans, device=q.device).T[..., None]
    rows = starts + torch.arange(_CHUNK, device=q.device)
    rows = rows.minimum(stops - 1)  # a short chunk repeats its last row, which no real row can see

    def chunked(x: Tensor) -> Tensor:
        return x.index_select(0, rows.flatten()).float().unflatten(0, rows.shape).transpose(1, 2)

    group = v.shape[1] // k.shape[1]
    qs, ks = (chunked(x).repeat_interleave(group, dim=1) for x in (q, k))  # [chunks, H, _CHUNK, K]
    beta = chunked(gates[:, 0]).sigmoid()
    log_g = (-decay[0, :, None] * F.softplus(chunked(gates[:, 1]) + decay[1, :, None])).cumsum(-1)
    d = (log_g[..., :, None] - log_g[..., None, :]).tril_().exp_().tril_()
    solve = _invert_unit_lower((ks @ ks.mT).mul_(d).mul_(beta[..., None])).mul_(beta[..., None, :])
    scores = (qs @ ks.mT).mul_(d)
    chunks = zip(qs, ks, log_g.exp()[..., None], d, solve, scores, strict=True)

    out = v.new_zeros(v.shape)
    scale = q.shape[2] ** -0.5
    scratch: dict[int, Tensor] = {}
    for run in runs:
        state = scratch[run.source] if run.source < 0 else states[run.source]
        for start in range(run.start, run.stop, _CHUNK):
            n = min(_CHUNK, run.stop - start)
            qc, kc, g, dc, solve_c, scores_c = (x[:, :n] for x in next(chunks))
            values = v[start : start + n].transpose(0, 1)
            u = solve_c[..., :n] @ torch.addcmul(values, kc @ state.mT, g, value=-1)
            mixed = (qc @ state.mT).mul_(g).baddbmm_(scores_c[..., :n], u, beta=scale, alpha=scale)
            out[start : start + n] = mixed.transpose(0, 1)
            if run.target or start + n < run.stop:
                state = (state * g[:, -1:]).baddbmm_(u.mul_(dc[:, -1, :n, None]).mT, kc)
        if run.target < 0:
            scratch[run.target] = state
        elif run.target > 0:
            states[run.target] = state
    return out


def _invert_unit_lower(a: Tensor) -> Tensor:
    """(I + A)^-1 for the part A of `a` below the diagonal, by doubling the inverted diagonal blocks.

    Only matmuls, which every device runs well, and no powers of A, which lose precision.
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
