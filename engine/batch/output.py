"""The file of replies. Each line names its row, so a run asks exactly the rows that have no answer yet."""

import json
import os
import sys
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, count
from pathlib import Path
from typing import Any, BinaryIO, Self

from pydantic import BaseModel

from engine.batch.items import Sources
from engine.batch.replies import OPENING, Line, Origin, changes, encode_id, encode_line, origin_in
from engine.datafiles import log
from engine.datafiles.output import write_output
from engine.datafiles.rows import Row
from engine.errors import SettingError
from engine.schema import Request

VERSION = 2  # in version 1, only error lines named their row, and there were no options for reading
_MAX_RECORD_BYTES = 2**16
_MISSING = -1
_SOURCE_NOUNS = {"input": "input", "questions": "questions file", "reading": "--state-column or --encoding"}


class RunRecord(BaseModel):
    """The `.run` file beside the replies, which says what they answer and who gave them."""

    forkscore_batch: int = VERSION
    sources: Sources
    origin: Origin
    tables: list[str] = []  # the SHA-256 of the tables that this run wrote, and so may replace


def record_path(replies: Path) -> Path:
    return Path(f"{replies.resolve()}.run")


def _read_record(path: Path) -> RunRecord | None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    in_the_way = SettingError(f"{path} is in the way of this run's record. Choose another --out")
    if not path.is_file():
        raise in_the_way
    with path.open("rb") as file:
        data = file.read(_MAX_RECORD_BYTES)
    try:
        if (version := json.loads(data)["forkscore_batch"]) in (1, VERSION):
            return RunRecord.model_validate_json(data)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise in_the_way from None
    raise SettingError(
        f"{path}: the format is version {version!r}, and this forkscore reads up to {VERSION}; upgrade it"
    )


@dataclass
class RowCounts:
    """The rows that have a line in the output, and how many of those lines are errors."""

    rows: int = 0
    errors: int = 0


class RowIndex:
    """Each input row's line number, validity and id checksum, to check the output's lines against."""

    def __init__(self) -> None:
        self.lines, self.usable, self._ids = array("q"), bytearray(), array("I")

    def add(self, row: Row) -> None:
        self.lines.append(row.line)
        self.usable.append(isinstance(row.request, Request))
        self._ids.append(_checksum(row.id))

    def position(self, line: int) -> int:
        """Raises LookupError if no row starts on that line."""
        if self.lines[at := bisect_left(self.lines, line)] != line:
            raise LookupError(line)
        return at

    def has_id(self, at: int, row_id: object) -> bool:
        return self._ids[at] == _checksum(row_id)


