"""What several kernels share."""

import triton
import triton.language as tl

from engine_kernels.layout import CHUNK, Layout


def chunk_programs(layout: Layout) -> int:
    """Programs to share out the chunks, whose number only the device knows. Usually each gets one."""
    return min(len(layout.chunks), len(layout.tokens) * 3 // (2 * CHUNK) + 4)


@triton.jit
def dot(a, b, total=None):
    """Matmul with fp32 sums. Triton's default would round fp32 operands to 10 bits."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)
