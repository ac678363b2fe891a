"""The operators for CUDA, mostly in Triton. Each takes the arguments of its portable namesake.

None waits for the device or sizes anything by the tree, so a CUDA graph can capture them all. Slices of
a projection may have any row stride; each row must be contiguous.
"""

from dataclasses import replace
from functools import partial

from engine_kernels import Kernels
from engine_kernels.cuda.attention import attend
from engine_kernels.cuda.common import Chip
from engine_kernels.cuda.convolution import convolve
from engine_kernels.cuda.delta import delta_rule
from engine_kernels.cuda.experts import add_experts
from engine_kernels.cuda.matmul import add_linear, linear, swiglu
from engine_kernels.cuda.norm import gated_norm, normalize
from engine_kernels.cuda.rope import apply_rope
from engine_kernels.cuda.rotated import with_row_quantized
from engine_kernels.reference.experts import add_experts as add_experts_in_turn

__all__ = ["Chip", "triton_kernels", "with_row_quantized"]


def triton_kernels(chip: Chip) -> Kernels:
    """The operators for that chip.

    Before Ampere, those that hold a matmul stay with torch. Triton uses no tensor cores there, takes minutes
    to compile without them, and asks for more than a T4's 64 KiB of shared memory.
    """
    kernels = Kernels(
        name="triton",
        linear=linear,
        add_linear=add_linear,
        swiglu=partial(swiglu, chip=chip),
        add_experts=partial(add_experts_in_turn, linear=linear),
        normalize=normalize,
        gated_norm=gated_norm,
        apply_rope=apply_rope,
        convolve=convolve,
    )
    if chip.major < 8:
        return kernels
    return replace(
        kernels,
        add_experts=partial(add_experts, chip=chip),
        attend=partial(attend, chip=chip),
        delta_rule=partial(delta_rule, chip=chip),
    )
