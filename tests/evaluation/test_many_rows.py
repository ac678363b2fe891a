"""What makes large files cheap gives the results of the plain way, and does its work once for each row."""

import json
import math
import random
import weakref
from collections import defaultdict
from dataclasses import astuple
from statistics import fmean

import numpy as np
import pytest

from bench import rows as benchmark
from engine.cli.render.calibrate import _named
from engine.deciders.null import NullDecider
from engine.evaluation import intervals, labelled, metrics, wordings
from engine.evaluation.cases import Scored, read_cases, rows_of
from engine.evaluation.report.flips import run_with_flips
from engine.receipts.records import Receipts


def ragged(seed, count=60):
    """Options that differ in name, number and order from row to row, tied answers, and repeated states."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        kind = rng.choice(["noul", "choice", "choice", "score"])
        options = ["yes", "no"] if kind == "noul" else rng.sample("abcdefg", rng.randint(1, 5))
        shares = [rng.randint(0, 3) + (at == 0) for at in range(len(options))]
        probabilities, state = [share / sum(shares) for share in shares], str(rng.randrange(count // 2))
        gold = rng.randrange(len(options))
        rows.append(Scored("c", state, rng.choice("pq"), "w", kind, options, probabilities, gold))
    return rows


def plain_f1(offers):
    doubled = sum(right + chosen for _, right, chosen in offers)
    return 2 * sum(right and chosen for _, right, chosen in offers) / doubled if doubled else None


def plain_auroc(offers):
    pairs = [(p, q) for p, right, _ in offers if right for q, other, _ in offers if not other]
    return fmean((p > q) + (p == q) / 2 for p, q in pairs) if pairs else None


def over_options(measure, rows):
    offers, sizes = defaultdict(lambda: defaultdict(list)), defaultdict(int)
    for row in rows:
        question = row.type == "noul" or (row.question, row.type)
        sizes[question] += 1
        for at, name in enumerate(row.options[:1] if row.type == "noul" else row.options):
            offers[question][name].append((row.probabilities[at], at == row.gold, at == row.predicted))
    values = {q: [v for v in map(measure, each.values()) if v is not None] for q, each in offers.items()}
    defined = [question for question in values if values[question]]
    return fmean([fmean(values[q]) for q in defined], [sizes[q] for q in defined]) if defined else math.nan


@pytest.mark.parametrize(("metric", "plain"), [(metrics.f1, plain_f1), (metrics.auroc, plain_auroc)])
@pytest.mark.parametrize("seed", range(20))
def test_all_options_at_once_match_one_at_a_time(metric, plain, seed, monkeypatch):
    monkeypatch.setattr(labelled, "KEYS_AT_ONCE", 50)
    rows = ragged(seed, 4 + 5 * seed)
    weights = np.random.default_rng(seed).integers(3, size=(3, len(rows)))
    copies = [[row for row, n in zip(rows, each, strict=True) for _ in range(n)] for each in weights]
    found = [metric(rows), *metric(rows, weights.astype(float))]
    assert found == pytest.approx([over_options(plain, each) for each in [rows, *copies]], nan_ok=True)


@pytest.mark.parametrize("metric", [metrics.auroc, metrics.brier, metrics.log_loss, metrics.ece])
@pytest.mark.parametrize("at_once", [1, 1000, 10**6])
def test_the_bootstrap_matches_drawing_states_by_hand_in_blocks_of_any_size(metric, at_once, monkeypatch):
    monkeypatch.setattr(intervals, "MOST_RESAMPLES", 50)
    monkeypatch.setattr(intervals, "WEIGHTS_AT_ONCE", at_once)
    rows, rng = ragged(0), np.random.default_rng(0)
    states = sorted({row.state_hash for row in rows})
    draws = [
        metric([row for at in picks for row in rows if row.state_hash == states[at]])
        for picks in rng.integers(len(states), size=(50, len(states)))
    ]
    value, (low, high) = metric(rows), np.quantile(draws, [0.025, 0.975])
    assert astuple(intervals.bootstrap(metric, rows)) == pytest.approx(
        (value, min(low, value), max(high, value))
    )


@pytest.mark.parametrize("metric", [metrics.f1, metrics.auroc, metrics.brier, metrics.ece, metrics.coverage])
def test_more_blocks_of_resamples_do_not_read_the_rows_again(metric, monkeypatch):
    rows, reads = ragged(0), []

    class Watched:
        def __init__(self, row):
            self.row = row

        def __getattr__(self, name):
            reads[-1] += 1
            return getattr(self.row, name)

    for at_once in (10**6, 1000):
        monkeypatch.setattr(intervals, "WEIGHTS_AT_ONCE", at_once)
        reads.append(0)
        intervals.bootstrap(metric, list(map(Watched, rows)))
    assert reads[0] == reads[1]


def test_rows_share_a_question_only_if_the_model_would_read_the_same(tmp_path):
    criteria = [{"a": None, "b": None}, {"b": None, "a": None}, {"a": "x", "b": None}, {"a": None, "b": None}]
    asked = [{"q": {"type": "choice", "instructions": None, "criteria": each}} for each in criteria]
    lines = [json.dumps({"state": "s", "questions": questions, "gold": {"q": "a"}}) for questions in asked]
    (tmp_path / "cases.jsonl").write_text("\n".join(lines))
    receipts = Receipts(tmp_path / "receipts.jsonl", keep_state=True)
    for questions in asked:
        receipts.write("s", questions, None, decider="null", seconds=0)
    for name in ("receipts.jsonl", "cases.jsonl"):
        cases = read_cases(tmp_path / name)
        questions = [case.request.questions["q"] for case in cases]
        assert [list(q.criteria.items()) for q in questions] == [list(each.items()) for each in criteria]
        assert [question is questions[0] for question in questions] == [True, False, False, True]
    rows = rows_of(run_with_flips(NullDecider(), cases, resume=False)[0])
    assert [row.gold for row in rows] == [0, 1, 0, 0]
    assert [row.options is rows[0].options for row in rows] == [True, False, True, True]


def test_reordered_choices_are_not_all_held_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(wordings, "REMEMBERED", 5)
    asked = benchmark.questions_of("wide", 0)
    lines = [json.dumps({"state": str(at), "questions": asked, "gold": {"topic": at}}) for at in range(50)]
    (tmp_path / "cases.jsonl").write_text("\n".join(lines))
    seen, alive = [], []

    class Watching(NullDecider):
        def system_one(self, state, questions):
            seen.append(weakref.ref(questions["topic"]))
            alive.append(len({id(each()) for each in seen if each()}))
            return super().system_one(state, questions)

    answers, flips = run_with_flips(Watching(), read_cases(tmp_path / "cases.jsonl"), resume=False)
    assert len(seen) == 100 and max(alive) < 10
    assert [row.gold for row in rows_of(answers)] == list(range(50))
    assert flips == [{"topic": True}] * 50


def test_fits_of_one_question_are_numbered_past_names_that_are_taken():
    names = _named([{"question": name} for name in ("q", "q (3)", "q", "q", "q")])
    assert list(names) == ["q", "q (3)", "q (2)", "q (4)", "q (5)"]


@pytest.mark.slow
def test_the_benchmark_labels_its_files_and_runs_the_stand_in(tmp_path):
    benchmark.write_files(tmp_path, "usual", 12)
    assert [len(case.gold) for case in read_cases(tmp_path / "labelled.jsonl")] == [3] * 12
    assert benchmark.run(tmp_path, benchmark.COMMANDS["calibrate-csv"]).megabytes > 10
    assert json.loads((tmp_path / "calibration.json").read_text())["setup"]["revision"] == "drawn"
