"""Moved to engine.datafiles.progress."""

from engine.datafiles.progress import with_progress

__all__ = ["with_progress"]
