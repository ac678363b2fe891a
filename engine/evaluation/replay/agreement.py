"""Logged decisions put to other deciders, which are judged by how far they agree."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from engine.deciders.decider import Decider
from engine.errors import SettingError
from engine.evaluation import metrics
from engine.evaluation.cases import Answered, Case, Scored, logged_answers, rows_of, with_states
from engine.evaluation.intervals import rate
from engine.evaluation.labelled import Labelled, labelled
from engine.evaluation.replay.escalation import CurvePoint, escalation_curve
from engine.evaluation.run import run_cases

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    """The answers that candidates should match."""

    name: str
    cases: list[Case]  # with those answers as their gold
    seconds: float | None  # per decision

    @classmethod
    def of(cls, cases: Sequence[Case], *, gold: bool = False) -> Self:
        """Take the logged answers as the reference, or the labels if there are none or `gold` is set."""
        stated = with_states(cases)
        answers = [] if gold else logged_answers(stated)
        if answers:
            name = ", ".join(dict.fromkeys(answer.model for answer in answers))
            judged = [replace(answer.case, gold=_picks(answer.rows)) for answer in answers]
        else:
            name, judged = "the labels", stated
        if not (usable := [case for case in judged if case.gold]):
            raise SettingError("no case has both a state and a logged answer or label to compare with")
        if lost := len(cases) - len(usable):
            log.warning(
                f"left out {lost:,} of {len(cases):,} cases, which lack a state or an answer to match"
            )
        return cls(name, usable, _seconds_per_decision(answers))


@dataclass(frozen=True)
class Agreement:
    """How some answers compare with the reference's, which stand in for labels in the metrics."""

    decisions: int
    agreement: float
    agreement_low: float | None  # with `agreement_high`, a 95% interval
    agreement_high: float | None
    log_loss: float
    ece: float
    latency_p50: float | None  # in seconds, of the whole requests that held these decisions
    latency_p95: float | None
    curve: list[CurvePoint]
    calibrated: bool  # whether all of these answers were

    @classmethod
    def of(cls, rows: Labelled, seconds: list[float | None]) -> Self:
        timed = [value for value in seconds if value is not None]
        p50, p95 = np.percentile(timed, [50, 95]).tolist() if timed else (None, None)
        agreement, log_loss, ece = (float(f(rows)) for f in (metrics.accuracy, metrics.log_loss, metrics.ece))
        bounds = rate(rows.hits, rows.states)
        curve, calibrated = escalation_curve(rows), all(row.calibrated for row in rows)
        return cls(len(rows), agreement, bounds.low, bounds.high, log_loss, ece, p50, p95, curve, calibrated)


@dataclass(frozen=True)
class Candidate:
    """One decider's results against the reference."""

    name: str
    seconds: float  # per decision
    rows: Labelled  # its answers, with the reference's as their gold
    overall: Agreement
    questions: dict[str, Agreement]


def replay(decider: Decider, reference: Reference) -> Candidate:
    """Put the reference's cases to a decider, and measure how far it agrees."""
    answers = run_cases(decider, reference.cases)
    if (seconds := _seconds_per_decision(answers)) is None:
        # Only a state's first request is timed, and the only state here was used to warm up.
        seconds = _seconds_per_decision(run_cases(decider, reference.cases[:1], resume=False)) or 0.0
    by_question: dict[str, tuple[list[Scored], list[float | None]]] = {}
    for answer in answers:
        for row in labelled(answer.rows):
            rows, times = by_question.setdefault(row.question, ([], []))
            rows.append(row)
            times.append(answer.seconds)
    judged = Labelled.of(rows_of(answers))
    return Candidate(
        decider.name,
        seconds,
        judged,
        Agreement.of(judged, [answer.seconds for answer in answers]),
        {name: Agreement.of(Labelled(rows), times) for name, (rows, times) in by_question.items()},
    )


def _picks(rows: list[Scored]) -> dict[str, int]:
    """Each question's top option. Ties, such as all of the null decider's answers, are left out."""
    return {row.question: row.predicted for row in rows if row.probabilities.count(row.top) == 1}


def _seconds_per_decision(answers: list[Answered]) -> float | None:
    timed = [(answer.seconds, len(answer.rows)) for answer in answers if answer.seconds is not None]
    return sum(seconds for seconds, _ in timed) / sum(count for _, count in timed) if timed else None
