"""The limits on a request's tokens, kept while its questions are still being tokenised."""

from bisect import bisect

from engine.errors import TooLongError
from engine.tokens import shared_length


def require_within(context: int, question: str, shared: int, own: int) -> None:
    if shared + own > context:
        raise TooLongError(
            f"The state and question {question!r} take {shared + own:,} tokens ({shared:,} + {own:,}), "
            f"and the model's context is {context:,}."
        )


class Tally:
    """Looks for what suffixes share only when their plain sum is over the limit, which is rare."""

    def __init__(self, prefix_length: int, limit: int) -> None:
        self._limit = limit
        self._at_most = prefix_length
        self._unexamined: list[list[int]] = []
        self._examined: list[list[int]] = []  # sorted, so that the longest match is a neighbour

    def add(self, suffix: list[int]) -> None:
        self._at_most += len(suffix)
        self._unexamined.append(suffix)
        while self._at_most > self._limit:
            if not self._unexamined:
                raise TooLongError(f"The request has more distinct tokens than the limit, {self._limit:,}.")
            self._at_most -= self._examine(self._unexamined.pop())

    def _examine(self, suffix: list[int]) -> int:
        """How many of its tokens the suffixes examined before it already hold."""
        at = bisect(self._examined, suffix)
        neighbours = self._examined[max(at - 1, 0) : at + 1]
        self._examined.insert(at, suffix)
        return max((shared_length(suffix, other) for other in neighbours), default=0)
