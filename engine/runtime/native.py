"""Two habits of Linux's C libraries that each slow a pass on the CPU by a fifth or more."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_SOFT_PAUSE = 1
_MIB = 1 << 20


def keep_freed_memory() -> None:
    """glibc would hand a layer's memory back to the system, and the next layer would fault it in again."""
    if mallopt := _function("mallopt"):
        # The most that glibc reaches by itself, but for the pad, which spares one of a thread's heaps.
        for setting, size in (_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 64), (_TOP_PAD, 64):
            mallopt(setting, size * _MIB)


def release_helpers() -> None:
    """End the OpenMP threads that serve this one, until it next needs them.

    Each thread that uses torch has its own. Once they outnumber the cores, idle or not, all of them sleep
    between operators.
    """
    if pause := _function("omp_pause_resource_all"):
        pause(_SOFT_PAUSE)


@cache
def _function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if platform.libc_ver()[0] == "glibc" else None
