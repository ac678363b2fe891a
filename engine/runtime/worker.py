"""The one thread that owns the device, and the bounded queue in front of it."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import RLock, Thread, current_thread

from engine.errors import BusyError, UnavailableError
from engine.runtime.backend import Backend
from engine.runtime.job import Job
from engine.runtime.native import release_helpers

log = logging.getLogger("engine")

_TOKENS_PER_PLACE = 4096  # a longer job takes several places in the queue


class Worker:
    """Whatever has arrived when a pass ends may join the next. An idle worker starts at once."""

    def __init__(self, start: Callable[[], Backend], max_queue: int) -> None:
        self.unavailable: str | None = None  # why it takes no more work
        self.queued = 0  # places taken by unsettled jobs
        self._max_queue = max_queue
        self._lock = RLock()  # the garbage collector may call `close` on a thread that holds it
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()  # None closes
        self._starts, started = [start], Future[Backend]()
        self._thread = Thread(target=self._work, args=(started,), name="forkscore", daemon=True)
        self._thread.start()
        self.scheduler = started.result()
        self._on_cpu = self.scheduler.facts.device.type == "cpu"

    def submit(self, job: Job) -> None:
        """An empty queue takes any job; otherwise it must fit."""
        places = 1 + job.tokens // _TOKENS_PER_PLACE

        def release(_: object) -> None:
            with self._lock:
                self.queued -= places

        if self._on_cpu:
            release_helpers()
        with self._lock:
            if self.unavailable:
                raise UnavailableError(self.unavailable)
            if self.queued and self.queued + places > self._max_queue:
                raise BusyError("the engine's queue is full")
            self.queued += places
            job.future.add_done_callback(release)
            self._inbox.put(job)

    def close(self) -> None:
        """Finish what is queued, then free the model."""
        with self._lock:
            self.unavailable = "the engine is closed"
            self._inbox.put(None)
        if current_thread() is not self._thread:
            self._thread.join()
        self.__dict__.pop("scheduler", None)

    def _work(self, started: Future[Backend]) -> None:
        try:
            scheduler = self._starts.pop()()  # popped, to let go of the weights that it was given
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(scheduler)
        job, closing = None, False
        try:
            while scheduler.jobs or not closing:
                if scheduler.facts.device.type == "cpu" and not scheduler.jobs and self._inbox.empty():
                    release_helpers()
                while not self._inbox.empty() or not (scheduler.jobs or closing):
                    if job := self._inbox.get():
                        scheduler.admit(job)
                    closing |= job is None
                job = None
                scheduler.step()
        except BaseException as error:  # the device's state is now unknown, so no later answer can be trusted
            log.exception("The device thread has stopped.")
            with self._lock:
                self.unavailable = f"the device thread has stopped: {type(error).__name__}: {error}"
            unread = [self._inbox.get() for _ in range(self._inbox.qsize())]
            for stranded in filter(None, [job, *scheduler.jobs, *unread]):
                stranded.settle(UnavailableError(self.unavailable))