class Output:
    """The locked file of replies. Call `recall`, `begin`, `add`, `finish`. `begin` is the first to write."""

    def __init__(self, path: Path, rows: RowIndex, sources: Sources) -> None:
        self.path, self.counts = path, RowCounts()
        self._rows, self._sources = rows, sources
        self._starts = array("q", [_MISSING]) * len(rows.lines)  # of each row's line, in bytes
        self._is_new = not path.exists()
        self._file = self._locked()
        self._record: RunRecord | None = None
        self._origin: Origin | None = None  # of the lines already there
        self._is_compact = self._in_order = True  # compact: `_rewrite` would drop nothing
        self._last = _MISSING  # the row of the file's last line

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self._file.close()
        finally:  # a refused run leaves nothing behind
            if failure and self._is_new and self.path.exists() and not self.path.stat().st_size:
                self.path.resolve().unlink()

    def recall(self) -> bytes:
        """Match the lines already there with their rows. Returns, for each row, whether to ask it."""
        self._record = record = _read_record(record_path(self.path))
        if self._file.seek(0, os.SEEK_END):
            if record is None:
                raise self._refusal(f"exists, and no {record_path(self.path).name} shows that batch wrote it")
            for name, noun in _SOURCE_NOUNS.items():
                if getattr(record.sources, name) != getattr(self._sources, name):
                    raise self._refusal(f"was begun with a different {noun}")
            self._origin = record.origin
            self._match_lines(record.forkscore_batch)
        waiting = bytes(start == _MISSING for start in self._starts)
        self._waiting = compress(count(), waiting)
        return waiting

    def begin(self, origin: Origin) -> None:
        """Refuse a decider other than the one that began the file, then drop the lines to be asked again."""
        if self._origin is not None and (changed := changes(self._origin, origin)):
            is_old = self._record is not None and self._record.forkscore_batch < VERSION
            if is_old and self._origin.get("prompt") != origin.get("prompt"):
                changed += (
                    ". An earlier release began it, which had another default prompt and another fingerprint "
                    "for the same model. That release can still finish it"
                )
            raise self._refusal(f"was begun with a different {changed}")
        if not self._is_compact:
            self._rewrite()
        self._save(RunRecord(sources=self._sources, origin=self._origin or origin, tables=self.tables))

    def add(self, line: Line) -> None:
        """Append the reply to the next row that has none."""
        self._place(next(self._waiting), log.append(self._file, line.text), line.failed)

    def finish(self) -> None:
        if not self._in_order:  # retried rows were added at the end
            self._rewrite()
        os.fsync(self._file.fileno())

    def replies(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row's position and reply, in the order of the rows."""
        for at, start in enumerate(self._starts):
            if start != _MISSING:
                self._file.seek(start)
                yield at, next(log.read(self._file, OPENING)).fields

    @property
    def tables(self) -> list[str]:
        return self._record.tables if self._record else []

    def note_tables(self, tables: list[str]) -> None:
        assert self._record is not None
        self._save(self._record.model_copy(update={"tables": tables}))

    def _match_lines(self, version: int) -> None:
        seen, kept_bytes = bytearray(len(self._starts)), 0
        by_position = shifted = False
        self._file.seek(0)
        for position, entry in enumerate(log.read(self._file, OPENING)):
            fields = entry.fields
            try:
                is_named = version == VERSION or "line" in fields
                at = self._rows.position(fields["line"]) if is_named else position
                # Lines of version 1 can be trusted only while none has been removed or moved.
                by_position, shifted = by_position or not is_named, shifted or at != position
                is_own = not (seen[at] or (by_position and shifted)) and self._answers(fields, at)
            except (LookupError, TypeError):
                is_own = False
            if not is_own:
                raise self._refusal(
                    f"holds on line {entry.line} something that is not what batch wrote there"
                )
            seen[at] = True
            if not ("error" in fields and self._rows.usable[at]):  # a malformed row would fail the same way
                self._place(at, entry.start, "error" in fields)
                kept_bytes += entry.size + 1
        self._is_compact = version == VERSION and kept_bytes == self._file.seek(0, os.SEEK_END)

    def _answers(self, fields: dict[str, Any], at: int) -> bool:
        """Whether this run can have written these fields for that row."""
        if not self._rows.has_id(at, fields["id"]):
            return False
        return "error" in fields or (
            bool(self._rows.usable[at]) and not changes(self._origin or {}, origin_in(fields))
        )

    def _place(self, at: int, start: int, failed: bool) -> None:
        self._in_order, self._last = self._in_order and at > self._last, at
        self._starts[at] = start
        self.counts.rows += 1
        self.counts.errors += failed

    def _rewrite(self) -> None:
        """Put the lines in the order of the rows, without torn lines or errors that are to be retried."""
        starts, self._last = self._starts[:], _MISSING

        def lines() -> Iterator[bytes]:
            size = 0
            for at, fields in self.replies():
                yield (text := encode_line(fields.pop("id"), self._rows.lines[at], fields))
                starts[at], size, self._last = size, size + len(text), at
            if sys.platform == "win32":  # there, an open file cannot be replaced
                self._file.close()

        write_output(self.path, lines(), replaces=lambda _: True)  # `recall` has checked every line
        replaced, self._file = self._file, self._locked()
        replaced.close()
        self._starts, self._in_order = starts, True

    def _save(self, record: RunRecord) -> None:
        if record != self._record:
            text = record.model_dump_json() + "\n"
            write_output(record_path(self.path), text, replaces=lambda old: _read_record(old) is not None)
            self._record = record

    def _locked(self) -> BinaryIO:
        file = self.path.open("a+b")
        try:
            log.lock(file)
            if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):  # else a run has just replaced it
                return file
        except (BlockingIOError, PermissionError):
            pass
        file.close()
        raise SettingError(f"another run is writing to {self.path}")

    def _refusal(self, reason: str) -> SettingError:
        return SettingError(f"{self.path} {reason}. Choose another --out, or delete that file to start again")


def _checksum(row_id: object) -> int:
    return zlib.crc32(encode_id(row_id).encode())
