"""The answers of an unfinished run, kept so that the same run can resume. It holds no state's text."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from engine.datafiles import log
from engine.deciders.decider import Decider
from engine.digest import digest
from engine.schema import Setup
from engine.usercache import user_cache

VERSION = 1  # part of the file's name, so another version's file is never opened
KEPT_DAYS = 7
SAME_ANSWER = 0.02  # hosted answers have two decimals, and the last one wavers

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
    """Each attempt writes a file of its own. `saved` holds the answers that earlier attempts had, by key."""

    def __init__(self) -> None:
        self.saved: dict[str, SavedAnswer] = {}
        self._file: BinaryIO | None = None
        self._own: list[Path] = []  # the files of this run's attempts

    def open(self, decider: Decider, first: SavedAnswer, keys: list[str]) -> None:
        """Start saving, and read the files of attempts to which the same decider gave the same `first`."""
        if first.calibrated and first.calibration is None:  # another calibration would go unnoticed
            return
        source = first.model_dump(exclude={"probabilities", "seconds", "calibrated_questions"})
        identity = digest([VERSION, [decider.name, str(getattr(decider, "device", "")), source]])
        folder, run = journal_folder(), f"{identity}-{digest(keys)}-"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for path in folder.glob("*.jsonl"):
                with suppress(FileNotFoundError):  # another run has just finished
                    if is_same_run := path.name.startswith(run):
                        path.touch(0o600)  # the run is still alive, so its earlier attempts do not expire
                    if time.time() - path.stat().st_mtime > KEPT_DAYS * 86_400:
                        path.unlink()
                    elif path.name.startswith(identity) and _agree(first, answers := _read(path)):
                        self.saved |= answers
                        if is_same_run:
                            self._own.append(path)
            self._own.append(folder / f"{run}{os.urandom(4).hex()}.jsonl")
            self._file = log.open_private(self._own[-1])
        except OSError as error:
            self._give_up(error)

    def add(self, answer: SavedAnswer) -> None:
        try:
            if self._file:
                log.append(self._file, log.encode_lines([answer.model_dump()]))
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def delete(self) -> None:
        """Delete this run's files. Those that it read from a run with other requests stay."""
        for path in self._own:
            with suppress(OSError):
                path.unlink()

    def _give_up(self, error: OSError) -> None:
        logger.warning(f"this run cannot be resumed if it is stopped: {error}")
        self.close()


def _read(path: Path) -> dict[str, SavedAnswer]:
    answers = {}
    for line in log.read_file(path, b'{"key":'):
        with suppress(ValidationError):
            answer = SavedAnswer.model_validate(line.fields)
            answers[answer.key] = answer
    return answers


def _agree(new: SavedAnswer, saved: dict[str, SavedAnswer]) -> bool:
    """Whether `saved` answers this request alike. A server may change its model and keep its name."""
    return all(
        abs(probability - saved.get(new.key, new).probabilities[name][option]) <= SAME_ANSWER
        for name, options in new.probabilities.items()
        for option, probability in options.items()
    )
