"""From labelled answers to a calibration, keeping only what lowers the log loss on held-out states."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from engine.digest import digest
from engine.errors import SettingError
from engine.evaluation.cases import Scored
from engine.evaluation.fitting.scaling import (
    FOLDS,
    NO_FOLDS,
    Fitter,
    Kept,
    LabelledScores,
    Scaling,
    best_of,
    fit_bias,
    fit_temperature,
    fitted,
    held_out,
    no_scaling,
)
from engine.evaluation.fitting.thresholds import Bound, TopAnswers
from engine.evaluation.labelled import Labelled, grouped, labelled
from engine.evaluation.metrics import LEAST_PROBABILITY
from engine.readout import softmax
from engine.readout.calibration import WIDEST_GAP, Calibration, Entry, kind_of
from engine.schema import Setup

FEWEST_STATES = 10  # to fit a temperature
FEWEST_OWN = 20  # to fit a bias, or to give a wording its own fit in place of a shared one
_BIAS_SPREADS = (0.25, 1.0)  # prior widths of a bias: for balanced options, and for unbalanced ones


@dataclass(frozen=True)
class QuestionFit:
    """The result for one wording with enough labels, or else for all rarer wordings of one question id."""

    before: list[Scored]
    after: list[Scored]  # held out: each row is scaled by a fit that saw no label of its state
    kept: Kept
    threshold: float | None = None
    coverage: float | None = None  # the share of the test half that reached the threshold
    needed: int | None = None  # roughly how many labels a threshold would take, if more would help

    @property
    def question(self) -> str:
        """The question's id."""
        return self.before[0].question

    @cached_property
    def wordings(self) -> int:
        return len({row.wording for row in self.before})

    @property
    def states(self) -> int:
        """How many distinct states have a label."""
        return _states(self.before)

    @cached_property
    def skill(self) -> bool:
        """Whether the log loss is two standard errors below that of the labels' base rates."""
        names = [row.options[row.gold or 0] for row in self.after]
        # Options may move from case to case, so the base rates are by name or by position, whichever wins.
        rates = max(_log_shares(names), _log_shares([row.gold for row in self.after]), key=np.sum)
        after = Labelled(self.after)
        right = np.maximum(after.gold_probability, LEAST_PROBABILITY)
        # Answers about one state are correlated, so the gains are summed by state.
        gains = np.bincount(after.states, np.log(right) - rates)
        n = len(gains)
        return n >= FEWEST_STATES and bool(np.mean(gains) > 2 * np.std(gains) / math.sqrt(n))


@dataclass(frozen=True)
class Fitted:
    """A calibration, with what it does for each question."""

    calibration: Calibration
    findings: list[QuestionFit]
    repeats: int  # labels left out because another has the same state and wording


def fit(
    rows: Iterable[Scored],
    setup: Setup,
    max_error: float = 0.05,
    confidence: float = 0.9,
    *,
    across_wordings: bool = False,
) -> Fitted:
    """Fit a calibration to the uncalibrated answers that `setup` gave. Rows with no label are ignored.

    Each wording is fitted to its own labels alone. `across_wordings` also fits a temperature for each type
    and size of question, which applies to every wording with no fit of its own, labelled or not.
    """
    bound, given = Bound(max_error, confidence), labelled(rows)
    distinct = list(map(_one_of, grouped(given, lambda row: (row.state_hash, row.wording)).values()))
    kinds = grouped(distinct, lambda row: kind_of(row.type, len(row.options)))
    if (most := max(map(_states, kinds.values()), default=0)) < FEWEST_STATES:
        raise SettingError(f"too few labels: a calibration needs {FEWEST_STATES} labelled states, not {most}")
    fitting = _Fitting(bound)
    if across_wordings:
        for kind, members in kinds.items():
            fitting.fit_kind(kind, members)
    else:
        fitting.fit_wordings(distinct)
    calibration = Calibration(
        setup=setup,
        max_error=max_error,
        confidence=confidence,
        temperatures=fitting.temperatures,
        questions=fitting.entries,
    )
    return Fitted(calibration, sorted(fitting.findings, key=lambda f: f.question), len(given) - len(distinct))


