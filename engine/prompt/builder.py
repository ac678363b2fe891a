"""A request's prompts as one prefix and many suffixes, with the limits checked as each prompt is added."""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass

from engine.errors import TooLongError
from engine.readout.answers import Correction
from engine.tokens import shared_length


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenised request. Row `i` of its logits is those of `labels[i]` after `prefix + suffixes[i]`."""

    prefix: list[int]
    suffixes: list[list[int]]  # none is empty
    labels: list[list[int]]  # in the order of the question's own options, however the suffix lists them
    suffix_counts: list[int]  # per question, how many consecutive suffixes are its own
    corrections: list[Correction]  # per question
    cache_points: list[int]  # rising lengths of `prefix` at which a later request is likely to diverge


class PromptBuilder:
    """Collects one request's prompts. The prefix is the longest that all their stems share."""

    def __init__(self, context: int, max_tokens: int) -> None:
        self.prefix: list[int] = []
        self._context, self._max_tokens = context, max_tokens
        self._suffixes: list[list[int]] = []
        self._labels: list[list[int]] = []
        self._counts: dict[str, int] = defaultdict(int)  # by question id

    def add(self, name: str, stem: list[int], rest: list[int], label_rows: list[list[int]]) -> None:
        """Add the prompt `stem + rest` for question `name`. Each label row gives one row of logits."""
        length = len(stem) + len(rest)
        if length > self._context:
            raise TooLongError(
                f"The state and question {name!r} take {length:,} tokens ({len(stem):,} + {len(rest):,}), "
                f"and the model's context is {self._context:,}."
            )
        suffix = rest if stem is self.prefix and rest else self._fork(stem, rest)
        self._counter.add(suffix)
        rows = len(label_rows)
        self._suffixes += [suffix] * rows  # they become one leaf of the tree
        self._labels += map(list, label_rows)
        self._counts[name] += rows

    def build(self, corrections: list[Correction], cache_points: list[int]) -> Prompt:
        counts = list(self._counts.values())
        return Prompt(self.prefix, self._suffixes, self._labels, counts, corrections, cache_points)

    def _fork(self, stem: list[int], rest: list[int]) -> list[int]:
        """Shorten the prefix to what it shares with `stem`, and return the prompt's non-empty remainder."""
        known = self.prefix if self._suffixes else stem
        shared = min(shared_length(known, stem), len(stem) + len(rest) - 1)
        if shared < len(known) or not self._suffixes:
            self.prefix = known if shared == len(known) else known[:shared]
            self._suffixes = [known[shared:] + suffix for suffix in self._suffixes]
            self._counter = _DistinctTokenCounter(shared, self._max_tokens)
            for suffix in self._suffixes:
                self._counter.add(suffix)
        return stem[shared:] + rest


class _DistinctTokenCounter:
    """Enforces the limit on distinct tokens.

    It looks for what suffixes share only while their plain sum is over the limit, which is rare.
    """

    def __init__(self, prefix_length: int, limit: int) -> None:
        self._limit = limit
        self._upper_bound = prefix_length
        self._unexamined: list[list[int]] = []
        self._examined: list[list[int]] = []  # sorted, so that the longest match is a neighbour

    def add(self, suffix: list[int]) -> None:
        self._upper_bound += len(suffix)
        self._unexamined.append(suffix)
        while self._upper_bound > self._limit:
            if not self._unexamined:
                raise TooLongError(f"The request has more distinct tokens than the limit, {self._limit:,}.")
            self._upper_bound -= self._examine(self._unexamined.pop())

    def _examine(self, suffix: list[int]) -> int:
        """How many of its tokens the suffixes examined before it already hold."""
        at = bisect(self._examined, suffix)
        neighbours = self._examined[max(at - 1, 0) : at + 1]
        self._examined.insert(at, suffix)
        return max((shared_length(suffix, other) for other in neighbours), default=0)
