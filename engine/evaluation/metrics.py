"""How good answers are. Rows may mix types and option counts; those without a label are left out.

A metric is a float, NaN where it is undefined. Given `weights` of shape [resamples, labelled rows], which
say how often each row counts, it is an array [resamples] instead. To take several metrics of the same rows,
pass them as `Labelled`, which caches its arrays.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from engine.evaluation.cases import Scored
from engine.evaluation.labelled import Labelled, OneVsRest

BINS = 10
ERROR_BUDGET = 0.05
LEAST_PROBABILITY = 1e-6  # hosted answers are rounded to 0, whose loss would be infinite

Rows = Sequence[Scored]
Weights = np.ndarray | None
Value = Any  # a float, or an array [resamples]


class Bin(NamedTuple):
    """One bin of a reliability diagram."""

    answers: int
    top: float  # the mean top probability
    accuracy: float


class Curve(NamedTuple):
    """What accepting the answers at or above each threshold gives, from the highest threshold down."""

    threshold: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray  # the share of the accepted answers that are wrong


def accuracy(rows: Rows, weights: Weights = None) -> Value:
    """The share of rows whose most likely option is the label."""
    return _mean(Labelled.of(rows).hits, weights)


def majority_accuracy(rows: Rows) -> float:
    """The accuracy of always giving each question's commonest label."""
    return _mean(Labelled.of(rows).majority_hits, None)


def log_loss(rows: Rows, weights: Weights = None) -> Value:
    """The mean negative log probability of the label, in nats."""
    return _mean(-np.log(np.maximum(Labelled.of(rows).gold_probability, LEAST_PROBABILITY)), weights)


def brier(rows: Rows, weights: Weights = None) -> Value:
    """The mean squared error of the probabilities, summed over the options: from 0 to 2."""
    return _mean(Labelled.of(rows).squared_error, weights)


def ece(rows: Rows, weights: Weights = None) -> Value:
    """Expected calibration error of the top probability, over BINS bins of equal width."""
    return np.abs(calibration_gaps(rows, weights)).sum(-1)


def calibration_gaps(rows: Rows, weights: Weights = None) -> np.ndarray:
    """[..., BINS]: each bin's mean top probability less its accuracy, times its share of the rows."""
    rows = Labelled.of(rows)
    counts, bins = _counts(len(rows), weights), _bins(rows.top)
    errors = np.atleast_2d(counts * (rows.top - rows.hits))
    gaps = np.array([np.bincount(bins, each, BINS) for each in errors]).reshape(*counts.shape[:-1], BINS)
    return _ratio(gaps, counts.sum(-1, keepdims=True))


def reliability(rows: Rows) -> list[Bin]:
    """The bins of `ece` that are not empty."""
    rows = Labelled.of(rows)
    top, right = rows.top, rows.hits
    members = (_bins(top) == index for index in range(BINS))
    return [Bin(int(m.sum()), float(top[m].mean()), float(right[m].mean())) for m in members if m.any()]


def risk_coverage(rows: Rows, weights: Weights = None) -> Curve:
    """The risk-coverage curve, with a point for each distinct top probability."""
    rows = Labelled.of(rows)
    order = rows.surest_first
    top = rows.top[order]
    # A threshold cannot separate equal probabilities, so each run of them gives one point.
    cuts = np.flatnonzero(np.diff(top, append=-1))
    counts = _counts(len(top), weights).take(order, -1)
    accepted = counts.cumsum(-1).take(cuts, -1)
    wrong = (counts * ~rows.hits[order]).cumsum(-1).take(cuts, -1)
    return Curve(top[cuts], _ratio(accepted, accepted[..., -1:]), _ratio(wrong, accepted))


def coverage(rows: Rows, weights: Weights = None, *, budget: float = ERROR_BUDGET) -> Value:
    """The largest share that one threshold accepts with at most `budget` of it wrong, on these very rows."""
    curve = risk_coverage(rows, weights)
    if not len(curve.threshold):
        return np.nan
    return np.where(curve.risk <= budget, curve.coverage, 0).max(-1)


def f1(rows: Rows, weights: Weights = None) -> Value:
    """The F1 of yes, over all nouls together. For any other question, the macro F1 of its options."""
    rows = Labelled.of(rows)
    options, counts = rows.options, _counts(len(rows), weights)
    each = _ratio(2 * options.right_and_chosen(counts), options.right(counts) + options.chosen(counts))
    return _over_options(each, options, counts)


def auroc(rows: Rows, weights: Weights = None) -> Value:
    """The AUROC of yes, over all nouls together. For any other question, the mean one-vs-rest AUROC."""
    rows = Labelled.of(rows)
    options, counts = rows.options, _counts(len(rows), weights)
    return _over_options(_ratio(*options.pairs(counts)), options, counts)


def _over_options(values: np.ndarray, options: OneVsRest, counts: np.ndarray) -> Value:
    """The mean over each question's options, then over questions by their rows. NaNs are skipped."""
    undefined = np.isnan(values)
    means = _ratio(options.by_question(np.where(undefined, 0, values)), options.by_question(1.0 - undefined))
    sizes = np.where(np.isnan(means), 0, options.rows_by_question(counts))
    return _ratio(np.nansum(means * sizes, -1), sizes.sum(-1))


def _bins(top: np.ndarray) -> np.ndarray:
    return np.minimum((top * BINS).astype(int), BINS - 1)


def _counts(rows: int, weights: Weights) -> np.ndarray:
    return np.ones(rows) if weights is None else weights


def _mean(values: ArrayLike, weights: Weights) -> Value:
    column = np.asarray(values, float)
    counts = _counts(len(column), weights)
    return _ratio(np.einsum("...i,i", counts, column), counts.sum(-1))


def _ratio(top: ArrayLike, bottom: ArrayLike) -> Value:
    with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN that means undefined
        return np.divide(top, bottom)
