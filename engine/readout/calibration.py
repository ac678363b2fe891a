"""A calibration file, and applying it. `engine.evaluation.fitting` makes one."""

import json
import logging
import math
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from engine.datafiles.output import Inputs, check_output, write_output
from engine.datafiles.text import read_whole
from engine.digest import digest
from engine.errors import SettingError
from engine.schema import Question, Setup, option_keys, wording_hash
from engine.schema.prompt_choices import PromptChoices, choices_named

log = logging.getLogger("engine")

VERSION = 2
# A noul's probability cannot express a much wider gap between two scores, so a fit never sees one.
WIDEST_GAP = 30.0

_Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]
_Bias = Annotated[float, Field(ge=-1e6, le=1e6)]
_Share = Annotated[float, Field(gt=0, lt=1)]
_Kind = Annotated[str, StringConstraints(pattern=r"^(noul|choice|score):(2|3-5|6-10|11\+)$")]


def kind_of(question_type: str, options: int) -> str:
    """The name of the questions that share a temperature, such as "choice:3-5"."""
    size = "2" if options <= 2 else "3-5" if options <= 5 else "6-10" if options <= 10 else "11+"
    return f"{question_type}:{size}"


def _kind(question: Question) -> str:
    return kind_of(question.type, len(option_keys(question)))


def _choices_of_setup(fields: dict[str, Any]) -> PromptChoices | None:
    return choices_named(fields["setup"].prompt) if "setup" in fields else None


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Entry(_Stored):
    """The fit for one wording of a question. Its temperature replaces the one for its type and size."""

    id: str  # only for people who read the file
    temperature: _Temperature
    bias: list[_Bias] | None = None  # in option order, added after the temperature
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None


