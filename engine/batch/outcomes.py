"""Putting rows to a decider: a reply or an error for each, in order. A fault of the decider is raised."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import tee
from typing import TYPE_CHECKING, cast

from engine.batch.items import Item
from engine.deciders.decider import Decider
from engine.errors import (
    EngineError,
    ModelError,
    NumericalError,
    OutOfMemoryError,
    RequestError,
    TooLongError,
)
from engine.schema import Noul, Request, Response

if TYPE_CHECKING:
    from engine.core import Engine

Outcome = tuple[Item, Response | EngineError]

# A row can cause these, but so can a broken model, a full device or a server's own settings.
_SUSPECT = (RequestError, OutOfMemoryError, NumericalError, ModelError)


def probe(decider: Decider) -> Response:
    """A request that any working decider answers."""
    return decider.system_one("The door is open.", {"open": Noul(instructions="Is the door open?")})


def outcomes(decider: Decider, items: Iterable[Item], concurrency: int) -> Generator[Outcome, None, None]:
    """`concurrency` is the most calls at once to a decider that does no batching of its own."""
    if hasattr(decider, "outcomes"):
        return _in_passes(cast("Engine", decider), items)
    return _in_threads(decider, items, concurrency)


def _retry(decider: Decider, request: Request, error: EngineError) -> Response | EngineError:
    """A row is to blame only if the decider works and the row fails again."""
    if isinstance(error, TooLongError):
        return error
    probe(decider)
    try:
        return decider.system_one(request.state, request.questions)
    except _SUSPECT as again:
        probe(decider)  # it may have broken just now
        return again


def _in_threads(decider: Decider, items: Iterable[Item], concurrency: int) -> Generator[Outcome, None, None]:
    def ask(item: Item) -> Outcome:
        if not isinstance(request := item.request, Request):
            return item, request
        try:
            return item, decider.system_one(request.state, request.questions)
        except _SUSPECT as error:
            return item, _retry(decider, request, error)

    pool, ahead = ThreadPoolExecutor(concurrency), deque[Future[Outcome]]()
    try:
        for item in items:
            ahead.append(pool.submit(ask, item))
            # More are queued than run, so that one slow row leaves no thread idle.
            while ahead and (len(ahead) > 4 * concurrency or ahead[0].done()):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _in_passes(engine: "Engine", items: Iterable[Item]) -> Generator[Outcome, None, None]:
    items, ahead = tee(items)
    with closing(engine.outcomes(item.request for item in ahead)) as results:
        for item, result in zip(items, results, strict=True):
            if isinstance(result, Response | RequestError):
                yield item, result
            elif isinstance(result, _SUSPECT):
                yield item, _retry(engine, cast(Request, item.request), result)
            else:
                raise result
