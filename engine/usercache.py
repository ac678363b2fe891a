"""The user's cache folder, for results that the engine can compute again."""

import os
from pathlib import Path


def user_cache() -> Path:
    """`forkscore` under $XDG_CACHE_HOME or ~/.cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forkscore"
