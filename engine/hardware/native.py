"""Calls into glibc's allocator and GNU OpenMP that torch does not offer. Off Linux they do nothing."""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import get_native_id

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_SOFT_PAUSE = 1
_PF_FORKNOEXEC = 0x40
_MIB = 1 << 20


def keep_freed_memory() -> None:
    """glibc would hand a layer's memory back to the system, and the next layer would fault it in again."""
    if mallopt := _function("mallopt"):
        # The most that glibc reaches by itself, but for the pad, which spares one of a thread's heaps.
        for setting, size in (_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 64), (_TOP_PAD, 64):
            mallopt(setting, size * _MIB)


def has_openmp() -> bool:
    """Whether the two functions below have an effect. Call it after torch is imported."""
    return bool(_function("GOMP_parallel") and _function("omp_pause_resource_all"))


def start_helpers(team: int) -> None:
    """Give this thread an idle OpenMP team of that size, which lasts until `release_helpers`."""
    if parallel := _function("GOMP_parallel"):
        parallel(_function("getpid"), None, team, 0)  # any C function will do, if it has no effect


def release_helpers() -> None:
    """End the OpenMP threads that serve this one, until it next needs them.

    Each thread that uses torch has its own. Once they outnumber the cores, idle or not, all of them sleep
    between operators.
    """
    if (pause := _function("omp_pause_resource_all")) and not _survived_fork(get_native_id()):
        pause(_SOFT_PAUSE)


def _survived_fork(thread: int) -> bool:
    """The thread that called fork keeps its OpenMP team in name only, and would wait for it forever."""
    return thread == os.getpid() and _was_forked(thread)


@cache
def _was_forked(pid: int) -> bool:
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)


@cache
def _function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if platform.libc_ver()[0] == "glibc" else None
