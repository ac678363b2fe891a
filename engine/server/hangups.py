"""SIGHUP as a request to reload. Quick to import, so that it is caught before a model starts to load."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Thread
from typing import Self

from engine.errors import EngineError

logger = logging.getLogger("engine")

# Each function reloads the thing that its key names. It returns a summary, or raises and changes nothing.
Reloads = dict[str, Callable[[], str]]


class Hangups:
    """A context that queues each SIGHUP, in place of letting it end the process."""

    def __init__(self) -> None:
        self._pending = SimpleQueue[bool]()  # a signal handler may use it; False ends the thread

    def __enter__(self) -> Self:
        if sys.platform != "win32":
            self._before = signal.signal(signal.SIGHUP, lambda *_: self._pending.put(True))
            signal.siginterrupt(signal.SIGHUP, False)  # native code that reads weights may not retry a call
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, self._before)

    @contextmanager
    def reloading(self, reloads: Reloads) -> Iterator[None]:
        """Act now on a signal that came earlier, and on later ones in a thread, while requests go on."""

        def watch() -> None:
            while self._next():
                reload(reloads)

        if not self._pending.empty() and self._next():
            reload(reloads)
        Thread(target=watch, name="forkscore-reload", daemon=True).start()
        try:
            yield
        finally:
            self._pending.put(False)

    def _next(self) -> bool:
        """Wait for a signal, or return False at the end. Signals that have piled up count as one."""
        while (wanted := self._pending.get()) and not self._pending.empty():
            pass
        return wanted


def reload(reloads: Reloads) -> None:
    """Run each reload even if another fails, so that a bad calibration cannot keep a revoked key in use."""
    if not reloads:
        logger.warning("SIGHUP: there is no --api-keys-file or --calibration to reload")
    for what, step in reloads.items():
        try:
            loaded = step()
        except Exception as error:
            cause = error if isinstance(error, EngineError | OSError) else type(error).__name__
            logger.error("kept the old %s: %s", what, cause)
        else:
            with suppress(OSError):  # the signal may have come from a terminal that closed
                print(f"Reloaded the {what}: {loaded}", file=sys.stderr)
