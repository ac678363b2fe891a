"""What `eval` finds: every figure with its interval, overall and per question."""

import heapq
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.evaluation import intervals, metrics
from engine.evaluation.cases import Answered, Scored
from engine.evaluation.intervals import Estimate, bootstrap, calibration_error, fewest_states, median, rate
from engine.evaluation.labelled import Labelled, grouped, labelled
from engine.evaluation.report.flips import Flips

VERSION = 1
MISTAKES = 20
EXCERPT_CHARS = 400


@dataclass(frozen=True)
class Summary:
    """The figures of one question, or of all together."""

    question: str | None  # None for all questions together
    type: str | None
    answers: int
    states: int
    wordings: int
    timed: int
    latency_p95_ms: float | None
    figures: dict[str, Estimate]


@dataclass(frozen=True)
class AnswerSource:
    """A model that answered, and how it was set up."""

    model: str
    setup: dict[str, str] | None
    calibrated: bool
    calibration: str | None
    cases: int


@dataclass(frozen=True)
class Mistake:
    """A wrong answer, with excerpts of its case."""

    case: str
    line: int
    question: str
    instructions: str | None
    state: str | None
    answer: str
    probability: float
    label: str
    label_probability: float


@dataclass(frozen=True)
class EvalReport:
    """What `eval` prints. Its fields are the JSON format."""

    file: str
    error_budget: float
    sources: list[AnswerSource]
    notes: list[str]
    overall: Summary
    questions: list[Summary]
    mistakes: list[Mistake]

    def as_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2, allow_nan=False)


class _Item(NamedTuple):
    row: Scored
    answer: Answered
    flipped: bool | None


def build_report(
    file: str,
    answers: Sequence[Answered],
    flips: Sequence[Flips] | None = None,
    error_budget: float = metrics.ERROR_BUDGET,
    notes: Sequence[str] = (),
) -> EvalReport:
    """Measure the answers, of which at least one must have a label. `flips` has one entry per answer."""
    items = [
        _Item(row, answer, flipped.get(row.question))
        for answer, flipped in zip(answers, flips or [{}] * len(answers), strict=True)
        for row in labelled(answer.rows)
    ]
    overall = _summary(items, error_budget)
    groups = grouped(items, lambda item: (item.row.question, item.row.type))  # wordings may differ
    questions = []
    for (name, kind), members in groups.items():
        summary = overall if len(groups) == 1 else _summary(members, error_budget)
        questions.append(replace(summary, question=name, type=kind))
    wrong = (item for item in items if item.row.predicted != item.row.gold)
    mistakes = [_mistake(item) for item in heapq.nlargest(MISTAKES, wrong, lambda item: item.row.top)]
    sources = _sources(answers)
    notes = [*notes, *_caveats(answers, flips, {name for name, _ in groups}, sources)]
    return EvalReport(file, error_budget, sources, notes, overall, questions, mistakes)


def _caveats(
    answers: Sequence[Answered], flips: Sequence[Flips] | None, scored: set[str], sources: list[AnswerSource]
) -> Iterator[str]:
    if flips is not None:
        yield "Flips cover choices only: a noul's sides are fixed, and a score's order is its meaning."
        if any(flips) and (answers[0].calibration or answers[0].calibrated):
            yield "A reordered choice is a new wording, so it is not calibrated. That can add flips."
    asked = dict.fromkeys(row.question for answer in answers for row in answer.rows)
    if unlabelled := [name for name in asked if name not in scored]:
        yield f"No case has a label for: {_excerpt(', '.join(unlabelled))}."
    with_calibration = (row for answer in answers if answer.calibration for row in labelled(answer.rows))
    if raw := dict.fromkeys(row.question for row in with_calibration if not row.calibrated):
        yield f"The calibration has no fit for answers to: {_excerpt(', '.join(raw))}."
    if len(sources) > 1:
        yield f"The figures pool {len(sources)} models or setups."


def _summary(items: list[_Item], error_budget: float) -> Summary:
    rows = Labelled(item.row for item in items)
    states = rows.states
    reordered = [at for at, item in enumerate(items) if item.flipped is not None]
    requests = {id(item.answer): item.answer.seconds for item in items}
    times = [1000 * seconds for seconds in requests.values() if seconds is not None]
    figures = {
        "accuracy": rate(rows.hits, states),
        "majority": rate(rows.majority_hits, states),
        "f1": bootstrap(metrics.f1, rows, centred=True),
        "auroc": bootstrap(metrics.auroc, rows),
        "log_loss": bootstrap(metrics.log_loss, rows),
        "brier": bootstrap(metrics.brier, rows),
        "ece": calibration_error(rows),
        "coverage": _coverage(rows, error_budget),
        "first_option": rate(rows.predicted == 0, states),
        "first_label": rate(rows.gold == 0, states),
        "flips": rate([bool(items[at].flipped) for at in reordered], states[reordered]),
        "latency_ms": median(times),
    }
    wordings = len({row.wording for row in rows})
    slow = float(np.quantile(times, 0.95)) if times else None
    return Summary(None, None, len(rows), int(states.max()) + 1, wordings, len(times), slow, figures)


def _coverage(rows: Labelled, error_budget: float) -> Estimate:
    """Coverage, which lacks an interval only if the states are too few to show that the budget holds."""
    coverage, fewest = partial(metrics.coverage, budget=error_budget), fewest_states(1 - error_budget)
    if fewest is None or rows.states.max() + 1 < max(fewest, intervals.LEAST_STATES):
        return Estimate(float(coverage(rows)))
    estimate = bootstrap(coverage, rows)
    return replace(estimate, low=estimate.value, high=estimate.value) if estimate.low is None else estimate


def _sources(answers: Sequence[Answered]) -> list[AnswerSource]:
    counts = Counter(
        (answer.model, answer.setup, answer.calibrated, answer.calibration) for answer in answers
    )
    return [
        AnswerSource(model, setup.model_dump() if setup else None, calibrated, calibration, cases)
        for (model, setup, calibrated, calibration), cases in counts.most_common()
    ]


def _mistake(item: _Item) -> Mistake:
    row, case = item.row, item.answer.case
    assert row.gold is not None
    question = case.request.questions[row.question] if case.request else None
    names = question.criteria if question and question.type == "score" else row.options
    return Mistake(
        case=case.id,
        line=case.line,
        question=row.question,
        instructions=_excerpt(question.instructions) if question and question.instructions else None,
        state=_excerpt(case.request.state) if case.request else None,
        answer=_excerpt(names[row.predicted]),
        probability=row.top,
        label=_excerpt(names[row.gold]),
        label_probability=row.probabilities[row.gold],
    )


def _excerpt(value: Any) -> str:
    """Shorten by cutting out the middle: a conversation's last turn is usually the one in question."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half = EXCERPT_CHARS // 2
    return text if len(text) <= EXCERPT_CHARS else f"{text[:half]} … {text[-half:]}"
