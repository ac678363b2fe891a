"""Asking a decider many requests, as `batch`, `eval`, `calibrate` and `replay` do."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import tee

from engine.deciders.decider import Decider, adapted
from engine.errors import EngineError, RequestError
from engine.schema import Request, Response


def answer_many(
    decider: Decider,
    requests: Iterable[Request | RequestError],
    concurrency: int,
    on_error: Callable[[Request, EngineError], Response | EngineError] | None = None,
) -> Generator[Response | EngineError, None, None]:
    """Yield the reply to each request, in order, reading only a little ahead.

    requests: with `on_error`, an error may stand in for a request that could not be read, and is yielded.
    concurrency: the most calls at once. An engine ignores it, and fills its own forward passes.
    on_error: gives the outcome of a request that failed, or raises to stop at once. Without it, an error is
        raised in its turn, after the calls under way have ended.
    """
    if not on_error and hasattr(decider, "system_one_many"):
        yield from decider.system_one_many(requests)
        return
    if on_error and hasattr(decider, "outcomes"):
        requests, read_ahead = tee(requests)
        with closing(decider.outcomes(read_ahead)) as outcomes:
            for request, outcome in zip(requests, outcomes, strict=True):
                # An engine refuses a request before any compute, so its RequestError is final.
                if isinstance(request, Request) and not isinstance(outcome, Response | RequestError):
                    outcome = on_error(request, outcome)
                yield outcome
        return

    def ask(request: Request | RequestError) -> Response | EngineError:
        if not isinstance(request, Request):
            return request
        try:
            return adapted(decider).answer(request)
        except EngineError as error:
            if not on_error:
                raise
            return on_error(request, error)

    pool, calls = ThreadPoolExecutor(concurrency), deque[Future[Response | EngineError]]()
    try:
        for request in requests:
            calls.append(pool.submit(ask, request))
            # More calls are queued than run, so that one slow request leaves no thread idle.
            while calls and (len(calls) > 4 * concurrency or calls[0].done()):
                yield calls.popleft().result()
        while calls:
            yield calls.popleft().result()
    except EngineError:
        pool.shutdown(wait=not on_error, cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
