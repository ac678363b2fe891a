"""What several kernels share."""

from dataclasses import dataclass
from typing import TypeAlias

import triton
import triton.language as tl

from engine_kernels.layout import CHUNK, Layout

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


@dataclass(frozen=True)
class Chip:
    """Tiles are tuned on Hopper. Other chips get ones that fit in 99 KiB of shared memory."""

    processors: int
    major: int  # of the compute capability

    @property
    def hopper(self) -> bool:
        return self.major == 9


def chunk_programs(layout: Layout) -> int:
    """Programs to share out the chunks, whose number only the device knows. Usually each gets one."""
    return min(len(layout.chunks), len(layout.tokens) * 3 // (2 * CHUNK) + 2)


@triton.jit
def dot(a: Block, b: Block, total: Block = None) -> Block:
    """Matmul with fp32 sums. Triton's default would round fp32 operands to 10 bits."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def silu(x: Block) -> Block:
    return x * tl.sigmoid(x)


@triton.jit
def banded(
    tile: Scalar, down: Scalar, across: Scalar, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """A tile's corner. Tiles go down a band of 16 and then across, so those in flight share inputs in L2."""
    top, place = tile // (16 * across) * 16, tile % (16 * across)
    height = tl.minimum(down - top, 16)
    return (top + place % height) * HEIGHT, place // height * COLUMNS
