"""One caller's work, from submission to its logits."""

from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from engine.runtime.branch import Branch
from engine.tokens import TokenTree, shared_length

TokenIds = tuple[int, ...] | range


@dataclass(eq=False)
class Job:
    """The logits of `token_ids` after prefix + suffix, for every suffix. No suffix is empty."""

    prefix: list[int]
    suffixes: TokenTree
    token_ids: TokenIds
    cache_points: Sequence[int] = ()  # lengths of the prefix that a later job is likely to share
    preamble: int = 0  # the length of the prefix that all jobs share
    scope: str = ""  # jobs share computed tokens only within a scope

    # The fp32 logits [suffixes, token_ids]. Cancelling it stops the work that no other job needs.
    future: Future[np.ndarray] = field(default_factory=Future)
    cached_tokens: int = 0  # found in the prefix cache, or shared with a waiting job
    ends: list[Branch] = field(default_factory=list)  # the uncomputed branches that end its prompts
    rows: dict[int, np.ndarray] = field(default_factory=dict)  # the logits so far, by prompt

    @classmethod
    def of_prompts(cls, prompts: Sequence[list[int]], token_ids: TokenIds, scope: str = "") -> Self:
        """A job for whole prompts, none of them empty."""
        # A prefix that the first and the last in sorted order share is shared by all.
        first, last = min(prompts), max(prompts)
        shared = min(shared_length(first, last), min(map(len, prompts)) - 1)
        return cls(first[:shared], TokenTree(prompt[shared:] for prompt in prompts), token_ids, scope=scope)

    @cached_property
    def packed_prefix(self) -> "array[int]":
        return array("I", self.prefix)

    @property
    def tokens(self) -> int:
        """How many distinct tokens the job has."""
        return len(self.prefix) + self.suffixes.tokens

    def settle(self, outcome: np.ndarray | BaseException) -> None:
        """Give the caller its logits, or an error."""
        with suppress(InvalidStateError):  # the caller has cancelled
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


def stop_if_abandoned(jobs: Iterable[Job]) -> None:
    """Called between layers: abort the pass if all of its jobs are cancelled or settled."""
    if all(job.future.done() for job in jobs):
        raise CancelledError
