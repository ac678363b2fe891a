"""The one thread that owns the device, and the bounded queue in front of it."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import TYPE_CHECKING

from engine.errors import BusyError, UnavailableError
from engine.runtime.job import Job

if TYPE_CHECKING:
    from engine.runtime.scheduler import Scheduler

log = logging.getLogger("engine")

_TOKENS_PER_PLACE = 4096  # a longer job takes several places in the queue


class Worker:
    """Whatever has arrived when a pass ends may join the next. An idle worker starts at once."""

    def __init__(self, start: "Callable[[], Scheduler]", max_queue: int) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="forkscore")
        self.scheduler = self._thread.submit(start).result()
        self.unavailable: str | None = None  # why it takes no more work
        self.queued = 0  # places taken by unsettled jobs
        self._max_queue = max_queue
        self._lock = Lock()
        self._inbox: list[Job] = []
        self._running = False

    def submit(self, *jobs: Job) -> None:
        """Queue the jobs together. An empty queue takes any; otherwise they must fit."""
        places = sum(map(_places, jobs))
        with self._lock:
            if self.unavailable:
                raise UnavailableError(self.unavailable)
            if self.queued and self.queued + places > self._max_queue:
                raise BusyError("the engine's queue is full")
            self.queued += places
            for job in jobs:
                job.future.add_done_callback(self._releaser(_places(job)))
            self._inbox += jobs
            if not self._running:
                self._running = True
                self._thread.submit(self._work)

    def close(self) -> None:
        """Finish what is queued, then free the model."""
        with self._lock:
            self.unavailable = "the engine is closed"
        self._thread.shutdown()
        self.__dict__.pop("scheduler", None)

    def _releaser(self, places: int) -> Callable[[object], None]:
        def release(_: object) -> None:
            with self._lock:
                self.queued -= places

        return release

    def _work(self) -> None:
        scheduler, arrived = self.scheduler, []
        try:
            while True:
                with self._lock:
                    arrived, self._inbox = self._inbox, []
                    if not arrived and not scheduler.jobs:
                        self._running = False
                        return
                for job in arrived:
                    scheduler.admit(job)
                scheduler.step()
        except BaseException as error:  # the device's state is now unknown, so no later answer can be trusted
            log.exception("The device thread has stopped.")
            with self._lock:
                self.unavailable = f"the device thread has stopped: {type(error).__name__}: {error}"
                stranded = [*scheduler.jobs, *arrived, *self._inbox]
            for job in stranded:
                job.settle(UnavailableError(self.unavailable))


def _places(job: Job) -> int:
    return 1 + job.tokens // _TOKENS_PER_PLACE
