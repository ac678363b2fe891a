"""95% intervals. Answers about one state are correlated, so the sampling unit is the state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import bdtr, betaincinv

from engine.evaluation import metrics
from engine.evaluation.labelled import Labelled
from engine.evaluation.metrics import Rows

TAIL = 0.025
LEAST_STATES = 5  # with fewer, the bootstrap gives no interval
MOST_RESAMPLES, FEWEST_RESAMPLES = 1000, 200
WEIGHTS_IN_ALL = 4_000_000  # resamples times rows, within those limits
WEIGHTS_AT_ONCE = 500_000  # bounds the memory of one block of resamples

Metric = Callable[[Rows, np.ndarray | None], metrics.Value]


@dataclass(frozen=True)
class Estimate:
    """A figure and its interval. `value` is None if undefined, and the bounds if the data give none."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def rate(flags: Sequence[bool] | np.ndarray, states: Sequence[str] | np.ndarray) -> Estimate:
    """The share of true flags, with Korn and Graubard's interval: Clopper-Pearson on the effective size.

    Unlike a bootstrap, it keeps its width when every flag is the same.
    """
    if not len(flags):
        return Estimate()
    state, share = np.unique(states, return_inverse=True)[1], float(np.mean(flags))
    sizes = np.bincount(state)
    variance = np.square(np.bincount(state, np.array(flags, float)) - share * sizes).sum() / len(flags) ** 2
    if variance > 1e-20:
        rows = min(len(flags), share * (1 - share) / variance)
    else:  # the correlation within a state cannot be estimated, so assume that it is perfect
        rows = len(flags) ** 2 / np.square(sizes).sum()
    yes, no = rows * share, rows * (1 - share)
    low = betaincinv(yes, no + 1, TAIL) if yes else 0
    high = betaincinv(yes + 1, no, 1 - TAIL) if no else 1
    return Estimate(share, float(low), float(high))


def fewest_states(share: float) -> int | None:
    """How many flawless states put the interval of a `rate` at or above `share`. None if no number does."""
    if share >= 1:
        return None
    return math.ceil(math.log(TAIL) / math.log(share)) if share > 0 else 0


def bootstrap(metric: Metric, rows: Rows, *, centred: bool = False) -> Estimate:
    """A metric with its percentile interval over resampled states.

    `centred` shifts the interval onto the value, for a share that resampling biases down, such as macro F1.
    """
    rows = Labelled.of(rows)
    value = float(metric(rows, None))
    if np.isnan(value):
        return Estimate()
    draws = _draws(metric, rows)
    if draws is None or np.isnan(draws).mean() > TAIL:
        return Estimate(value)
    low, middle, high = np.nanquantile(draws, [TAIL, 0.5, 1 - TAIL])
    if np.isclose(low, high):
        return Estimate(value)
    if centred:
        low, high = max(low + value - middle, 0), min(high + value - middle, 1)
    return Estimate(value, float(min(low, value)), float(max(high, value)))


def calibration_error(rows: Rows) -> Estimate:
    """ECE with its interval. Noise only adds to ECE, so percentiles would never reach 0.

    ECE is the L1 norm of the bins' gaps, so its error is at most the L1 norm of the gaps' errors.
    """
    rows = Labelled.of(rows)
    gaps = metrics.calibration_gaps(rows)
    value, draws = float(np.abs(gaps).sum()), _draws(metrics.calibration_gaps, rows)
    if draws is None:
        return Estimate(value)
    radius = float(np.quantile(np.abs(draws - gaps).sum(-1), 1 - 2 * TAIL))
    if np.isclose(radius, 0):
        return Estimate(value)
    return Estimate(value, max(value - radius, 0), min(value + radius, 1))


def median(values: Sequence[float]) -> Estimate:
    """The median, with a distribution-free interval between two order statistics."""
    if not values:
        return Estimate()
    ranked, middle = sorted(values), float(np.median(values))
    outside = int((bdtr(np.arange(len(ranked)), len(ranked), 0.5) <= TAIL).sum())
    return Estimate(middle, ranked[outside - 1], ranked[-outside]) if outside else Estimate(middle)


def _draws(metric: Metric, rows: Labelled) -> np.ndarray | None:
    """The metric on each bootstrap resample, computed in blocks of weights [resamples, rows]."""
    # If every answer is right then so is every resample, and the interval would be falsely narrow.
    if rows.states.max() + 1 < LEAST_STATES or rows.hits.all():
        return None
    total = min(max(WEIGHTS_IN_ALL // len(rows), FEWEST_RESAMPLES), MOST_RESAMPLES)
    picked, block = _times_picked(int(rows.states.max()) + 1, total), max(WEIGHTS_AT_ONCE // len(rows), 1)
    weights = (picked[at : at + block].take(rows.states, 1).astype(float) for at in range(0, total, block))
    return np.concatenate([metric(rows, each) for each in weights])


@lru_cache(maxsize=1)  # every metric reads the same resamples
def _times_picked(states: int, resamples: int) -> np.ndarray:
    """How often each state is drawn, [resamples, states]. The seed is fixed, so reports are repeatable."""
    random = np.random.default_rng(0)
    picked = np.empty((resamples, states), np.uint8)  # the chance of a count over 255 is under 1e-500
    for counts in picked:
        counts[:] = np.bincount(random.integers(states, size=states), minlength=states)
    return picked
