"""A private JSON Lines file of receipts and labels, which any number of writers append to."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from engine.datafiles import log
from engine.datafiles.log import File
from engine.errors import SettingError

# A record's first key is its kind, and that key's value is the version of its format.
RECEIPT, LABEL = "forkscore_receipt", "forkscore_label"
VERSION = 1
OPENING = b'{"forkscore_'  # how every record begins


def append(path: File, kind: str, records: Iterable[dict[str, Any]]) -> None:
    """Store records of one kind, each with the format's version and the time."""
    head = {kind: VERSION, "time": datetime.now(UTC).isoformat(timespec="milliseconds")}
    log.append_shared(path, log.encode_lines(head | record for record in records))


def create(path: File) -> None:
    """Create the file if need be. Refuses one that cannot be written, or that holds something else."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
                raise SettingError(f"{path} is not a regular file")
            next(read(path), None)
        append(path, RECEIPT, [])
    except OSError as error:
        raise SettingError(f"cannot write receipts to {path}: {error.strerror}") from error


def read(path: File, kind: str = "") -> Iterator[tuple[int, dict[str, Any]]]:
    """The records of one kind, or of both, with their line numbers. Lines cut short are left out."""
    for line, _, _, record in log.read_file(path, OPENING, LABEL.encode() if kind == LABEL else b""):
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


def _refuse_other_forms(path: File) -> None:
    from engine.datafiles.text import marked_encoding, refuse_binary

    with open(path, "rb") as file:  # noqa: PTH123
        refuse_binary(path, start := file.read(8))
    if (encoding := marked_encoding(start) or "utf-8") != "utf-8":
        raise SettingError(f"{path} is {encoding.upper()} text; receipts are read only as UTF-8")
