"""Turning the jobs in hand into one pass after another."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial

import numpy as np
import torch

from engine.errors import EngineError, NumericalError, OutOfMemoryError
from engine.hardware.devices import release_spare_memory
from engine.runtime.backend import EngineStats, ModelInfo
from engine.runtime.branch import Branch, grow, pending
from engine.runtime.cache import PrefixCache, attach
from engine.runtime.job import Job, TokenIds, stop_if_abandoned
from engine.runtime.plan import choose, lay_out
from engine.runtime.runner import Runner

_FORK_COST = 8  # a recurrent state at a fork takes about as long as computing this many tokens
PATIENCE = 3  # passes in a row that may go to shorter jobs than the oldest
SMALLEST_RETRY = 16  # tokens


class Scheduler:
    """The `Backend` of the tree pass."""

    def __init__(self, runner: Runner, token_budget: int, cache_bytes: int = 0) -> None:
        self.runner, self.token_budget = runner, token_budget
        d = runner.decoder
        self.info = ModelInfo(
            d.device,
            d.dtype,
            d.kernels.name,
            d.config.vocab,
            d.config.context,
            d.weights.bytes,
            d.weights.form,
            runner.fallback,
            d.kernels.portable,
            runner.graphs is not None,
        )
        self.cache = PrefixCache(cache_bytes)
        self.totals = EngineStats()
        self.jobs: list[Job] = []  # oldest first
        self._recurrent = any(runner.decoder.config.recurrent)
        self._budget = token_budget  # lowered while memory is short
        self._passed_over = 0
        self._waiting: dict[bytes, Branch] = {}  # keyed branches that are not yet computed
        self._uncached: set[Branch] = set()  # those that may hold a snapshot outside the cache
        # Waits for a launched pass and hands out its logits.
        self._in_flight: Callable[[], None] | None = None

    def run(self, job: Job) -> np.ndarray:
        """Do one job on this thread."""
        self.admit(job)
        while self.jobs:
            self.step()
        return job.future.result()

    def admit(self, job: Job) -> None:
        base, tip = attach(job, self._waiting | self.cache.entries, recurrent=self._recurrent)
        if base:
            job.cached_tokens = base.end
            self.cache.touch(base)
        if tip:
            self._waiting |= {branch.key: branch for branch in pending([tip]) if branch.key}
        stem = job.prefix[tip.end if tip else 0 :]
        job.ends = grow(tip, stem, job.suffixes, _FORK_COST if self._recurrent else 1)
        self.totals.cached_tokens += job.cached_tokens
        self.jobs.append(job)

    def step(self) -> None:
        """Launch a pass, and settle the jobs of one that has ended.

        On a GPU that is the pass before, so the device always has its next pass while the host plans.
        """
        ended, self._in_flight = self._in_flight, self._launch()
        if not self.runner.runs_ahead:
            ended, self._in_flight = self._in_flight, None
        if ended:
            ended()
        self._sweep()
        if not self.jobs:
            release_spare_memory(self.info.device)

    def _launch(self) -> Callable[[], None] | None:
        queues = {job: pending(job.ends) for job in self.jobs if job.ends and not job.future.done()}
        if not queues:
            return None
        taken = choose(self._in_order(queues), self._budget, recurrent=self._recurrent)
        chosen = set(taken)
        # A split leaves the taken part as the parent of a queued branch.
        served = [job for job, queue in queues.items() if queue[0] in chosen or queue[0].parent in chosen]
        self._passed_over = 0 if served[0] is next(iter(queues)) else self._passed_over + 1
        resumable = {b.parent for queue in queues.values() for b in queue if b.parent and b not in chosen}
        try:
            return self._compute(taken, resumable, served)
        except CancelledError:
            return None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._make_room(taken, served)
        return None

    def _in_order(self, queues: dict[Job, list[Branch]]) -> list[list[Branch]]:
        """Least work first, so a short job never waits out a long one; by age once the oldest has waited."""
        if self._passed_over >= PATIENCE:
            return list(queues.values())
        return sorted(queues.values(), key=lambda queue: sum(len(branch.tokens) for branch in queue))

    def _compute(self, taken: list[Branch], resumable: set[Branch], served: list[Job]) -> Callable[[], None]:
        cacheable = [branch for branch in taken if branch.key and self.cache.budget]
        step = lay_out(taken, resumable.union(cacheable), recurrent=self._recurrent)
        ending = {job: [end for end in job.ends if end in step.answers] for job in served}
        reads: defaultdict[TokenIds, list[Branch]] = defaultdict(list)
        for job, ends in ending.items():
            if ends:
                reads[job.token_ids] += ends
        replayed = self.runner.graph_passes
        collect = self.runner.launch(step, reads, partial(stop_if_abandoned, served))

        self.totals.passes += 1
        self.totals.graph_passes += self.runner.graph_passes - replayed
        self.totals.jobs_in_passes += len(served)
        self.totals.computed_tokens += len(step.tokens)
        for branch in taken:
            branch.done = True
        for job in served:
            job.ends = [end for end in job.ends if not end.done]
        self._uncached.update(step.kept)
        for branch in cacheable:
            self._uncached.update(self.cache.add(branch))
        return partial(self._deliver, ending, collect)

    def _deliver(
        self, ending: dict[Job, list[Branch]], collect: Callable[[], dict[Branch, np.ndarray]]
    ) -> None:
        logits = collect()
        for job, ends in ending.items():
            job.rows |= {prompt: logits[end] for end in ends for prompt in end.prompts}
            if len(job.rows) == job.suffixes.sequences:
                job.settle(outcome(job, self.info.dtype))

    def _make_room(self, taken: list[Branch], served: list[Job]) -> None:
        """Empty the cache and halve the passes. Fail a job only when the least of it does not fit."""
        for branch in taken:
            branch.kv = branch.snapshot = None
        tokens = sum(len(branch.tokens) for branch in taken)
        if tokens <= SMALLEST_RETRY and not self.cache.bytes:
            # What a waiting job holds may be the cause, so the one that holds most goes.
            live = [job for job in self.jobs if job.ends and not job.future.done()]
            victim = max(live or served, key=lambda job: (_tokens_held(job), job in served))
            victim.settle(OutOfMemoryError(f"a request of {victim.tokens:,} tokens does not fit in memory"))
        self._uncached.update(self.cache.shrink(0))
        self._budget = min(self._budget, max(tokens // 2, SMALLEST_RETRY))

    def _sweep(self) -> None:
        """Forget settled and cancelled jobs, and the snapshots that nothing can resume from any more."""
        live = [job for job in self.jobs if not job.future.done()]
        if len(live) < len(self.jobs):
            self.jobs, self._budget = live, self.token_budget
        waiting = pending([end for job in self.jobs for end in job.ends])
        self._waiting = {branch.key: branch for branch in waiting if branch.key}
        needed = self._uncached.intersection(branch.parent for branch in waiting)
        for branch in self._uncached - needed:
            if branch not in self.cache:
                branch.snapshot = None
        self._uncached = needed
        self.totals.cache_bytes = self.cache.bytes


def outcome(job: Job, dtype: torch.dtype) -> np.ndarray | EngineError:
    """Of a job that has all its rows."""
    logits = np.stack([job.rows[prompt] for prompt in range(len(job.rows))])
    if np.isfinite(logits).all():
        return logits
    advice = "; float16 may have overflowed, so try bfloat16 or float32" * (dtype == torch.float16)
    return NumericalError(f"the model produced a logit that is not finite{advice}")


def _tokens_held(job: Job) -> int:
    return next((branch.end for branch in job.ends[0].lineage() if branch.done), 0)


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception class for it.
    signs = "out of memory", "can't allocate memory", "not enough memory"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in signs
    )
