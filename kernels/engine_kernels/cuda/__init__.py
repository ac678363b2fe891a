"""The operators in Triton. Each takes the arguments of its portable namesake.

None waits for the device or sizes anything by the tree, so a CUDA graph can capture them all. Tensors
may be views with any row stride; each row must be contiguous.
"""

from functools import partial

from engine_kernels import Kernels
from engine_kernels.cuda.attention import attend
from engine_kernels.cuda.convolution import convolve
from engine_kernels.cuda.delta import delta_rule
from engine_kernels.cuda.matmul import swiglu
from engine_kernels.cuda.norm import add_norm, gated_norm
from engine_kernels.cuda.rope import rotate


def triton_kernels(shared_bytes: int) -> Kernels:
    """The operators, tiled for a chip that gives one block `shared_bytes` of shared memory."""
    roomy = shared_bytes >= 200 * 1024
    return Kernels(
        name="triton",
        swiglu=swiglu,
        add_norm=add_norm,
        gated_norm=gated_norm,
        rotate=rotate,
        attend=partial(attend, roomy=roomy),
        convolve=convolve,
        delta_rule=partial(delta_rule, roomy=roomy),
    )