class Calibration(_Stored):
    """Corrections to one setup's probabilities, and thresholds on the corrected ones.

    A wording that is not in `questions` is left alone, unless a fit across wordings was asked for.
    """

    version: Literal[2] = 2
    setup: Setup
    # How its questions are written. A new fit, or a version 1 file, takes the choices that its setup names.
    prompt: PromptChoices | None = Field(default_factory=_choices_of_setup)
    max_error: _Share = 0.05
    confidence: _Share = 0.9
    temperatures: dict[_Kind, _Temperature] = {}  # the fit across wordings
    questions: dict[str, Entry] = {}  # by wording hash
    # Version 1 applied these to every wording, and did not record which wordings had labels. They are
    # never applied now, and are kept to undo the answers that were logged then.
    version_1_temperatures: dict[_Kind, _Temperature] | None = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file of this version or an earlier one. Raises SettingError if it is not valid."""
        calibration = cls._read(path)
        if calibration.version_1_temperatures:
            listed = ", ".join(repr(entry.id) for entry in calibration.questions.values())
            log.warning(
                f"{path} calibrates {f'only {listed}' if listed else 'no question'}. Its temperatures for "
                f"{', '.join(calibration.version_1_temperatures)} are not applied, because version 1 did not "
                "record which questions they were fitted on. Calibrate again, or name those questions with "
                "Calibration.with_wordings."
            )
        return calibration

    @classmethod
    def _read(cls, path: str | Path) -> Self:
        try:
            stored = json.loads(read_whole(Path(path)))
        except (OSError, ValueError, RecursionError) as error:
            raise SettingError(f"Cannot read the calibration {path}: {error}") from None
        version = stored.get("version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise SettingError(f"{path} is not a file that `forkscore calibrate` wrote: it has no version")
        if version > VERSION:
            raise SettingError(
                f"{path} is a version {version} calibration, and this forkscore reads up to version {VERSION}"
            )
        if version == 1:
            stored["version_1_temperatures"] = stored.pop("temperatures", None) or None
            stored["version"] = VERSION
        try:
            return cls.model_validate(stored, strict=True)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise SettingError(f"The calibration {path} is invalid: {where}: {fault['msg']}") from None

    @cached_property
    def digest(self) -> str:
        """A hash of all that changes the probabilities. Replies carry it as `x_calibration`."""
        entries = [(wording, [entry.temperature, entry.bias]) for wording, entry in self.questions.items()]
        return digest([sorted(self.temperatures.items()), sorted(entries)])

    @cached_property
    def by_digest(self) -> "dict[str, Calibration]":
        """Each digest that a reply under this file can carry, and the calibration that was applied to it."""
        applied = [self]
        if self.version_1_temperatures:
            applied.append(self._with(temperatures=self.version_1_temperatures))
        return {calibration.digest: calibration for calibration in applied}

    def with_wordings(self, questions: Mapping[str, Question]) -> Self:
        """A copy that applies a version 1 file's temperatures to `questions`, which they were fitted on."""
        temperatures = self.version_1_temperatures or {}
        entries = {
            wording_hash(question): Entry(id=name, temperature=temperatures[_kind(question)])
            for name, question in questions.items()
            if _kind(question) in temperatures
        }
        return self._with(questions=entries | self.questions)

    def save(self, path: str | Path, *, inputs: Inputs = (), needed: Collection[str | None] = ()) -> None:
        """Write it atomically. It replaces only another calibration.

        inputs: files that must not be replaced.
        needed: digests that answers were logged under. A calibration that has one is not replaced.
        """
        text = self.model_dump_json(indent=2, exclude_none=True) + "\n"
        write_output(path, text, replaces=partial(self._replaceable, needed), inputs=inputs)

    @classmethod
    def check_save(
        cls, path: str | Path, *, inputs: Inputs = (), needed: Collection[str | None] = ()
    ) -> None:
        """Raise SettingError if `save` would refuse."""
        check_output(path, replaces=partial(cls._replaceable, needed), inputs=inputs)

    @classmethod
    def _replaceable(cls, needed: Collection[str | None], path: Path) -> bool:
        try:
            old = cls._read(path)
        except SettingError:
            return False
        if not old.by_digest.keys().isdisjoint(needed):
            raise SettingError(
                f"answers were logged under {path}, and cannot be fitted without it. Choose another name"
            )
        return True

    def require(self, setup: Setup) -> None:
        """Raise SettingError unless it was fitted on this setup."""
        differences = [
            f"{'model' if field == 'revision' else field} {fitted!r}, not {getattr(setup, field)!r}"
            for field, fitted in self.setup
            if fitted != getattr(setup, field)
        ]
        if differences:
            raise SettingError(
                f"The calibration was fitted for {', and '.join(differences)}. "
                "Load the model as it was loaded then, or calibrate again."
            )

    def has_fit(self, question: Question) -> bool:
        """Whether it was fitted to labels of this exact wording."""
        return wording_hash(question) in self.questions

    def applies_to(self, question: Question) -> bool:
        """Whether its answers are calibrated: by their own fit, or by one across wordings."""
        return self.applies_to_wording(wording_hash(question), question.type, len(option_keys(question)))

    def applies_to_wording(self, wording: str, question_type: str, options: int) -> bool:
        """`applies_to` for a question known only by its wording hash."""
        return wording in self.questions or kind_of(question_type, options) in self.temperatures

    def adjust(self, question: Question, scores: list[float]) -> list[float]:
        """From log probabilities, less any constant, to calibrated ones."""
        return self.adjust_wording(wording_hash(question), question.type, scores)

    def adjust_wording(self, wording: str, question_type: str, scores: list[float]) -> list[float]:
        """`adjust` for a question known only by its wording hash."""
        temperature, bias = self._scaling(wording, question_type, len(scores))
        floor = max(scores) - WIDEST_GAP
        return [max(score, floor) / temperature + offset for score, offset in zip(scores, bias, strict=True)]

    def undo_wording(self, wording: str, question_type: str, probabilities: list[float]) -> list[float]:
        """From calibrated probabilities to the scores that `adjust_wording` was given, less a constant."""
        temperature, bias = self._scaling(wording, question_type, len(probabilities))
        # The most that rounds to 0. A noul's no is 1 - yes, so it does far sooner than other options.
        lost = 2.0**-54 if question_type == "noul" else math.ulp(0)
        return [
            (math.log(p or lost) - offset) * temperature
            for p, offset in zip(probabilities, bias, strict=True)
        ]

    def threshold(self, question: Question) -> float | None:
        """The least calibrated top probability at which the error bound holds; None if there is none."""
        entry = self.questions.get(wording_hash(question))
        return entry.threshold if entry else None

    def _with(self, **changes: object) -> Self:
        """A changed copy. Unlike `model_copy`, it drops the cached digest."""
        return self.model_validate(self.model_dump(exclude={"version_1_temperatures"}) | changes)

    def _scaling(self, wording: str, question_type: str, options: int) -> tuple[float, list[float]]:
        if (entry := self.questions.get(wording)) is None:
            return self.temperatures.get(kind_of(question_type, options), 1.0), [0.0] * options
        bias = [0.0] * options if entry.bias is None else entry.bias
        if len(bias) != options:
            raise SettingError(
                f"The calibration has {len(bias)} biases for {entry.id!r}, which has {options} options"
            )
        return entry.temperature, bias
