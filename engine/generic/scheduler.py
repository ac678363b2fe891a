"""The generic path's scheduler, which runs each job as a series of bounded passes."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass

import torch

from engine.errors import ModelError
from engine.generic.model import GenericModel, Past
from engine.hardware.devices import is_out_of_memory
from engine.runtime.backend import SMALLEST_RETRY, Backend, ModelInfo, retry_budget
from engine.runtime.job import Job, stop_if_abandoned
from engine.tokens import TokenTree

# Each row of a batch has its own copy of the state's cache, and a row of logits as wide as the vocabulary.
COPY_BYTES_PER_TOKEN = 256 << 10  # per token of the budget: 1 GiB of copies for a budget of 4,096
MAX_ROWS = 64


@dataclass(frozen=True)
class Suffix:
    """The tokens after a job's prefix in one or more identical prompts."""

    tokens: list[int]
    prompts: list[int]  # their indices in the job


def distinct_suffixes(tree: TokenTree) -> list[Suffix]:
    """The tree's distinct sequences, shortest first, so that a batch of neighbours needs little padding."""
    found, stack = [], [(tree.root, list[int]())]
    while stack:
        node, above = stack.pop()
        tokens = above + node.tokens
        if node.prompts:
            found.append(Suffix(tokens, node.prompts))
        stack += ((child, tokens) for child in node.children.values())
    return sorted(found, key=lambda suffix: len(suffix.tokens))


@dataclass(frozen=True)
class JobPasses:
    """Two ways to fill `job.rows`. Each is a generator that runs a pass, then yields its number of tokens."""

    model: GenericModel
    job: Job
    budget: int

    def whole(self, suffixes: list[Suffix]) -> Iterator[int]:
        """One prompt a pass, with no cache and no padding: right for any model."""
        for suffix in suffixes:
            yield self._answer([Suffix(self.job.prefix + suffix.tokens, suffix.prompts)], None)

    def forked(self, suffixes: list[Suffix]) -> Iterator[int]:
        """Prefill the prefix once, in chunks. Then run batches of suffixes on copies of its cache."""
        prefix = self.job.prefix
        if len(suffixes) == 1:
            prefix, suffixes = [], [Suffix(prefix + suffixes[0].tokens, suffixes[0].prompts)]
        state = None
        for start in range(0, len(prefix), self.budget):
            chunk = prefix[start : start + self.budget]
            state = self._extend(state, chunk)
            yield len(chunk)
        copies = self.budget * COPY_BYTES_PER_TOKEN // max(state.bytes(), 1) if state else MAX_ROWS
        for batch in self._batches(suffixes, min(copies, MAX_ROWS)):
            yield from self._batch(batch, state)

    def _batches(self, suffixes: list[Suffix], most_rows: int) -> Iterator[list[Suffix]]:
        batch: list[Suffix] = []
        for suffix in suffixes:
            if batch and (len(batch) >= most_rows or (len(batch) + 1) * len(suffix.tokens) > self.budget):
                yield batch
                batch = []
            batch.append(suffix)
        yield batch

    def _batch(self, batch: list[Suffix], state: Past | None) -> Iterator[int]:
        past = state.fork(len(batch)) if state else None
        tokens = batch[0].tokens
        while len(tokens) > self.budget:  # such a suffix is alone in its batch
            past, tokens = self._extend(past, tokens[: self.budget]), tokens[self.budget :]
            yield self.budget
        count = self._answer([Suffix(tokens, batch[0].prompts), *batch[1:]], past)
        del past  # free the copies, since other jobs run while this generator is suspended
        yield count

    def _extend(self, past: Past | None, tokens: list[int]) -> Past | None:
        return self.model.forward([tokens], (), past, keep=True, before_layer=self._stop_if_abandoned)[1]

    def _answer(self, batch: list[Suffix], past: Past | None) -> int:
        rows = [suffix.tokens for suffix in batch]
        logits, _ = self.model.forward(rows, self.job.token_ids, past, before_layer=self._stop_if_abandoned)
        for suffix, row in zip(batch, logits.numpy(), strict=True):
            self.job.rows |= dict.fromkeys(suffix.prompts, row)
        return sum(map(len, rows))

    def _stop_if_abandoned(self) -> None:
        stop_if_abandoned([self.job])


@dataclass
class _JobState:
    passes: Iterator[int]  # a suspended generator, which holds the job's KV cache
    budget: int
    left: int  # tokens to compute
    held: int = 0  # about how many tokens its cache has


class GenericScheduler(Backend):
    """Runs one job in each pass, and keeps nothing from one job to the next."""

    def __init__(self, model: GenericModel, info: ModelInfo, token_budget: int, forks_up_to: int) -> None:
        super().__init__(info, token_budget)
        self.model = model
        self.forks_up_to = forks_up_to  # a job with a longer prompt runs each prompt whole
        self._states: dict[Job, _JobState] = {}  # oldest first

    def admit(self, job: Job) -> None:
        self._begin(job, self.token_budget)
        self.jobs.append(job)

    def step(self) -> None:
        self._prune()
        if self.jobs:
            job, *_ = self._by_priority({job: state.left for job, state in self._states.items()})
            self._note_turn(oldest=self.jobs[0], served=[job])
            self._advance(job)
            self._prune()

    def _begin(self, job: Job, budget: int) -> None:
        """Start the job, or start it again without the suffixes already answered."""
        suffixes = [suffix for suffix in distinct_suffixes(job.suffixes) if suffix.prompts[0] not in job.rows]
        passes, own = JobPasses(self.model, job, budget), sum(len(suffix.tokens) for suffix in suffixes)
        if len(job.prefix) + len(suffixes[-1].tokens) <= self.forks_up_to:
            method, prefills = passes.forked, 1
        else:
            method, prefills = passes.whole, len(suffixes)
        self._states[job] = _JobState(method(suffixes), budget, prefills * len(job.prefix) + own)

    def _advance(self, job: Job) -> None:
        state = self._states[job]
        try:
            tokens = next(state.passes)
        except CancelledError:
            return
        except Exception as error:
            if is_out_of_memory(error):
                self._make_room(job, state.budget)
            elif isinstance(error, torch.AcceleratorError):
                raise
            else:  # the model keeps nothing between passes, so other jobs are unharmed
                job.settle(ModelError(f"the model failed on this request: {type(error).__name__}: {error}"))
            return
        state.left -= tokens
        state.held = min(state.held + tokens, len(job.prefix))
        self.totals.count_pass(1, tokens)
        self._settle_if_answered(job)

    def _make_room(self, job: Job, budget: int) -> None:
        """A pass ran out of memory and left its cache half written: restart the job in smaller passes."""
        if budget <= SMALLEST_RETRY:
            self._fail_largest({other: state.held for other, state in self._states.items()}, [job])
        self._begin(job, retry_budget(budget, budget // 4))

    def _prune(self) -> None:
        if self._drop_settled():
            self._states = {job: self._states[job] for job in self.jobs}
