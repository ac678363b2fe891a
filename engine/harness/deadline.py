"""A gate's deadline: run a coroutine for a limited time, and cancel it if it is late."""

import asyncio
import os
import time
from collections.abc import Coroutine
from functools import cache
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from engine.errors import UnavailableError

T = TypeVar("T")


def within(seconds: float, work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` on a loop in the background, because a thread that is blocked cannot be cancelled."""
    loop, ended = _loop(os.getpid()), SimpleQueue[asyncio.Task[T]]()
    started: list[asyncio.Task[T]] = []

    def start() -> None:  # `run_coroutine_threadsafe` does the same, with slower locks
        started.append(loop.create_task(work))
        started[0].add_done_callback(ended.put)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.get(timeout=seconds)
    except BaseException as error:
        loop.call_soon_threadsafe(lambda: started[0].cancel())
        if isinstance(error, Empty):
            raise _late(seconds) from None
        raise
    if task.cancelled():  # not by the caller, so it is a failure like any other
        raise UnavailableError("the work was cancelled")
    return task.result()


async def awithin(seconds: float, work: Coroutine[Any, Any, T]) -> T:
    """`within` for an event loop. Unlike `asyncio.timeout`, it does not wait for `work` to clean up."""
    task, started = asyncio.ensure_future(work), time.perf_counter()
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done() or time.perf_counter() - started > seconds:  # work that blocks the loop ends late
            raise _late(seconds)
        return task.result()
    finally:
        task.cancel()


def _late(seconds: float) -> TimeoutError:
    return TimeoutError(f"no answer within the deadline of {seconds:g} s")


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """The background loop. It is cached by process id, because its thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="forkscore-deadline", daemon=True).start()
    return loop
