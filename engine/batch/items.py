"""A run's input file, and the digests by which a resumed run recognises it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from engine.datafiles.columns import Questions, Reading
from engine.datafiles.rows import DEFAULT_READING, Rows, read_rows
from engine.datafiles.table import take_column
from engine.datafiles.text import codec_name
from engine.digest import digest
from engine.schema import wording_hash


class Sources(BaseModel):
    """Digests of what a run reads, which must be the same when it resumes."""

    input: str
    questions: str | None
    reading: str | None = None  # None if the options change nothing


@dataclass(frozen=True)
class Input:
    """The input file and how to read it. Each method reads it from the start."""

    path: Path
    questions: Questions | None = None
    reading: Reading = DEFAULT_READING

    def rows(self) -> Rows:
        return read_rows(self.path, self.questions, self.reading)

    def sources(self) -> Sources:
        wordings = {name: wording_hash(question) for name, question in (self.questions or {}).items()}
        questions = digest(wordings) if wordings else None
        return Sources(input=sha256_of(self.path), questions=questions, reading=self._reading_digest())

    def _reading_digest(self) -> str | None:
        """A digest of the options that change the states. A changed --id-column shows in the lines' ids."""
        named: list[str] | list[int] = list(self.reading.state_columns)
        if named and (columns := self.rows().columns):
            is_default = columns.state == take_column(dict(enumerate(columns.header)), "state")
            named = [] if is_default else columns.state_positions
        codec = codec_name(self.reading.encoding)
        return digest([named, codec]) if named or codec != "utf-8" else None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
