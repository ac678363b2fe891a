"""A JSON Lines file that is appended to, where a kill or a full disk can cut a line short.

Receipts, batch's replies and eval's saved answers are such logs. The hook imports this, so it imports little.
"""

import json
import os
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

File = str | os.PathLike[str]

_PADDING = b"\0 \t\r\n" + BOM_UTF8  # a power cut can leave zeros, and an editor a byte-order mark

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode
_decode_prefix = json.JSONDecoder().raw_decode


class LogLine(NamedTuple):
    """A record, and where it is in the file."""

    line: int  # from 1
    start: int  # in bytes
    size: int  # in bytes, without the newline
    fields: dict[str, Any]  # empty for a line that is neither a JSON object nor the start of a record


def open_private(path: File) -> BinaryIO:
    """Open a log for `append`. Only its owner can read a new file."""
    return open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


def encode_lines(records: Iterable[dict[str, Any]]) -> bytes:
    """ASCII JSON, one record to a line. A value that JSON has no type for is stored as text."""
    return "".join(encode(record) + "\n" for record in records).encode()


def append(file: BinaryIO, lines: bytes) -> int:
    """Write whole lines, on a new line if the last was cut short. Returns where they start."""
    if (start := file.seek(0, os.SEEK_END)) and lines:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            lines, start = b"\n" + lines, start + 1
    while lines:
        lines = lines[file.write(lines) :]
    file.flush()
    return start


def append_shared(path: File, lines: bytes) -> None:
    """`append` to a private log that other threads and processes write too.

    Each call opens the file anew, so that it holds a lock of its own and the log can be rotated at any time.
    """
    with open_private(path) as file:
        if sys.platform == "win32":
            append(file, lines)
            return
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            if os.fstat(file.fileno()).st_mode & 0o077:
                os.fchmod(file.fileno(), 0o600)
            append(file, lines)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process forked meanwhile


def read_file(path: File, opening: bytes, containing: bytes = b"") -> Iterator[LogLine]:
    """`read` a log from its start."""
    with open(path, "rb") as file:  # noqa: PTH123
        yield from read(file, opening, containing)


def read(file: BinaryIO, opening: bytes, containing: bytes = b"") -> Iterator[LogLine]:
    """The whole records, which all start with `opening`. Lines that lack `containing` are not parsed."""
    end = file.tell()
    for line, raw in enumerate(file, 1):
        end += len(raw)
        if containing not in raw or not (text := raw.lstrip(_PADDING)):
            continue
        start, text = end - len(text), text.rstrip(_PADDING)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            fragment = text.partition(b"\0")[0].partition(BOM_UTF8)[0]
            fragment = fragment[: fragment.find(b"{", 1)] if b"{" in fragment[1:] else fragment
            if opening.startswith(fragment[: len(opening)]):
                for at, size in _whole_records(text, opening):
                    yield LogLine(line, start + at, size, json.loads(text[at : at + size]))
                continue
            value = None
        yield LogLine(line, start, len(text), value if isinstance(value, dict) else {})


def _whole_records(line: bytes, opening: bytes) -> Iterator[tuple[int, int]]:
    """The (offset, size) of whole records in a torn line, which `cat` leaves when it joins two logs."""
    text = line.decode("latin-1")  # so that positions are in bytes
    at = line.find(opening)
    while at >= 0:
        try:
            end = _decode_prefix(text, at)[1]
        except (ValueError, RecursionError):
            end = at + 1
        else:
            # An object inside a cut record, such as a state, is followed by a comma or a closing bracket.
            if line[end : end + 1] not in (b",", b"]", b"}"):
                yield at, end - at
        at = line.find(opening, end)


def lock(file: BinaryIO) -> None:
    """Lock the file until it is closed. Raises BlockingIOError or PermissionError if another has."""
    if sys.platform == "win32":
        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
