"""A mixture of experts: each row goes through the few gated MLPs that its router scores highest."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from engine_kernels.operators import Experts, LinearOp, Stack
from engine_kernels.quant.block import BlockQuantized, Matrix, Part, form_of
from engine_kernels.reference.layers import linear, swiglu


def stack(matrices: Iterable[Matrix], count: int) -> Stack:
    """Copy the matrices into one tensor as they arrive, or list them if they are in different forms."""
    block: Part | None = None
    rest = iter(matrices)
    for at, matrix in enumerate(rest):
        if isinstance(matrix, list) or (block is not None and form_of(block) != form_of(matrix)):
            return [*(block[i] for i in range(at) if block is not None), matrix, *rest]
        block = _empty_stack(matrix, count) if block is None else block
        block[at] = matrix  # type: ignore[assignment]
    assert block is not None
    return block


def _empty_stack(part: Part, count: int) -> Part:
    def empty(tensor: Tensor) -> Tensor:
        return tensor.new_empty(count, *tensor.shape)

    if isinstance(part, BlockQuantized):
        return replace(part, codes=empty(part.codes), scales=empty(part.scales))
    return empty(part)


def add_experts(
    residual: Tensor, x: Tensor, scores: Tensor, experts: Experts, *, linear: LinearOp = linear
) -> Tensor:
    # Routing runs on the host, which needs the counts anyway. MPS sorts and counts slowly, and half-precision
    # scores often tie, where each device's `topk` may choose differently.
    weights, chosen = scores.cpu().softmax(-1).topk(experts.top)
    if experts.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    counts, order = chosen.flatten().bincount().tolist(), chosen.flatten().argsort(stable=True)
    by_expert = order // experts.top, weights.flatten()[order, None]
    groups = zip(*(column.to(x.device).split(counts) for column in by_expert), strict=True)
    for expert, (rows, weight) in enumerate(groups):
        if len(rows):
            hidden = swiglu(x.index_select(0, rows), experts.gate_up[expert], linear=linear)
            residual.index_add_(0, rows, linear(hidden, experts.down[expert]) * weight)
    return residual
