"""Metrics against brute force and scipy, and intervals against simulation."""

import math
from dataclasses import astuple, replace
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from engine.evaluation import intervals, metrics
from engine.evaluation.cases import Scored

METRICS = [
    metrics.accuracy,
    metrics.f1,
    metrics.auroc,
    metrics.log_loss,
    metrics.brier,
    metrics.ece,
    metrics.coverage,
]


def row(probabilities, gold, question="q", state="s", kind="choice", options=None):
    options = options or (["yes", "no"] if kind == "noul" else list("abcdefg")[: len(probabilities)])
    return Scored("case", str(state), question, "w", kind, options, list(probabilities), gold)


def drawn(seed, count, size, **fields):
    """Calibrated answers, in twentieths so that they tie."""
    random, rows = np.random.default_rng(seed), []
    for state in range(count):
        probabilities = random.multinomial(20, random.dirichlet([0.4] * size)) / 20
        rows.append(
            row(probabilities.tolist(), int(random.choice(size, p=probabilities)), state=state, **fields)
        )
    return rows


def mixed(seed):
    return [
        *drawn(seed, 25, 2, question="x", kind="noul"),
        *drawn(seed + 100, 15, 2, question="y", kind="noul"),
        *drawn(seed + 200, 30, 3, question="z", kind="score"),
        *drawn(seed + 300, 10, 7),
    ]


