"""A job as a series of bounded passes through transformers' own model."""

from collections.abc import Iterator
from dataclasses import dataclass

from engine.generic.model import GenericModel, Past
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
