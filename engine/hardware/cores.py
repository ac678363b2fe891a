"""Sharing the CPU with other processes, and keeping within a container's quota.

OpenMP's threads spin between operators, which is up to 1.6 times as fast as sleeping on an idle machine.
On a busy one they spend their time slices waiting for a teammate that is not running, and a pass takes
many times as long as on one thread. So they must sleep then, and only then.

The wait policy is read once, when torch is imported. But GNU OpenMP also stops spinning whenever its
threads outnumber the cores (see GOMP_SPINCOUNT in its manual), and an idle team of spare threads brings
that about. The number of threads that compute stays the same, and so do the results.
"""

import os
import time
from dataclasses import dataclass
from math import ceil
from threading import Event, Thread
from typing import Self

import psutil

from engine.hardware import cgroup, may_tune_process, native

_WINDOW = 0.1  # seconds; the kernel reports CPU time in hundredths


def quota() -> float | None:
    """How many cores' worth of time this process's control groups allow, if they set a limit."""
    limits = (
        cgroup.numbers(group, "cpu.max") or cgroup.numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in cgroup.groups("cpu")
    )
    return min((allowed / period for allowed, period in filter(None, limits)), default=None)


def keep_within_quota() -> int:
    """Lower torch's thread count to the quota, unless OMP_NUM_THREADS sets it. Returns the count."""
    import torch

    cores = quota() if may_tune_process() else None
    if cores and ceil(cores) < torch.get_num_threads() and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(ceil(cores))
    return torch.get_num_threads()


def _may_start(threads: int) -> bool:
    """Whether a container's task limit leaves ample room. OpenMP exits if a thread cannot start."""
    counts = (cgroup.numbers(group, "pids.max", "pids.current") for group in cgroup.groups("pids"))
    return all(2 * threads <= limit - running for limit, running in filter(None, counts))


@dataclass(frozen=True)
class CpuUse:
    """A reading of the CPU time that other processes have used on the cores where this one may run."""

    at: float
    cores: int
    others: float  # seconds; only differences mean anything

    @classmethod
    def now(cls) -> Self:
        allowed = os.sched_getaffinity(0)
        times = [core for index, core in enumerate(psutil.cpu_times(percpu=True)) if index in allowed]
        busy = sum(core.user + core.nice + core.system for core in times)
        return cls(time.monotonic(), len(allowed), busy - time.process_time())

    def is_contended(self, since: Self, threads: int) -> bool:
        """Whether other processes left too few cores for that many threads, allowing for noise."""
        free = self.cores - (self.others - since.others) / (self.at - since.at)
        return free < threads - max(0.4, 0.1 * threads)


class ContentionWatch:
    """A thread that makes OpenMP's threads sleep between operators while other processes need the cores.

    It takes readings only while `computing` is set, or until the contention that it found has ended.
    """

    def __init__(self, threads: int) -> None:
        self.computing, self._closed, self._threads = Event(), Event(), threads
        self._thread = Thread(target=self._watch, name="forkscore-cores", daemon=True)
        if threads > 1 and native.has_openmp():
            self._thread.start()

    def wake(self) -> None:
        """Set `computing`, from the thread that is about to compute."""
        if not self.computing.is_set():
            # Start the OpenMP team first. If the watcher held a core, two of the team could share another.
            native.start_helpers(self._threads)
            self.computing.set()

    def close(self) -> None:
        self._closed.set()
        self.computing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        before, sleeping = CpuUse.now(), False
        while not self._closed.wait(_WINDOW):
            now = CpuUse.now()
            contended = now.is_contended(before, self._threads)
            if contended and not sleeping:
                # An idle team of this size brings OpenMP's threads to one more than the cores.
                team = max((os.cpu_count() or 0) - self._threads, 0) + 2
                if _may_start(team):
                    native.start_helpers(team)
            elif sleeping and not contended:
                native.release_helpers()
            before, sleeping = now, contended
            if not (sleeping or self.computing.is_set()):
                self.computing.wait()
                before = CpuUse.now()
        native.release_helpers()
