"""The signature of each operator, which its reference and every fast version must match.

Shapes use T for the rows of a pass, H for heads and D for the head size. The residual stream is fp32.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from engine_kernels.layout import Layout
from engine_kernels.quant.block import Matrix, Part

_First = TypeVar("_First")
_Rest = ParamSpec("_Rest")

Stack = Part | list[Matrix]
"""A matrix per expert: [E, out, in], or a list."""


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    gate_up: Stack
    down: Stack
    top: int  # experts per row
    renormalize: bool  # make the chosen experts' weights sum to 1


def bind(operator: Callable[Concatenate[_First, _Rest], Tensor], first: _First) -> Callable[_Rest, Tensor]:
    """Fix an operator's first argument. With plain `partial`, mypy would stop checking the others."""
    return partial(operator, first)


class PackOp(Protocol):
    def __call__(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """A stored weight [out, in], in the form that the linear layers take for inputs of this dtype."""


class StackOp(Protocol):
    def __call__(self, matrices: Iterable[Matrix], count: int) -> Stack:
        """The matrices of `count` experts, in the form that `add_experts` takes."""


class LinearOp(Protocol):
    def __call__(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """A linear layer [T, out] of x [T, in] and weight [out, in]."""


class AddLinearOp(Protocol):
    def __call__(self, residual: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """Add a linear layer's output to the residual [T, out], in place."""


class SwigluOp(Protocol):
    def __call__(self, x: Tensor, weight: Matrix) -> Tensor:
        """The first half of a gated MLP; weight [2 * out, in] stacks the gate on the up projection."""


class AddExpertsOp(Protocol):
    def __call__(self, residual: Tensor, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        """Add the experts' output for x [T, hidden] to the residual. scores: the router's, fp32 [T, E]."""


class NormalizeOp(Protocol):
    def __call__(self, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        """The RMS norm of the residual [T, hidden], rounded to `dtype` for the next matmul."""


class GatedNormOp(Protocol):
    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of each head of x [T, H, D], times SiLU of gate [T, H, D]."""


class ApplyRopeOp(Protocol):
    def __call__(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float, kv: Tensor
    ) -> Tensor:
        """Apply any QK norm and the rope; write the keys and values to kv, and return the queries.

        qkv: [T, H + 2 * Hkv, D]; kv: [T, 2 * Hkv, D], keys first
        cos, sin: fp32 [T, R / 2], for the first R of the D dimensions
        norm: fp32 [H + Hkv, D], for models that normalise each head
        """


class AttendOp(Protocol):
    def __call__(self, q: Tensor, kv: Tensor, past: Tensor, gate: Tensor | None, layout: Layout) -> Tensor:
        """Tree attention [T, H, D]: a token sees its own run up to itself, and all of the run's ancestors.

        q, gate: [T, H, D]; if there is a gate, its sigmoid scales the output
        kv: [T, 2 * Hkv, D], keys first; past: [P, 2 * Hkv, D], the same for the runs of earlier passes
        """


class ConvolveOp(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, tails: Tensor, unit_heads: int, layout: Layout) -> Tensor:
        """SiLU of the causal convolution of x [T, H, D], with the first `unit_heads` heads L2-normalised.

        weight: fp32 [TAIL + 1, H, D], by age, so that weight[0] multiplies the token itself
        tails: [slots, TAIL, H, D], newest row first; read and written as the layout says
        """


class DeltaRuleOp(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, decay: Tensor, states: Tensor, layout: Layout
    ) -> Tensor:
        """The gated delta rule's output [T, H, V].

        q, k: [T, Hk, K], of unit length; v: [T, H, V]. A key head serves consecutive value heads.
        gates: [T, 2, H], the projections b and a, where beta is sigmoid(b)
        decay: fp32 [2, H], rate and bias, where the log decay is -rate * softplus(a + bias)
        states: fp32 [slots, H, V, K]; read and written as the layout says
        """
