"""What this machine has: its devices, its cores and its container's limits."""

import os
from functools import cache


@cache
def may_tune_process() -> bool:
    """Whether the engine may change process-wide settings. FORKSCORE_TUNE_PROCESS=0 forbids it.

    They are glibc's allocator, OpenMP's teams, torch's thread count, the environment and the MPS memory cap.
    """
    return os.environ.get("FORKSCORE_TUNE_PROCESS") != "0"
