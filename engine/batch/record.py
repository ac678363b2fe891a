"""The `.run` file beside the replies, which says what they answer and who gave them."""

import json
from pathlib import Path

from pydantic import BaseModel

from engine.batch.items import Input, sha256_of
from engine.batch.replies import Origin
from engine.datafiles.output import write_output
from engine.datafiles.table import take_column
from engine.datafiles.text import codec_name
from engine.digest import digest
from engine.errors import SettingError
from engine.schema import wording_hash

VERSION = 2  # in version 1, only error lines named their row, and there were no options for reading
_MAX_BYTES = 2**16


class Sources(BaseModel):
    """Digests of what a run reads, which must be the same when it resumes."""

    input: str
    questions: str | None
    reading: str | None = None  # None if the options change nothing


class RunRecord(BaseModel):
    """The contents of a `.run` file."""

    forkscore_batch: int = VERSION
    sources: Sources
    origin: Origin
    tables: list[str] = []  # the SHA-256 of the tables that this run wrote, and so may replace


def sources_of(source: Input) -> Sources:
    questions = source.questions
    wordings = digest({name: wording_hash(each) for name, each in questions.items()}) if questions else None
    return Sources(input=sha256_of(source.path), questions=wordings, reading=_reading(source))


def _reading(source: Input) -> str | None:
    """A digest of the options that change the states. A changed --id-column shows in the lines' ids."""
    named: list[str] | list[int] = list(source.reading.state_columns)
    if named and (columns := source.rows().columns):
        is_default = columns.state == take_column(dict(enumerate(columns.header)), "state")
        named = [] if is_default else columns.state_positions
    codec = codec_name(source.reading.encoding)
    return digest([named, codec]) if named or codec != "utf-8" else None


def record_path(replies: Path) -> Path:
    return Path(f"{replies.resolve()}.run")


def read_record(path: Path) -> RunRecord | None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    in_the_way = SettingError(f"{path} is in the way of this run's record. Choose another --out")
    if not path.is_file():
        raise in_the_way
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES)
    try:
        if (version := json.loads(data)["forkscore_batch"]) in (1, VERSION):
            return RunRecord.model_validate_json(data)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise in_the_way from None
    raise SettingError(
        f"{path}: the format is version {version!r}, and this forkscore reads up to {VERSION}; upgrade it"
    )


def write_record(path: Path, record: RunRecord) -> None:
    write_output(path, record.model_dump_json() + "\n", replaces=lambda old: read_record(old) is not None)
