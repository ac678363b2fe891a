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

from engine.datafiles.progress import progress
from engine.model.decoder import Decoder
from engine.runtime.plan import MAX_SNAPSHOTS, Pass, max_branches
from engine_kernels.layout import LONG_PAST, Capacity, Layout, Run, tabulate

Forward = Callable[[], Tensor]

_SLOTS = MAX_SNAPSHOTS + 1  # slot 0 is the empty recurrent state
_FEWEST_SLOTS = 3  # the empty state, one to resume from and one to save
_PAST_BYTES = 1 << 30  # the largest buffer for keys and values from earlier passes
_PAST_RUNS = 16  # room in the tables for runs from earlier passes
_FEW_ROWS = 512  # buckets up to this size have one graph for a short past and one for a long past
_FREE_SHARE = 1 / 3  # of free memory; the rest is for activations, the prefix cache and eager passes


@dataclass(frozen=True)
class GraphLimits:
    """The largest pass that the graphs serve, which sets the size of their buffers."""

    rows: int
    past: int  # tokens from earlier passes
    slots: int  # recurrent states

    @classmethod
    def full(cls, decoder: Decoder, token_budget: int) -> Self:
        """The limits when memory is plentiful."""
        past = min(decoder.config.context, _PAST_BYTES // max(decoder.new_kv(1).nbytes, 1))
        return cls(token_budget, past, _SLOTS)

    @classmethod
    def within(cls, free: int, decoder: Decoder, token_budget: int) -> Self:
        """Halve the limits until the buffers suit `free` bytes. Short passes gain most, and keep a graph."""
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
        next_power_of_two = 2 ** sizes[-1].bit_length()
        sizes.append(sizes[-1] + max(16, next_power_of_two // 64))
    return sizes


def staged(tensor: Tensor) -> Tensor:
    """Pin a large tensor so that its upload is asynchronous. The driver buffers a small one by itself."""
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
            forward()  # warm up: kernels must be loaded before the capture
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
    """A captured graph for each bucket, and the fixed buffers that all of them read and write."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, limits: GraphLimits, record: Callable[[Forward], Forward]) -> None:
        sizes = bucket_sizes(limits.rows)
        self._past, self._slots = decoder.new_kv(limits.past), limits.slots
        self.memory = decoder.new_pass_state([self._past], decoder.new_kv(sizes[-1]), limits.slots)
        self._buckets: list[_Bucket] = []
        with progress("Capturing CUDA graphs", len(sizes)) as advance:
            for rows in reversed(sizes):  # largest first, so that the others reuse its memory pool
                capacity = Capacity(rows, max_branches(rows) + _PAST_RUNS)
                tables = tabulate([Run(0, 1)], [0], [0], capacity).to(decoder.device)
                layout = Layout.over(tables, capacity, runs=())
                # For a few rows over a long past, attention splits the keys among SMs.
                pasts = [self._past, self._past[:, :LONG_PAST]] if rows <= _FEW_ROWS else [self._past]
                for past in pasts:
                    replay = record(partial(decoder.forward, layout, replace(self.memory, past=[past])))
                    self._buckets.insert(0, _Bucket(capacity, past.shape[1], tables, replay))
                advance()

    def fits(self, plan: Pass) -> bool:
        """Whether some bucket can hold the pass."""
        largest = self._buckets[-1].capacity
        return (
            plan.slots <= self._slots
            and len(plan.tokens) <= largest.rows
            and len(plan.runs) <= largest.runs
            and _past_tokens(plan) <= self._past.shape[1]
        )

    def replay(self, plan: Pass) -> Tensor:
        """`Decoder.forward` over `self.memory`, in the smallest bucket that fits and with no sync."""
        rows, runs, past = len(plan.tokens), len(plan.runs), _past_tokens(plan)
        bucket = next(
            b for b in self._buckets if b.capacity.rows >= rows and b.capacity.runs >= runs and b.past >= past
        )
        if past:
            torch.cat(plan.past, dim=1, out=self._past[:, :past])
        answers = list(plan.answers.values())
        tables = tabulate(plan.runs, plan.tokens, answers, bucket.capacity)
        bucket.tables.copy_(staged(tables) if bucket.tables.is_cuda else tables, non_blocking=True)
        return bucket.replay()


def _past_tokens(plan: Pass) -> int:
    return sum(part.shape[1] for part in plan.past)
