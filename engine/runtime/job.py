"""One caller's work, from submission to its logits."""

from array import array
from collections.abc import Sequence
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
    preamble: int = 0  # the length that all jobs share
    scope: str = ""  # jobs share computed tokens only within a scope

    # The fp32 logits [suffixes, token_ids]. Cancelling it stops the work that no other job needs.
    future: Future[np.ndarray] = field(default_factory=Future)
    cached_tokens: int = 0
    ends: list[Branch] = field(default_factory=list)  # the branches whose logits are still to come
    rows: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of_prompts(cls, prompts: Sequence[list[int]], token_ids: TokenIds, scope: str = "") -> Self:
        """A job for whole prompts, none of them empty."""
        # What the first and the last in sorted order share, all do.
        first, last = min(prompts), max(prompts)
        shared = min(shared_length(first, last), min(map(len, prompts)) - 1)
        return cls(first[:shared], TokenTree(prompt[shared:] for prompt in prompts), token_ids, scope=scope)

    @cached_property
    def packed_prefix(self) -> "array[int]":
        return array("I", self.prefix)

    @property
    def tokens(self) -> int:
        """Distinct tokens."""
        return len(self.prefix) + self.suffixes.tokens

    def settle(self, outcome: np.ndarray | BaseException) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


def stop_if_abandoned(jobs: Sequence[Job]) -> None:
    """Between layers, end a pass that none of its jobs waits for."""
    if all(job.future.done() for job in jobs):
        raise CancelledError
