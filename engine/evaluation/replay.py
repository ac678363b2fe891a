"""Logged decisions put to other deciders: how far each agrees, and the cheapest escalation that suffices."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from engine.deciders.decider import Decider
from engine.errors import SettingError
from engine.evaluation import metrics
from engine.evaluation.cases import Answered, Case, Scored, logged_answers, rows_of, with_states
from engine.evaluation.intervals import rate
from engine.evaluation.labelled import Labelled, labelled
from engine.evaluation.metrics import Rows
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


class CurvePoint(NamedTuple):
    """Answers whose top probability is below `threshold` go to the reference, and so agree with it."""

    threshold: float
    escalated: float
    agreement: float


def escalation_curve(rows: Rows) -> list[CurvePoint]:
    """A point for each distinct top probability, lowest first. A row's gold is the reference's answer."""
    columns = (column[::-1].tolist() for column in metrics.risk_coverage(rows))
    return [CurvePoint(top, 1 - kept, 1 - kept * wrong) for top, kept, wrong in zip(*columns, strict=True)]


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


@dataclass(frozen=True)
class TaskModel:
    """A task's success rate is `reference_success - penalty * decisions * (1 - agreement)`."""

    reference_success: float
    decisions: float
    penalty: float

    def success(self, agreement: float) -> float:
        return max(self.reference_success - self.penalty * self.decisions * (1 - agreement), 0.0)

    def agreement_for(self, success: float) -> float:
        """The least agreement that reaches this success rate."""
        if success > self.reference_success:
            raise SettingError(
                f"no candidate can reach a success rate of {success:g}: "
                f"the reference itself has {self.reference_success:g}"
            )
        slope, slack = self.penalty * self.decisions, self.reference_success - success
        return 1 - slack / slope if slope > slack and success > 0 else 0.0


def fit_penalty(reference_success: float, decisions: float, runs: Iterable[tuple[float, float]]) -> float:
    """Fit `TaskModel.penalty` to (agreement, success rate) runs: least squares through the reference."""
    points = [(decisions * (1 - agreement), reference_success - success) for agreement, success in runs]
    moment = sum(disagreements * loss for disagreements, loss in points)
    if moment <= 0:
        raise SettingError(
            "the observed runs show no loss from disagreeing with the reference, so they give no penalty"
        )
    return moment / sum(disagreements**2 for disagreements, _ in points)


class EscalationPlan(NamedTuple):
    """A candidate and its threshold. `least_agreement` and `most_cost` are ends of 95% intervals."""

    candidate: int | None  # None for the reference alone
    point: CurvePoint
    least_agreement: float
    cost: float  # per decision
    most_cost: float


def too_few(rows: Rows, agreement: float) -> bool:
    """Whether these decisions could not show `agreement` even if all of them agreed."""
    states = Labelled.of(rows).states
    return (rate([True] * len(states), states).low or 0) < agreement


def cheapest_plans(
    candidates: Sequence[Rows], prices: Sequence[float], reference_price: float | None, agreement: float
) -> list[EscalationPlan]:
    """Each candidate's cheapest way that is shown to reach `agreement`, and the reference alone.

    A candidate is paid for every decision, and the reference for those escalated. If the reference has no
    price, only plans that never ask it can be compared. The best plan comes first, and a candidate comes
    before the reference only if it is shown to cost less.
    """
    plans = []
    if reference_price is not None:
        always = CurvePoint(threshold=math.inf, escalated=1.0, agreement=1.0)
        plans.append(EscalationPlan(None, always, 1.0, reference_price, reference_price))
    for at, (rows, price) in enumerate(zip(candidates, prices, strict=True)):
        if plan := _cheapest_plan(at, Labelled.of(rows), price, reference_price, agreement):
            plans.append(plan)
    limit = math.inf if reference_price is None else reference_price
    return sorted(plans, key=lambda plan: (plan.most_cost > limit, plan.cost, -plan.least_agreement))


def _cheapest_plan(
    candidate: int, rows: Labelled, price: float, reference_price: float | None, agreement: float
) -> EscalationPlan | None:
    if too_few(rows, agreement):
        return None
    curve = escalation_curve(rows)[: 1 if reference_price is None else None]
    states, tops, agrees = rows.states, rows.top, rows.hits

    def least_agreement(point: CurvePoint) -> float:
        return rate(agrees | (tops < point.threshold), states).low or 0.0

    # Agreement only grows with the threshold, so trying many needs no correction for luck.
    step = bisect_left(curve, True, key=lambda point: least_agreement(point) >= agreement)
    if step == len(curve):
        return None
    point, least = curve[step], least_agreement(curve[step])
    if not step:  # the candidate agrees enough by itself
        return EscalationPlan(candidate, point._replace(threshold=0.0), least, price, price)
    most_escalated = rate(tops < point.threshold, states).high or 1.0
    cost, most_cost = (price + share * (reference_price or 0) for share in (point.escalated, most_escalated))
    threshold = _roundest(curve[step - 1].threshold, point.threshold)
    return EscalationPlan(candidate, point._replace(threshold=threshold), least, cost, most_cost)


def _roundest(low: float, high: float) -> float:
    """A number above `low` and at most `high`, with few digits."""
    shortened = (math.floor(high * 10**digits) / 10**digits for digits in range(1, 16))
    return next((number for number in shortened if low < number <= high), high)
