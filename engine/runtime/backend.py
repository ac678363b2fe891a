"""What the device thread drives: the tree scheduler, or the generic path's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from engine.runtime.job import Job

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ModelInfo:
    """What was loaded, and where."""

    device: "torch.device"
    dtype: "torch.dtype"
    kernels: str
    vocab: int
    context: int
    weight_bytes: int
    quantized: str | None = None  # the form of the weights, whether asked for or found in the checkpoint
    fallback: str | None = None  # why a part of the fast path that was asked for is not in use
    portable: tuple[str, ...] = ()  # the operators that run in their plain torch form
    graphs: bool = False  # whether CUDA graphs were captured

    @property
    def path(self) -> str:
        """In words, with any fallback."""
        path = "generic path" if self.kernels == "generic" else f"tree pass with {self.kernels} kernels"
        if self.graphs:
            path += " in CUDA graphs"
        elif self.kernels == "triton":
            in_torch = f" (torch for {', '.join(self.portable)})" if self.portable else ""
            path += f"{in_torch}, without CUDA graphs"
        return f"{path}; fallback: {' '.join(self.fallback.split())}" if self.fallback else path


@dataclass
class EngineStats:
    """Counts since the engine was loaded."""

    passes: int = 0
    graph_passes: int = 0  # those of them that replayed a CUDA graph
    jobs_in_passes: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    cache_bytes: int = 0  # at present


class Backend(Protocol):
    """Not thread-safe: one thread owns it, and with it the device."""

    info: ModelInfo
    token_budget: int
    totals: EngineStats
    jobs: list[Job]  # unsettled, oldest first

    def admit(self, job: Job) -> None: ...

    def step(self) -> None:
        """Do a bounded amount of work, and drop the jobs that are settled or cancelled."""
