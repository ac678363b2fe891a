"""Thresholds on the top probability, with a finite-sample bound on the error among accepted answers.

The method is fixed-sequence testing. One sample puts candidate thresholds in an order. On a second sample
each in turn gets an exact binomial test, and the first failure ends the search. A bad threshold can be
returned only if the first bad one in that order passed its test, so the many tests need no correction.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import bdtr, bdtrik

from engine.errors import SettingError

_STEP = 1e-6  # thresholds lie on this grid
_POWER = 0.8  # the statistical power that `test_size` aims at
_FEWEST_SEEN = 10  # `test_size` ignores a threshold that fewer answers reach


class TopAnswers(NamedTuple):
    """The top probability of each answer, and whether it was wrong. No two answers share a state."""

    top: np.ndarray  # [answers] the top probability
    wrong: np.ndarray  # [answers] bool

    @classmethod
    def of(cls, log_probabilities: np.ndarray, gold: np.ndarray) -> Self:
        return cls(np.exp(log_probabilities.max(1)), log_probabilities.argmax(1) != gold)

    def accepted(self, thresholds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each threshold, how many answers reach it and the sum of their `values`."""
        order = np.argsort(-self.top)
        counts = np.searchsorted(-self.top[order], -thresholds, side="right")
        return counts, np.concatenate([[0], np.cumsum(values[order])])[counts]


@dataclass(frozen=True)
class Bound:
    """At most `max_error` of accepted answers are wrong, with this `confidence`."""

    max_error: float = 0.05
    confidence: float = 0.9

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 1e-6 <= value < 1:
                raise SettingError(f"{name} should be a share between 0 and 1, not {value}")

    @property
    def fewest(self) -> int:
        """The fewest accepted answers that can prove the bound, if none of them is wrong."""
        return math.ceil(math.log1p(-self.confidence) / math.log1p(-self.max_error))

    def threshold(self, plan: TopAnswers, test: TopAnswers) -> float | None:
        """The lowest threshold that passes on `test`, among candidates taken from `plan`.

        The scaling must have been fitted without `test`.
        """
        candidates, counts, errors = _forecast(plan)
        # Start where a pass is likeliest: a higher threshold accepts too few, a lower one too many errors.
        margin = (self.max_error * counts - errors) / np.sqrt(counts)
        enough = counts * len(test.top) >= self.fewest * len(plan.top)
        candidates = candidates[np.where(enough, margin, -np.inf).argmax() :]
        accepted, wrong = test.accepted(candidates, test.wrong)
        passes = bdtr(wrong, accepted, self.max_error) <= 1 - self.confidence
        passed = int(np.logical_and.accumulate(passes).sum())
        return float(candidates[passed - 1]) if passed else None

    def test_size(self, seen: TopAnswers) -> int | None:
        """Roughly how many test labels would yield a threshold; None if the surest answers fall short."""
        candidates, counts, errors = _forecast(seen)
        # The best of many candidates is partly luck, so assume at least the errors its probabilities imply.
        rates = np.maximum(errors, seen.accepted(candidates, 1 - seen.top)[1]) / counts
        sizes = np.ceil(self.fewest * 1.1 ** np.arange(50)).astype(int)
        allowed = np.floor(bdtrik(1 - self.confidence, sizes, self.max_error))
        likely = bdtr(allowed, sizes, rates[:, None]) >= _POWER  # [candidates, sizes]
        likely[counts < _FEWEST_SEEN] = False
        needed = np.where(likely, sizes, np.inf).min(1) * len(seen.top) / counts
        return math.ceil(needed.min()) if likely.any() else None


def _forecast(seen: TopAnswers) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidate thresholds from high to low, how many answers each accepts, and the errors to expect."""
    # A step below each answer, so that rounding cannot put the same answer under its threshold later.
    candidates = np.unique(np.round((np.floor(seen.top / _STEP) - 1) * _STEP, 6))[::-1]
    # Average the observed errors, which are noisy, with those the probabilities imply, which may be biased.
    return candidates, *seen.accepted(candidates, (seen.wrong + 1 - seen.top) / 2)