def calibrated(rows: Iterable[Scored], calibration: Calibration) -> list[Scored]:
    """What an engine with this calibration would have answered in place of these uncalibrated rows."""

    def answered(row: Scored) -> Scored:
        if not calibration.applies_to_wording(row.wording, row.type, len(row.options)):
            return row
        scores = calibration.adjust_wording(row.wording, row.type, _scores(row))
        return replace(row, probabilities=softmax(scores), calibrated=True)

    return list(map(answered, rows))


def fewest_for_threshold(bound: Bound) -> int:
    """The fewest labels of one wording that can earn a threshold: half to fit, and half to test."""
    return 2 * max(bound.fewest, FEWEST_OWN)


class _Fitting:
    """Collects a calibration's entries and the result for each question."""

    def __init__(self, bound: Bound) -> None:
        self.temperatures: dict[str, float] = {}
        self.entries: dict[str, Entry] = {}
        self.findings: list[QuestionFit] = []
        self._bound = bound
        self._rank: dict[str, int] = {}  # of each state being fitted; its fold is its rank modulo FOLDS

    def fit_wordings(self, rows: list[Scored]) -> None:
        """Fit each wording to its own labels alone."""
        rare, common = _rare_and_common(rows, FEWEST_STATES)
        for members in rare:
            self.findings.append(QuestionFit(members, members, "nothing"))
        for members in common:
            self._rank = _state_ranks(members)
            self._fit_wording(members, no_scaling)

    def fit_kind(self, kind: str, rows: list[Scored]) -> None:
        """Fit a temperature shared by one type and size of question, then each common wording's own."""
        self._rank = _state_ranks(rows)
        rare, common = _rare_and_common(rows, FEWEST_OWN)
        # A common wording can have a temperature of its own, so it should not set that of the rest.
        pooled = [row for members in rare for row in members]
        shared = self._fit_shared(pooled if _states(pooled) >= FEWEST_OWN else rows)
        if (scaling := shared(NO_FOLDS)).kept != "nothing":
            self.temperatures[kind] = scaling.temperature
        for members in rare:
            self.findings.append(self._without_threshold(members, self._labels(members), shared))
        for members in common:
            self._fit_wording(members, shared)

    def _fit_wording(self, rows: list[Scored], shared: Fitter) -> None:
        rows.sort(key=lambda row: self._rank[row.state_hash])
        labels = self._labels(rows)
        self.findings.append(self._with_threshold(rows, labels) or self._from_all(rows, labels, shared))

    def _fit_shared(self, rows: list[Scored]) -> Fitter:
        if _states(rows) < FEWEST_STATES:
            return no_scaling
        labels = self._labels(rows)
        temperature = fitted(partial(fit_temperature, kept="type temperature"), labels)
        return best_of(labels, [no_scaling], [temperature])

    def _with_threshold(self, rows: list[Scored], labels: LabelledScores) -> QuestionFit | None:
        """Fit to half of the labels, and test thresholds on the other half.

        The shared temperature is not a candidate, because it saw both halves. If no threshold passes, the
        caller fits again to all labels, so labels are held back only when that earns a threshold.
        """
        if len(rows) < fewest_for_threshold(self._bound):
            return None
        half = len(rows) // 2
        first, second = labels[:half], labels[half:]
        choice = best_of(first, [no_scaling], _own_fits(first))
        scaling = choice(NO_FOLDS)
        predicted = scaling.predict(second)
        test = TopAnswers.of(predicted, second.gold)
        threshold = self._bound.threshold(TopAnswers.of(scaling.predict(first), first.gold), test)
        if threshold is None:
            return None
        self._store(rows[0], scaling, threshold)
        after = _with_probabilities(rows, np.concatenate([_held_out_answers(choice, first), predicted]))
        return QuestionFit(rows, after, scaling.kept, threshold, float(np.mean(test.top >= threshold)))

    def _from_all(self, rows: list[Scored], labels: LabelledScores, shared: Fitter) -> QuestionFit:
        choice = best_of(labels, [shared, no_scaling], _own_fits(labels))
        if (scaling := choice(NO_FOLDS)).kept != shared(NO_FOLDS).kept:
            self._store(rows[0], scaling)
        return self._without_threshold(rows, labels, choice)

    def _without_threshold(self, rows: list[Scored], labels: LabelledScores, choice: Fitter) -> QuestionFit:
        predicted = _held_out_answers(choice, labels)
        finding = QuestionFit(rows, _with_probabilities(rows, predicted), choice(NO_FOLDS).kept)
        if finding.wordings > 1 or not finding.skill:
            return finding
        if not (size := self._bound.test_size(TopAnswers.of(predicted, labels.gold))):
            return finding
        needed = max(2 * size, fewest_for_threshold(self._bound), 1.5 * len(rows))
        return replace(finding, needed=10 * math.ceil(needed / 10))

    def _store(self, row: Scored, scaling: Scaling, threshold: float | None = None) -> None:
        bias = None if scaling.bias is None else scaling.bias.tolist()
        self.entries[row.wording] = Entry(
            id=row.question, temperature=scaling.temperature, bias=bias, threshold=threshold
        )

    def _labels(self, rows: list[Scored]) -> LabelledScores:
        scores = np.full((len(rows), max(len(row.options) for row in rows)), -np.inf)
        for at, row in enumerate(rows):
            scores[at, : len(row.options)] = _scores(row)
        folds = [self._rank[row.state_hash] % FOLDS for row in rows]
        return LabelledScores(scores, np.array([row.gold for row in rows]), np.array(folds))


