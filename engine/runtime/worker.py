"""The one thread that owns the device, and the bounded queue in front of it."""

import ctypes
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from queue import SimpleQueue
from threading import Event, RLock, Thread, current_thread

from engine.errors import BusyError, UnavailableError
from engine.hardware.cores import ContentionWatch, keep_within_quota
from engine.hardware.native import release_helpers
from engine.runtime.backend import Backend
from engine.runtime.job import Job

log = logging.getLogger("engine")

_TOKENS_PER_PLACE = 4096  # a longer job takes several places in the queue
_STOP_S = 10  # how long to wait after Ctrl-C for the running operator to end
_FORKED = (
    "the engine was loaded before this process forked, and its thread did not survive the fork. "
    "Load it in the child, or share one engine between threads"
)


class Worker:
    """Calls `start` on a new thread to load the model, then feeds the backend the jobs of any thread.

    Jobs that have arrived when a pass ends may join the next pass. An idle worker starts a job at once.
    """

    def __init__(self, start: Callable[[], Backend], max_queue: int) -> None:
        self._stopped: str | None = None  # why it takes no more work
        self._pid, self._loading = os.getpid(), True
        self.queued = 0  # places taken by unsettled jobs
        self._unsettled: dict[object, Job] = {}  # by future
        self._ended = Event()  # before Python 3.13, an interrupted `join` marks a live thread as ended
        self._max_queue = max_queue
        self._lock = RLock()  # the garbage collector may call `close` on a thread that holds it
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()  # None tells the thread to finish
        self._starts = [start]  # the thread pops it, which releases any weights that it refers to
        started = Future[Backend]()
        self._thread = Thread(target=self._run, args=(started,), name="forkscore", daemon=True)
        self._thread.start()
        try:
            self.scheduler = started.result()
        except BaseException:  # Ctrl-C, if the thread is still loading
            self._abandon()
            raise
        self._on_cpu = self.scheduler.info.device.type == "cpu"

    @property
    def unavailable(self) -> str | None:
        """Why it takes no more work, or None while it does."""
        return self._stopped if self._pid == os.getpid() else _FORKED

    def refuse_after_fork(self) -> None:
        """Raise in a forked child. Call it before taking a lock, which may have been held at the fork."""
        if self._pid != os.getpid():
            raise UnavailableError(_FORKED)

    def submit(self, job: Job) -> None:
        """Queue a job, whose future then gets the result. Raises `BusyError` if the queue has no room.

        An empty queue takes a job of any size.
        """
        places = 1 + job.tokens // _TOKENS_PER_PLACE
        if self._on_cpu:
            release_helpers()  # the caller's idle OpenMP threads would slow the device thread's
        with self._lock:
            if self._stopped:
                raise UnavailableError(self._stopped)
            if self.queued and self.queued + places > self._max_queue:
                raise BusyError("the engine's queue is full")
            self.queued += places
            self._unsettled[job.future] = job
            job.future.add_done_callback(partial(self._release, places))
            self._inbox.put(job)

    def _release(self, places: int, future: object) -> None:
        with self._lock:
            self.queued -= places
            self._unsettled.pop(future, None)

    def close(self) -> None:
        """Finish what is queued, then free the model. Ctrl-C meanwhile drops what is queued."""
        if self._pid != os.getpid():  # another thread may have held the lock at the fork
            return
        with self._lock:
            self._stopped = "the engine is closed"
            self._inbox.put(None)
        if current_thread() is not self._thread:
            try:
                self._ended.wait()
            except KeyboardInterrupt:
                self._drop_work()
                raise
            self._thread.join()
        self.__dict__.pop("scheduler", None)

    def _drop_work(self) -> None:
        """Fail every job and wait for the thread: exiting while it is inside torch aborts the process."""
        deadline = time.monotonic() + _STOP_S
        while not self._ended.is_set() and time.monotonic() < deadline:
            with suppress(KeyboardInterrupt):
                for job in list(self._unsettled.values()):
                    job.settle(UnavailableError("the engine was interrupted while it closed"))
                self._ended.wait(deadline - time.monotonic())

    def _abandon(self) -> None:
        """Interrupt the load, and wait for the thread."""
        with self._lock:
            if self._loading:
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))
        self.close()

    def _run(self, started: Future[Backend]) -> None:
        try:
            self._work(started)
        finally:
            self._ended.set()

    def _work(self, started: Future[Backend]) -> None:
        with ExitStack() as stack:
            try:
                try:
                    watch = stack.enter_context(closing(ContentionWatch(keep_within_quota())))
                    watch.computing.set()
                    scheduler = self._starts.pop()()
                finally:
                    with self._lock:
                        self._loading = False
            except BaseException as error:
                started.set_exception(error)
                return
            started.set_result(scheduler)
            self._serve(scheduler, watch)

    def _serve(self, scheduler: Backend, watch: ContentionWatch) -> None:
        """Admit every job that has arrived, run one step, and repeat. Blocks on the inbox when idle."""
        on_cpu = scheduler.info.device.type == "cpu"
        job, closed = None, False
        try:
            watch.computing.clear()
            while scheduler.jobs or not closed:
                if on_cpu and not scheduler.jobs and self._inbox.empty():
                    watch.computing.clear()
                    release_helpers()
                while not self._inbox.empty() or not (scheduler.jobs or closed):
                    if job := self._inbox.get():
                        scheduler.admit(job)
                    closed |= job is None
                job = None  # an idle thread must not keep the last job alive
                if on_cpu:
                    watch.wake()
                scheduler.step()
        except BaseException as error:  # the device's state is now unknown, so no later answer can be trusted
            log.exception("The device thread has stopped.")
            with self._lock:
                self._stopped = f"the device thread has stopped: {type(error).__name__}: {error}"
            unread = [self._inbox.get() for _ in range(self._inbox.qsize())]
            for stranded in filter(None, [job, *scheduler.jobs, *unread]):
                stranded.settle(UnavailableError(self._stopped))
