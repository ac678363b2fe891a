"""What the tree pass's scheduler and the generic path's share: their interface and their policy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import NumericalError, OutOfMemoryError
from engine.runtime.job import Job

if TYPE_CHECKING:
    import torch

PATIENCE = 3  # passes in a row that may go to shorter jobs while the oldest waits
SMALLEST_RETRY = 16  # tokens in the smallest pass that is tried after running out of memory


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
        """How the model runs, in words, with the reason for any fallback."""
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
    cache_bytes: int = 0  # the prefix cache's present size

    def count_pass(self, jobs: int, tokens: int, *, in_graph: bool = False) -> None:
        self.passes += 1
        self.graph_passes += in_graph
        self.jobs_in_passes += jobs
        self.computed_tokens += tokens


class Backend(ABC):
    """A scheduler with its model. It is not thread-safe: one thread owns it, and with it the device."""

    def __init__(self, info: ModelInfo, token_budget: int) -> None:
        self.info, self.token_budget, self.totals = info, token_budget, EngineStats()
        self.jobs: list[Job] = []  # unsettled, oldest first
        self._passed_over = 0  # passes in a row without the oldest job

    @abstractmethod
    def admit(self, job: Job) -> None:
        """Add a job to `jobs`, without computing any of it."""

    @abstractmethod
    def step(self) -> None:
        """Run at most one pass, and drop the jobs that are settled or cancelled."""

    def run(self, job: Job) -> np.ndarray:
        """Compute a job on this thread, and return its logits."""
        self.admit(job)
        while self.jobs:
            self.step()
        return job.future.result()

    def _by_priority(self, tokens_left: Mapping[Job, int]) -> list[Job]:
        """Shortest job first; or in the given order of age, once the oldest has waited `PATIENCE` passes."""
        if self._passed_over >= PATIENCE:
            return list(tokens_left)
        return sorted(tokens_left, key=tokens_left.__getitem__)

    def _note_turn(self, oldest: Job, served: list[Job]) -> None:
        self._passed_over = 0 if oldest in served else self._passed_over + 1

    def _settle_if_answered(self, job: Job) -> None:
        """Once every prompt has its row, give the job its logits, or fail it if one is not finite."""
        if len(job.rows) < job.suffixes.sequences:
            return
        logits = np.stack([job.rows[prompt] for prompt in range(len(job.rows))])
        if np.isfinite(logits).all():
            job.settle(logits)
            return
        message = "the model produced a logit that is not finite"
        if str(self.info.dtype) == "torch.float16":  # by name, as this module must not import torch
            message += "; float16 may have overflowed, so try bfloat16 or float32"
        job.settle(NumericalError(message))

    def _fail_largest(self, tokens_held: Mapping[Job, int], served: list[Job]) -> None:
        """The smallest pass ran out of memory: fail the job that holds most, even if it was only waiting."""
        victim = max(tokens_held, key=lambda job: (tokens_held[job], job in served))
        victim.settle(OutOfMemoryError(f"a request of {victim.tokens:,} tokens does not fit in memory"))

    def _drop_settled(self) -> bool:
        """Remove settled and cancelled jobs, and return whether there were any."""
        before, self.jobs = self.jobs, [job for job in self.jobs if not job.future.done()]
        return len(self.jobs) < len(before)


def retry_budget(budget: int, wanted: int) -> int:
    """The token budget after running out of memory: `wanted`, within `SMALLEST_RETRY` and the last budget."""
    return min(budget, max(wanted, SMALLEST_RETRY))
