"""Escalating unsure answers to the reference: the agreement it gains, and the cheapest plan that suffices."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.errors import SettingError
from engine.evaluation.intervals import rate
from engine.evaluation.labelled import Labelled
from engine.evaluation.metrics import Rows, risk_coverage


class CurvePoint(NamedTuple):
    """Answers whose top probability is below `threshold` go to the reference, and so agree with it."""

    threshold: float
    escalated: float
    agreement: float


def escalation_curve(rows: Rows) -> list[CurvePoint]:
    """A point for each distinct top probability, lowest first. A row's gold is the reference's answer."""
    columns = (column[::-1].tolist() for column in risk_coverage(rows))
    return [CurvePoint(top, 1 - kept, 1 - kept * wrong) for top, kept, wrong in zip(*columns, strict=True)]


def _roundest(low: float, high: float) -> float:
    """A number above `low` and at most `high`, with few digits."""
    shortened = (math.floor(high * 10**digits) / 10**digits for digits in range(1, 16))
    return next((number for number in shortened if low < number <= high), high)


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
