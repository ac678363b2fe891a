"""CUDA graphs of the forward pass, one per size bucket.

A short pass is bound by kernel launches, and a graph removes them. The tree's shape lives in tables on
the device, so one graph serves every tree that fits its bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from engine.model.decoder import Decoder
from engine.runtime.plan import MAX_SNAPSHOTS, Pass, max_branches
from engine.runtime.progress import progress
from engine_kernels.layout import LONG_PAST, Capacity, Layout, Run, tabulate

Forward = Callable[[], Tensor]

_SLOTS = MAX_SNAPSHOTS + 1  # and the empty state
_FEWEST_SLOTS = 3  # that, one to resume from and one to save
_PAST_BYTES = 1 << 30
_PAST_RUNS = 16
_FEW_ROWS = 512
_FREE_SHARE = 1 / 3  # the rest is for activations, the prefix cache, and passes that fit no graph


@dataclass(frozen=True)
class GraphLimits:
    """The largest pass that the graphs serve, which sets the size of their buffers."""

    rows: int
    past: int  # tokens from earlier passes
    slots: int  # recurrent states

    @classmethod
    def full(cls, decoder: Decoder, token_budget: int) -> Self:
        """Where memory is plentiful."""
        past = min(decoder.config.context, _PAST_BYTES // max(decoder.new_kv(1).nbytes, 1))
        return cls(token_budget, past, _SLOTS)

    @classmethod
    def within(cls, free: int, decoder: Decoder, token_budget: int) -> Self:
        """Halved until the buffers suit `free` bytes. Short passes, which gain most, keep a graph."""
        full, one = cls.full(decoder, token_budget), decoder.new_pass_state([], decoder.new_kv(1), 1)
        for part in (1, 2, 4, 8, 16, 32):
            rows, past, slots = full.rows // part, full.past // part, max(full.slots // part, _FEWEST_SLOTS)
            size = (rows + past) * one.kv.nbytes + slots * (one.states.nbytes + one.tails.nbytes)
            if size <= _FREE_SHARE * free:
                return cls(rows, past, slots)
        raise MemoryError(f"the {free / 1e9:.1f} GB that is free is too little for their buffers")


def bucket_sizes(budget: int) -> list[int]:
    """Row counts up to the budget, in steps of 16 or of at most 1/32 of the size."""
    sizes = [16]
    while sizes[-1] < budget:
        sizes.append(sizes[-1] + max(16, 1 << sizes[-1].bit_length() >> 6))
    return sizes


def staged(tensor: Tensor) -> Tensor:
    """Ready to upload without waiting for the GPU. The driver itself queues a small one."""
    return tensor.pin_memory() if tensor.nbytes > 32768 else tensor


class GraphCapture:
    """Captures graphs that share one memory pool: each result lasts until the next replay of any."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # loads whatever kernels this size is the first to use
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = forward()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@dataclass(frozen=True)
class _Bucket:
    capacity: Capacity
    past: int
    tables: Tensor
    replay: Forward


class Graphs:
    @torch.inference_mode()
    def __init__(self, decoder: Decoder, limits: GraphLimits, record: Callable[[Forward], Forward]) -> None:
        sizes = bucket_sizes(limits.rows)
        self._past, self._slots = decoder.new_kv(limits.past), limits.slots
        self.memory = decoder.new_pass_state([self._past], decoder.new_kv(sizes[-1]), limits.slots)
        self._buckets: list[_Bucket] = []
        with progress("Capturing CUDA graphs", len(sizes)) as advance:
            for rows in reversed(sizes):  # the largest sizes the pool, and the rest fit inside it
                capacity = Capacity(rows, max_branches(rows) + _PAST_RUNS)
                tables = tabulate([Run(0, 1)], [0], [0], capacity).to(decoder.device)
                layout = Layout.over(tables, capacity, runs=())
                # Attention launches differently for a few rows over a long past.
                pasts = [self._past, self._past[:, :LONG_PAST]] if rows <= _FEW_ROWS else [self._past]
                for past in pasts:
                    replay = record(partial(decoder.forward, layout, replace(self.memory, past=[past])))
                    self._buckets.insert(0, _Bucket(capacity, past.shape[1], tables, replay))
                advance()

    def fits(self, step: Pass) -> bool:
        largest = self._buckets[-1].capacity
        return (
            step.slots <= self._slots
            and len(step.tokens) <= largest.rows
            and len(step.runs) <= largest.runs
            and _past_tokens(step) <= self._past.shape[1]
        )

    def replay(self, step: Pass) -> Tensor:
        """Like `Decoder.forward` over `self.memory`, without waiting for the device."""
        rows, runs, past = len(step.tokens), len(step.runs), _past_tokens(step)
        bucket = next(
            b for b in self._buckets if b.capacity.rows >= rows and b.capacity.runs >= runs and b.past >= past
        )
        if past:
            torch.cat(step.past, dim=1, out=self._past[:, :past])
        answers = list(step.answers.values())
        tables = tabulate(step.runs, step.tokens, answers, bucket.capacity)
        bucket.tables.copy_(staged(tables) if bucket.tables.is_cuda else tables, non_blocking=True)
        return bucket.replay()


def _past_tokens(step: Pass) -> int:
    return sum(part.shape[1] for part in step.past)
