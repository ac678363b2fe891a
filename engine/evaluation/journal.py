"""The answers of an unfinished run, kept so that the same run can resume. It holds no state's text."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from engine.datafiles import log
from engine.digest import digest
from engine.schema import Setup
from engine.usercache import user_cache

VERSION = 1  # part of the file's name, so another version's file is never opened
KEPT_DAYS = 7

logger = logging.getLogger(__name__)


class SavedAnswer(BaseModel):
    """The reply to one request. `key` is a digest of the request."""

    key: str
    probabilities: dict[str, dict[str, float]]
    seconds: float | None
    model: str
    setup: Setup | None
    calibrated: bool
    calibration: str | None
    calibrated_questions: list[str] = []


def journal_folder() -> Path:
    return user_cache() / "runs"


class Journal:
    """Each attempt writes a file of its own, and reads those of every run with an equal `identity`.

    identity: None to keep nothing.
    keys: those of the run's requests. On finishing, it deletes only the files of attempts with the same keys.
    trusts: whether another attempt's answers came from the same decider.
    """

    def __init__(
        self, identity: object | None, keys: Sequence[str], trusts: Callable[[dict[str, SavedAnswer]], bool]
    ) -> None:
        self.saved: dict[str, SavedAnswer] = {}
        self._file: BinaryIO | None = None
        self._own: list[Path] = []
        if identity is not None:
            try:
                self._open(digest([VERSION, identity]), digest(list(keys)), trusts)
            except OSError as error:
                self._give_up(error)

    def add(self, entry: SavedAnswer) -> None:
        try:
            if self._file:
                log.append(self._file, log.encode_lines([entry.model_dump()]))
        except OSError as error:
            self._give_up(error)

    def close(self, *, finished: bool = False) -> None:
        if self._file:
            self._file.close()
            self._file = None
        if finished:
            for path in self._own:
                with suppress(OSError):
                    path.unlink()

    def _open(self, decider: str, run: str, trusts: Callable[[dict[str, SavedAnswer]], bool]) -> None:
        folder = journal_folder()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for path in folder.glob("*.jsonl"):
            with suppress(FileNotFoundError):  # another run has just finished
                if is_same_run := path.name.startswith(f"{decider}-{run}-"):
                    path.touch(0o600)  # the run is still alive, so its earlier attempts do not expire
                if time.time() - path.stat().st_mtime > KEPT_DAYS * 86_400:
                    path.unlink()
                elif path.name.startswith(decider) and trusts(entries := _read(path)):
                    self.saved |= entries
                    if is_same_run:
                        self._own.append(path)
        self._own.append(folder / f"{decider}-{run}-{os.urandom(4).hex()}.jsonl")
        self._file = log.open_private(self._own[-1])

    def _give_up(self, error: OSError) -> None:
        logger.warning(f"this run cannot be resumed if it is stopped: {error}")
        self.close()


def _read(path: Path) -> dict[str, SavedAnswer]:
    entries = {}
    for line in log.read_file(path, b'{"key":'):
        with suppress(ValidationError):
            entry = SavedAnswer.model_validate(line.fields)
            entries[entry.key] = entry
    return entries