def by_option(measure, rows):
    """What `f1` and `auroc` should do with the rows of `mixed`."""
    means, sizes = [], []
    for kind in ("noul", "score", "choice"):
        group = [r for r in rows if r.type == kind]
        values = [measure(group, i) for i in range(1 if kind == "noul" else len(group[0].options))]
        means.append(fmean(value for value in values if value is not None))
        sizes.append(len(group))
    return fmean(means, sizes)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_their_definitions(seed):
    rows = mixed(seed)
    top = np.array([max(r.probabilities) for r in rows])
    right = np.array([np.argmax(r.probabilities) == r.gold for r in rows])

    def f1(group, i):
        pairs = [(np.argmax(r.probabilities) == i, r.gold == i) for r in group]
        both, one = pairs.count((True, True)), pairs.count((True, False)) + pairs.count((False, True))
        return both / (both + one / 2) if both + one else None

    def auroc(group, i):
        own, rest = ([r.probabilities[i] for r in group if (r.gold == i) == side] for side in (True, False))
        return (
            stats.mannwhitneyu(own, rest, method="asymptotic")[0] / len(own) / len(rest)
            if own and rest
            else None
        )

    tenths = np.minimum(np.round(top * 20) // 2, 9)
    expected = [
        right.mean(),
        by_option(f1, rows),
        by_option(auroc, rows),
        fmean(-math.log(r.probabilities[r.gold]) for r in rows),
        fmean(np.square(r.probabilities - np.eye(len(r.options))[r.gold]).sum() for r in rows),
        sum(
            (tenths == b).mean() * abs(top[tenths == b].mean() - right[tenths == b].mean())
            for b in set(tenths)
        ),
        max([(top >= t).mean() for t in top if (~right[top >= t]).mean() <= 0.05], default=0),
    ]
    unlabelled = row([0.9, 0.1], None)
    assert [metric([unlabelled, *rows]) for metric in METRICS] == pytest.approx(expected)
    bins = metrics.reliability(rows)
    assert sum(b.answers * abs(b.top - b.accuracy) for b in bins) / len(rows) == pytest.approx(expected[5])


@pytest.mark.parametrize("metric", METRICS)
def test_a_weight_counts_as_that_many_copies(metric):
    rows = mixed(0)
    weights = np.random.default_rng(1).integers(3, size=(4, len(rows)))
    copies = [[r for r, count in zip(rows, counts, strict=True) for _ in range(count)] for counts in weights]
    assert metric(rows, weights.astype(float)) == pytest.approx([metric(each) for each in copies])


@pytest.mark.parametrize("metric", [*METRICS, metrics.majority_accuracy])
def test_no_labels_give_nan(metric):
    assert math.isnan(metric([row([0.5, 0.5], None)]))


def test_always_saying_no_to_rare_positives_shows_no_skill():
    rows = [row([0.04, 0.96], int(i % 25 > 0), f"q{i % 4}", i, "noul") for i in range(100)]
    assert metrics.accuracy(rows) == metrics.majority_accuracy(rows) == 0.96
    assert (metrics.f1(rows), metrics.auroc(rows)) == (0, 0.5)


def test_the_majority_is_per_question_by_name_or_by_position():
    shuffled = [row([1, 0], 0, options=["a", "b"]), row([1, 0], 1, options=["b", "a"])]
    varied = [row([1, 0], gold, "v", options=[f"{i}a", f"{i}b"]) for i, gold in enumerate([1, 1, 0])]
    assert metrics.majority_accuracy(shuffled + varied) == 4 / 5


def test_a_threshold_cannot_part_ties_and_a_zero_costs_a_finite_loss():
    rows = [row([1.0, 0.0], 0)] * 9 + [row([1.0, 0.0], 1)]
    assert (metrics.coverage(rows), metrics.coverage(rows, budget=0.1)) == (0, 1)
    assert metrics.log_loss(rows) == pytest.approx(-math.log(1e-6) / 10)


@pytest.mark.parametrize("hits", [0, 1, 13, 20])
@pytest.mark.parametrize("copies", [1, 5])
def test_a_rate_has_the_exact_interval_however_often_its_states_repeat(hits, copies):
    flags, states = [i < hits for i in range(20)] * copies, [str(i) for i in range(20)] * copies
    exact = stats.binomtest(hits, 20).proportion_ci()
    assert astuple(intervals.rate(flags, states)) == pytest.approx((hits / 20, *exact))


def test_a_rates_interval_covers_when_a_states_answers_go_together():
    random, states = np.random.default_rng(0), np.repeat(np.arange(40), 12).astype(str)
    covered = 0
    for _ in range(400):
        flags = random.random((40, 12)) < random.beta(1.6, 0.4, (40, 1))
        estimate = intervals.rate(flags.ravel(), states)
        covered += estimate.low <= 0.8 <= estimate.high
    assert 0.92 <= covered / 400 <= 0.99


def test_the_bootstrap_resamples_states_and_agrees_with_scipy():
    rows = drawn(0, 150, 3)
    losses = [-math.log(r.probabilities[r.gold]) for r in rows]
    reference = stats.bootstrap([losses], np.mean, method="percentile", random_state=0).confidence_interval
    once = intervals.bootstrap(metrics.log_loss, rows)
    assert (once.low, once.high) == pytest.approx(reference, abs=0.015)
    assert astuple(intervals.bootstrap(metrics.log_loss, rows * 5)) == pytest.approx(astuple(once))


def test_the_interval_of_ece_reaches_zero_for_calibrated_answers_only():
    assert sum(intervals.calibration_error(drawn(seed, 100, 3)).low == 0 for seed in range(20)) >= 18
    guesses = [replace(r, gold=i % 3) for i, r in enumerate(drawn(0, 200, 3))]
    assert intervals.calibration_error(guesses).low > 0.2


def test_too_little_evidence_gives_no_interval():
    rows = drawn(0, 40, 2, kind="noul")
    flawless = [replace(r, gold=r.predicted) for r in rows]
    one_positive = [replace(r, gold=int(i > 0)) for i, r in enumerate(rows)]
    assert intervals.bootstrap(metrics.auroc, rows).low is not None
    assert intervals.calibration_error(flawless).low is None
    assert intervals.bootstrap(metrics.auroc, one_positive).low is None
    assert intervals.bootstrap(metrics.brier, [replace(r, state_hash="one") for r in rows]).low is None


@pytest.mark.parametrize("count", [6, 17, 30])
def test_the_medians_interval_matches_scipy(count):
    values = np.random.default_rng(count).exponential(size=count).tolist()
    reference = stats.quantile_test(values).confidence_interval()
    assert astuple(intervals.median(values)) == pytest.approx((np.median(values), *reference))
