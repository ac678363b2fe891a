"""What several kernels share."""

from dataclasses import dataclass
from typing import Self, TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engine_kernels.layout import CHUNK, Layout

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


@dataclass(frozen=True)
class Chip:
    """Tiles are tuned on Hopper. Other chips get ones that fit in 99 KiB of shared memory."""

    processors: int
    hopper: bool
    overlap: bool  # launch each kernel while the one before is still finishing

    @classmethod
    def of(cls, major_version: int, processors: int) -> Self:
        return cls(processors, hopper=major_version == 9, overlap=major_version == 9)

    @property
    def launch(self) -> dict[str, bool]:
        """Options for a kernel that calls `await_inputs`."""
        return {"OVERLAP": self.overlap, "launch_pdl": self.overlap}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every program calls this before it touches anything but the weights and the layout."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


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
