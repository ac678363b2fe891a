"""The time that a workload's matmuls alone would take on this device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from bench.harness.timing import seconds
from engine_kernels.select import select_kernels


@dataclass(frozen=True)
class Floor:
    """A roofline: a model's matmul weights, and the device's compute and memory rates."""

    weights: int  # in the layers' matrices, of those that one token uses
    weight_bytes: int
    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls, model: Any) -> "Floor":
        """Take the best rate of a large matmul, and of a pass over more memory than any cache."""
        device, dtype = model.device, model.dtype
        weights, used = layer_weights(model)
        size = 2048 if device.type == "cpu" else 8192
        x = torch.randn(size, size, device=device, dtype=dtype)
        ops, _ = select_kernels(device.type, dtype)
        packed = ops.pack(x, dtype)
        block = torch.ones(1 << 28, device=device)
        return cls(
            used,
            weights * dtype.itemsize,
            2 * size**3 / _best_time(lambda: ops.linear(x, packed)),
            block.nbytes / _best_time(block.sum),
        )

    def seconds(self, tokens: int) -> float:
        return max(
            2 * self.weights * tokens / self.flops_per_second, self.weight_bytes / self.bytes_per_second
        )


def layer_weights(model: Any) -> tuple[int, int]:
    """How many weights the layers' matrices hold, and how many of them one token uses."""
    sizes = {name: x.numel() for name, x in model.model.layers.named_parameters() if x.ndim > 1}
    routed = sum(count for name, count in sizes.items() if ".experts." in name)
    unused = routed - routed * model.config.num_experts_per_tok // model.config.num_experts if routed else 0
    return sum(sizes.values()), sum(sizes.values()) - unused


def _best_time(work: Callable[[], torch.Tensor]) -> float:
    """Reading an element of the result waits for the device."""
    return min(seconds(lambda: work().flatten()[0].item()) for _ in range(8))
