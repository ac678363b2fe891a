"""The SHA-256 of a large file without reading it again: from its name in the hub's cache, or remembered."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from engine.usercache import user_cache

_SHA256 = re.compile("[0-9a-f]{64}")
_SMALL_BYTES = 1 << 18  # hashing these takes no longer than looking them up
# A file's times can be this coarse, so a second edit that soon after the first could leave them unchanged.
_CLOCK_STEP_NS = 2 * 10**9


def file_hash(path: Path) -> str:
    """The file's SHA-256, in hex."""
    status = path.stat()
    if status.st_size <= _SMALL_BYTES:
        return _read_hash(path)
    if known := _hub_hash(path, status) or _recall(path, status):
        return known
    settled = all(
        abs(time.time_ns() - at) > _CLOCK_STEP_NS for at in (status.st_mtime_ns, status.st_ctime_ns)
    )
    digest = _read_hash(path)
    if settled:
        _remember(path, status, digest)
    return digest


def _read_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hub_hash(path: Path, status: os.stat_result) -> str | None:
    """The hash in the name of a blob in the hub's cache, which `snapshots/COMMIT/NAME` links to.

    A link is made once its blob is complete, so a blob that is newer than any of its links has been edited.
    """
    if not path.is_symlink():
        return None
    target = path.readlink()  # one step only: the blob may itself link to a store with other names
    blob = Path(os.path.normpath(path.absolute().parent / target))
    snapshots = blob.parent.with_name("snapshots") if blob.parent.name == "blobs" else None
    if not (snapshots and _SHA256.fullmatch(blob.name) and path.absolute().is_relative_to(snapshots)):
        return None
    name = Path(*path.absolute().relative_to(snapshots).parts[1:])
    links = (commit / name for commit in snapshots.iterdir())
    made = [link.lstat() for link in links if link.is_symlink() and link.readlink() == target]
    intact = all(status.st_mtime_ns <= x.st_mtime_ns and status.st_ctime_ns <= x.st_ctime_ns for x in made)
    return blob.name if intact else None


def _entry(path: Path, status: os.stat_result) -> Path:
    """Where the hash is remembered. The key includes the ctime, which a program cannot set back."""
    key = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return user_cache() / "sha256" / hashlib.sha256(ascii(key).encode()).hexdigest()


def _recall(path: Path, status: os.stat_result) -> str | None:
    """A remembered hash. Entries need no lock: writers agree, and a half-written one is only a miss."""
    with suppress(OSError, RuntimeError, ValueError):  # RuntimeError: the user has no home
        if _SHA256.fullmatch(digest := _entry(path, status).read_text()):
            return digest
    return None


def _remember(path: Path, status: os.stat_result, digest: str) -> None:
    with suppress(OSError, RuntimeError):  # with nowhere to write, the next load reads the file again
        entry = _entry(path, status)
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
