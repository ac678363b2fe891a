"""A time limit on blocking work, without asyncio, which is slow to import."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

_T = TypeVar("_T")


def within(limit: float, work: Callable[[], _T]) -> _T:
    """One clock for all of `work`: a socket's own timeout starts again with every byte."""
    outcome: SimpleQueue[_T | Exception] = SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put(work())
        except Exception as error:
            outcome.put(error)

    Thread(target=attempt, daemon=True).start()
    try:
        result = outcome.get(timeout=limit)
    except Empty:
        raise TimeoutError(f"the deadline of {limit:g} s passed") from None
    if isinstance(result, Exception):
        raise result
    return result
