"""What several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

from engine_kernels.layout import CHUNK, Layout

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


def chunk_programs(layout: Layout) -> int:
    """The grid size over chunks. Only the device knows their number, so programs loop; most take one."""
    return min(len(layout.chunks), len(layout.tokens) * 3 // (2 * CHUNK) + 2)


@triton.jit
def dot(a: Block, b: Block, acc: Block = None) -> Block:
    """Matmul with an fp32 accumulator. Triton's default would round fp32 operands to 10 bits."""
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def silu(x: Block) -> Block:
    return x * tl.sigmoid(x)


@triton.jit
def grouped_tile(
    tile: Scalar, down: Scalar, across: Scalar, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """A tile's corner, in grouped order: down 16 tiles and then across, so running tiles share L2 lines."""
    top, place = tile // (16 * across) * 16, tile % (16 * across)
    height = tl.minimum(down - top, 16)
    return (top + place % height) * HEIGHT, place // height * COLUMNS
