"""Temperatures and biases that minimise log loss, and choosing among them by cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import numpy as np
from scipy.optimize import minimize, minimize_scalar

FOLDS = 5
_LOG_RANGE = (-np.log(100), np.log(100))  # of a temperature
_LOG_SPREAD = 1.5  # of the prior on a temperature's logarithm
_LEAST_GAIN = 1.0  # nats over all held-out labels; a smaller gain is often chance

Kept = Literal["nothing", "type temperature", "temperature", "bias"]
Folds = frozenset[int]
NO_FOLDS: Folds = frozenset()


@dataclass(frozen=True)
class LabelledScores:
    """Labelled answers as arrays, with their cross-validation folds."""

    scores: np.ndarray  # [labels, options] log probabilities; -inf pads a question with fewer options
    gold: np.ndarray  # [labels]
    fold: np.ndarray  # [labels], the same for all labels of a state

    def __len__(self) -> int:
        return len(self.gold)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return type(self)(self.scores[which], self.gold[which], self.fold[which])

    def without(self, hidden: Folds) -> Self:
        return self[~np.isin(self.fold, list(hidden))]

    def loss(self, predicted: np.ndarray) -> float:
        """The summed log loss of log probabilities [labels, options]."""
        return -float(predicted[np.arange(len(self)), self.gold].sum())

    def targets(self) -> np.ndarray:
        """The probabilities [labels, options] that a fit aims at, as in Platt scaling.

        n right answers show an error rate of about 1 / (2n + 2) by Jeffreys' prior, not of 0. That share of
        each label goes to its other options, so that a small flawless sample cannot make the model certain.
        """
        right = np.arange(self.scores.shape[1]) == self.gold[:, None]
        others = np.isfinite(self.scores) & ~right
        doubt = others / np.maximum(others.sum(1, keepdims=True), 1) / (2 * len(self) + 2)
        return doubt + right * (1 - doubt.sum(1, keepdims=True))


@dataclass(frozen=True)
class Scaling:
    """scores / temperature + bias. `kept` names the kind of fit, as the report shows it."""

    kept: Kept = "nothing"
    temperature: float = 1.0
    bias: np.ndarray | None = None

    def predict(self, labels: LabelledScores) -> np.ndarray:
        """Log probabilities [labels, options]."""
        return _log_softmax(labels.scores / self.temperature + (0 if self.bias is None else self.bias))


Fitter = Callable[[Folds], Scaling]
"""Given the folds to hide, returns a scaling that was fitted and selected without their labels."""


def no_scaling(hidden: Folds) -> Scaling:
    """The fitter that changes nothing."""
    return Scaling()


def fitted(solve: Callable[[LabelledScores], Scaling], labels: LabelledScores) -> Fitter:
    """A fitter that runs `solve` on the folds that are not hidden, once for each set of them."""
    return cache(lambda hidden: solve(labels.without(hidden)))


def best_of(labels: LabelledScores, free: Sequence[Fitter], own: Sequence[Fitter]) -> Fitter:
    """Select the fitter with the lowest held-out loss. One in `own` must win by _LEAST_GAIN.

    The selection is itself a `Fitter`, so holding it out is nested cross-validation, and a lucky selection
    does not count as skill.
    """

    def choose(hidden: Folds) -> Scaling:
        seen = labels.without(hidden)
        losses = {fit: seen.loss(held_out(fit, seen, hidden)) for fit in [*free, *own]}
        return min(losses, key=lambda fit: losses[fit] + _LEAST_GAIN * (fit in own))(hidden)

    return cache(choose)


def held_out(fit: Fitter, labels: LabelledScores, hidden: Folds = NO_FOLDS) -> np.ndarray:
    """Log probabilities [labels, options], each from a scaling that saw no label of its state."""
    predicted = np.empty_like(labels.scores)
    for fold in set(labels.fold.tolist()):
        predicted[labels.fold == fold] = fit(hidden | {fold}).predict(labels[labels.fold == fold])
    return predicted


def fit_temperature(labels: LabelledScores, kept: Kept = "temperature") -> Scaling:
    """The temperature with the least log loss, under a log-normal prior."""
    targets, real = labels.targets(), np.isfinite(labels.scores)

    def objective(log_temperature: float) -> float:
        predicted = Scaling(kept, np.exp(log_temperature)).predict(labels)
        return -_dot(targets[real], predicted[real]) + (log_temperature / _LOG_SPREAD) ** 2 / 2

    return Scaling(kept, float(np.exp(minimize_scalar(objective, bounds=_LOG_RANGE).x)))


def fit_bias(labels: LabelledScores, spread: float) -> Scaling:
    """A temperature and a bias. `spread` is the prior's standard deviation for one option's offset.

    Scores are split into the model's mean leaning and each state's departure from it, and each part gets a
    factor. So one number undoes a strong leaning, however many options there are and however few labels
    each has, and the offsets need cover only what is left:

        logits = departure / temperature + factor * leaning + offsets
    """
    if not len(labels):
        return Scaling()
    centred = labels.scores - labels.scores.mean(1, keepdims=True)
    leaning = centred.mean(0)
    departure, targets = centred - leaning, labels.targets()
    # The parameters are log(temperature), factor - 1 and the offsets: all zero changes nothing.
    precision = np.array([_LOG_SPREAD, 1.0, *[spread] * len(leaning)]) ** -2

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = departure * np.exp(-x[0])
        predicted = _log_softmax(scaled + (1 + x[1]) * leaning + x[2:])
        residual = np.exp(predicted) - targets
        by_option = residual.sum(0)
        gradient = np.concatenate([[-_dot(residual, scaled), by_option @ leaning], by_option])
        return -_dot(targets, predicted) + precision @ x**2 / 2, gradient + precision * x

    bounds = [_LOG_RANGE, *[(None, None)] * (len(precision) - 1)]
    x = minimize(objective, np.zeros(len(precision)), jac=True, method="L-BFGS-B", bounds=bounds).x
    temperature = float(np.exp(x[0]))
    return Scaling("bias", temperature, (1 + x[1] - 1 / temperature) * leaning + x[2:])


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """A dot product that avoids BLAS, whose threads cost more than they save here."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
