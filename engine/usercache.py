"""Where the engine keeps what it can compute again."""

import os
from pathlib import Path


def user_cache() -> Path:
    """The folder may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forkscore"
