"""Tokenising off the event loop, in a way that stops when its task is cancelled."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

_T = TypeVar("_T")
_ABANDONED: ContextVar[Event | None] = ContextVar("abandoned", default=None)


async def off_loop(work: Callable[..., _T], *arguments: object) -> _T:
    """Like `asyncio.to_thread`, but once cancelled, `work` ends at its next `stop_if_abandoned`."""
    abandoned = Event()

    def watched() -> _T:
        _ABANDONED.set(abandoned)  # in this call's own copy of the context
        return work(*arguments)

    try:
        return await asyncio.to_thread(watched)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    """Raise CancelledError if the `off_loop` call that runs this thread was cancelled."""
    if (abandoned := _ABANDONED.get()) and abandoned.is_set():
        raise CancelledError
