"""The answers that a calibration can be fitted to: labelled, uncalibrated, and all from one known setup."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from engine.datafiles.table import listed
from engine.deciders.decider import Decider
from engine.errors import SettingError
from engine.evaluation.cases import Answered, Case, logged_answers
from engine.evaluation.labelled import labelled
from engine.evaluation.run import run_cases
from engine.readout import softmax
from engine.readout.calibration import Calibration
from engine.schema import Setup

log = logging.getLogger(__name__)


def asked(decider: Decider, cases: Sequence[Case]) -> tuple[list[Answered], Setup]:
    """Ask the decider, and return its answers with their setup. Calibrated replies are refused."""
    _setup_of(run_cases(decider, cases[:1], resume=False))  # so that a refusal comes before the long run
    answers = run_cases(decider, cases)
    return answers, _setup_of(answers)


def logged(
    cases: Sequence[Case], number: int | None = None, old: Calibration | None = None
) -> tuple[list[Answered], Setup]:
    """The answers that receipts recorded, with the calibration `old` undone, and their setup.

    If the receipts hold several setups, `number` picks one, counting from 1.
    """
    answers = logged_answers(cases)
    if old is not None:
        if all(answer.calibration not in old.by_digest for answer in answers):
            raise SettingError("no labelled receipt was logged under the file given as --calibration")
        answers = [part for answer in answers for part in _undone(answer, old)]
    by_setup: dict[Setup, list[Answered]] = {}
    for answer in answers:
        if answer.setup and (raw := [row for row in answer.rows if not row.calibrated]):
            by_setup.setdefault(answer.setup, []).append(
                answer if raw == answer.rows else replace(answer, rows=raw)
            )
    if not by_setup:
        raise SettingError(
            "every labelled receipt was already calibrated or names no setup. Give the file that they were "
            "logged under as --calibration or, if they hold states, --model or --url to ask again."
        )
    if number is None and len(by_setup) == 1:
        number = 1
    if number is None or not 1 <= number <= len(by_setup):
        setups = "".join(
            f"\n  {at}: {own[0].model} ({setup.revision}), {setup.precision}, prompt {setup.prompt}: "
            f"{_labels(own):,} labels of {_questions(own)}"
            for at, (setup, own) in enumerate(by_setup.items(), 1)
        )
        raise SettingError(f"a calibration is for one setup. Choose one of these with --setup N:{setups}")
    if unusable := _labels(answers) - sum(map(_labels, by_setup.values())):
        log.warning(
            f"left out {unusable:,} labels whose answers name no setup, "
            "or were calibrated by a file that is not given as --calibration"
        )
    setup = list(by_setup)[number - 1]
    return by_setup[setup], setup


def _undone(answer: Answered, old: Calibration) -> list[Answered]:
    """Undo `old`, and split off the rows that it applied to: they used its prompt, which may be older."""
    if (applied := old.by_digest.get(answer.calibration or "")) is None:
        return [answer]
    undone, left_alone = [], []
    for row in answer.rows:  # ask the calibration, since receipts from 0.1.0 flag no single answer
        if applied.applies_to_wording(row.wording, row.type, len(row.options)):
            scores = applied.undo_wording(row.wording, row.type, row.probabilities)
            undone.append(replace(row, probabilities=softmax(scores), calibrated=False))
        else:
            left_alone.append(replace(row, calibrated=False))
    plain = replace(answer, calibrated=False, calibration=None)
    return [
        replace(plain, rows=undone, setup=answer.setup and old.setup),
        replace(plain, rows=left_alone),
    ]


def _setup_of(answers: list[Answered]) -> Setup:
    setup = answers[0].setup
    if any(answer.calibrated or answer.calibration for answer in answers):
        raise SettingError("the server's replies are already calibrated; start it without --calibration")
    if setup is None:
        raise SettingError(
            "the replies do not name their weights, precision and prompt; "
            "only a local model, a forkscore server or a logprobs server can be calibrated"
        )
    if any(answer.setup != setup for answer in answers):
        raise SettingError("the server changed its model, precision or prompt during the run")
    return setup


def _labels(answers: list[Answered]) -> int:
    return sum(len(labelled(answer.rows)) for answer in answers)


def _questions(answers: list[Answered]) -> str:
    return listed(sorted({row.question for answer in answers for row in labelled(answer.rows)}))
