"""Calls into glibc's allocator and GNU OpenMP that torch does not offer.

They do nothing without glibc, or when `may_tune_process` is false.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Lock, get_native_id

from engine.hardware import may_tune_process

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_SOFT_PAUSE = 1
_PF_FORKNOEXEC = 0x40
_MIB = 1 << 20


def keep_freed_memory() -> None:
    """Stop glibc from returning a layer's memory to the system, for the next layer to fault in again."""
    if mallopt := _function("mallopt"):
        # The thresholds are the largest that glibc would reach itself. The pad keeps one spare thread heap.
        for setting, size in (_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 64), (_TOP_PAD, 64):
            mallopt(setting, size * _MIB)


def has_openmp() -> bool:
    """Whether `start_helpers` and `release_helpers` have an effect. Call it after torch is imported."""
    return bool(_function("GOMP_parallel") and _function("omp_pause_resource_all"))


def start_helpers(team: int) -> None:
    """Give this thread an idle OpenMP team of that size, which lasts until `release_helpers`."""
    if parallel := _function("GOMP_parallel"):
        parallel(_function("getpid"), None, team, 0)  # any C function will do, if it has no effect


def release_helpers() -> None:
    """End the calling thread's OpenMP team, until it next needs one.

    Each thread that uses torch has a team. Once OpenMP's threads outnumber the cores, idle or not, all of
    them sleep between operators.
    """
    if (pause := _function("omp_pause_resource_all")) and not _survived_fork(get_native_id()):
        with _no_fork():
            pause(_SOFT_PAUSE)


@cache
def _no_fork() -> Lock:
    """A lock that `os.fork` waits for, since a thread that is ending holds MKL's allocator locked."""
    lock = Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _survived_fork(thread: int) -> bool:
    """Whether this thread called fork. Its OpenMP team did not survive, so ending the team would hang."""
    return thread == os.getpid() and _was_forked(thread)


@cache
def _was_forked(pid: int) -> bool:
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)


@cache
def _function(name: str) -> Callable[..., int] | None:
    usable = may_tune_process() and platform.libc_ver()[0] == "glibc"
    return getattr(ctypes.CDLL(None), name, None) if usable else None
