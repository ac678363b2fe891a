"""The operators for CUDA, mostly in Triton. This module itself imports no Triton.

No operator synchronises or sizes anything by the tree, so a CUDA graph can capture them all. Slices of
a projection may have any row stride; each row must be contiguous.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    """The properties that choose tiles. Hopper's were measured; others' fit in 99 KiB of shared memory."""

    sms: int  # streaming multiprocessors
    major: int  # of the compute capability

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        """The properties of a CUDA device."""
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.major)

    @property
    def hopper(self) -> bool:
        return self.major == 9