def _one_of(repeats: list[Scored]) -> Scored:
    """Pick by hash among rows that repeat a state. The first would be biased in a file sorted by label."""
    if len(repeats) == 1:
        return repeats[0]
    return min(repeats, key=lambda row: digest([row.state_hash, row.case]))


def _rare_and_common(rows: list[Scored], fewest: int) -> tuple[list[list[Scored]], list[list[Scored]]]:
    """The rows of wordings with under `fewest` labels, by question id, and the other rows, by wording."""
    counts = Counter(row.wording for row in rows)
    rare = grouped((row for row in rows if counts[row.wording] < fewest), lambda row: row.question)
    common = grouped((row for row in rows if counts[row.wording] >= fewest), lambda row: row.wording)
    return list(rare.values()), list(common.values())


def _state_ranks(rows: list[Scored]) -> dict[str, int]:
    """Each state's rank in a pseudo-random order, independent of the labels and of the file's order."""
    return {state: rank for rank, state in enumerate(sorted({row.state_hash for row in rows}, key=digest))}


def _own_fits(labels: LabelledScores) -> list[Fitter]:
    spreads = _BIAS_SPREADS if len(labels) >= FEWEST_OWN else ()
    biases = [fitted(partial(fit_bias, spread=spread), labels) for spread in spreads]
    return [fitted(fit_temperature, labels), *biases]


def _held_out_answers(choice: Fitter, labels: LabelledScores) -> np.ndarray:
    """Held-out log probabilities. If the final fit changes nothing, neither do those of the folds."""
    return held_out(no_scaling if choice(NO_FOLDS).kept == "nothing" else choice, labels)


def _log_shares(values: Sequence[Hashable]) -> np.ndarray:
    counts = Counter(values)
    return np.log([counts[value] / len(values) for value in values])


def _scores(row: Scored) -> list[float]:
    floor = (row.top or 1) * math.exp(-WIDEST_GAP)
    return [math.log(max(probability, floor)) for probability in row.probabilities]


def _with_probabilities(rows: list[Scored], predicted: np.ndarray) -> list[Scored]:
    padded = zip(rows, np.exp(predicted), strict=True)
    return [replace(row, probabilities=values[: len(row.options)].tolist()) for row, values in padded]


def _states(rows: list[Scored]) -> int:
    return len({row.state_hash for row in rows})
