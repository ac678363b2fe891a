"""A mixture of experts: each row goes through the few gated MLPs that its router scores highest."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from engine_kernels.quant.block import BlockQuantized, Matrix, Part, form_of
from engine_kernels.reference.matmul import activate, linear

Stack = Part | list[Matrix]
"""A matrix per expert: [E, out, in], or a list."""


@dataclass(frozen=True)
class Experts:
    gate_up: Stack
    down: Stack
    top: int  # experts per row
    renormalize: bool  # make the chosen experts' weights sum to 1


def stack(matrices: Iterable[Matrix], count: int) -> Stack:
    """One block of memory, filled as the matrices arrive; a list if they are stored in different forms."""
    block: Part | None = None
    rest = iter(matrices)
    for at, matrix in enumerate(rest):
        if isinstance(matrix, list) or (block is not None and form_of(block) != form_of(matrix)):
            return [*(block[i] for i in range(at) if block is not None), matrix, *rest]
        block = _room_for(matrix, count) if block is None else block
        block[at] = matrix  # type: ignore[assignment]
    assert block is not None
    return block


def _room_for(part: Part, count: int) -> Part:
    def room(tensor: Tensor) -> Tensor:
        return tensor.new_empty(count, *tensor.shape)

    if isinstance(part, BlockQuantized):
        return replace(part, codes=room(part.codes), scales=room(part.scales))
    return room(part)


def add_experts(
    residual: Tensor, x: Tensor, scores: Tensor, experts: Experts, *, linear: Callable[..., Tensor] = linear
) -> Tensor:
    """Add the mixture for x [T, hidden] to the fp32 residual, in place. scores: the router's, fp32 [T, E]."""
    # On the host, which needs the counts. MPS sorts and counts slowly, and half-precision scores often tie,
    # where each device's `topk` may choose differently.
    weights, chosen = scores.cpu().softmax(-1).topk(experts.top)
    if experts.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    counts, order = chosen.flatten().bincount().tolist(), chosen.flatten().argsort(stable=True)
    by_expert = order // experts.top, weights.flatten()[order, None]
    groups = zip(*(column.to(x.device).split(counts) for column in by_expert), strict=True)
    for expert, (rows, weight) in enumerate(groups):
        if len(rows):
            hidden = activate(linear(x.index_select(0, rows), experts.gate_up[expert]))
            residual.index_add_(0, rows, linear(hidden, experts.down[expert]) * weight)
    return residual
