"""A private JSON Lines file of receipts and labels, which any number of writers append to."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from engine.datafiles import log
from engine.errors import SettingError

if sys.platform != "win32":
    import fcntl

# A record's first key is its kind, and that key's value is the version of its format.
RECEIPT, LABEL = "forkscore_receipt", "forkscore_label"
VERSION = 1

File = str | os.PathLike[str]
_OPENING = b'{"forkscore_'


def append(path: File, kind: str, records: Iterable[dict[str, Any]]) -> None:
    """Opens the file each time, so it may be moved away at any moment, and each thread has its own lock."""
    head = {kind: VERSION, "time": datetime.now(UTC).isoformat(timespec="milliseconds")}
    data = "".join(log.encode(head | record) + "\n" for record in records).encode()
    with log.open_private(path) as file:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            if sys.platform != "win32" and os.fstat(file.fileno()).st_mode & 0o077:
                os.fchmod(file.fileno(), 0o600)
            log.append(file, data)
        finally:
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process forked meanwhile


def create(path: File) -> None:
    """Fail now if `append` would, or if it would spoil a file that holds something else."""
    try:
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
                raise SettingError(f"{path} is not a regular file")
            next(read(path), None)
        except FileNotFoundError:
            pass
        append(path, RECEIPT, [])
    except OSError as error:
        raise SettingError(f"cannot write receipts to {path}: {error.strerror}") from error


def holds_records(path: File) -> bool:
    _, first = next(_lines(path, b""), (0, {}))
    return RECEIPT in first or LABEL in first


def read(path: File, kind: str = "") -> Iterator[tuple[int, dict[str, Any]]]:
    """The records of one kind, or of both, with their line numbers. Lines cut short are left out."""
    for line, record in _lines(path, b"" if kind != LABEL else LABEL.encode()):
        version = record.get(RECEIPT, record.get(LABEL))
        if version is None:
            _refuse_other_forms(path)
            raise SettingError(f"{path}, line {line}: this is not a receipt or a label")
        if version != VERSION:
            raise SettingError(
                f"{path}, line {line}: the format is version {version!r}, "
                f"and this forkscore reads version {VERSION}; upgrade it"
            )
        if not kind or kind in record:
            yield line, record


def _lines(path: File, containing: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """A line that is neither a JSON object nor the start of a record gives an empty one."""
    with open(path, "rb") as file:  # noqa: PTH123
        for entry in log.read(file, _OPENING, containing):
            yield entry.line, entry.fields


def _refuse_other_forms(path: File) -> None:
    from engine.datafiles.text import marked_encoding, refuse_binary

    with open(path, "rb") as file:  # noqa: PTH123
        refuse_binary(path, start := file.read(8))
    if (encoding := marked_encoding(start) or "utf-8") != "utf-8":
        raise SettingError(f"{path} is {encoding.upper()} text; receipts are read only as UTF-8")
