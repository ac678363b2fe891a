"""Many calls at once to a decider that does no batching of its own, as `batch` and `eval` make them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def in_threads(ask: Callable[[_T], _R], items: Iterable[_T], concurrency: int) -> Generator[_R, None, None]:
    """Like `Executor.map`, but it reads only a little ahead, and closing it waits for no call."""
    pool, calls = ThreadPoolExecutor(concurrency), deque[Future[_R]]()
    try:
        for item in items:
            calls.append(pool.submit(ask, item))
            # More calls are queued than run, so that one slow request leaves no thread idle.
            while calls and (len(calls) > 4 * concurrency or calls[0].done()):
                yield calls.popleft().result()
        while calls:
            yield calls.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
