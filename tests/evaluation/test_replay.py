"""Escalation curves, the recommendation, and the `replay` command."""

import json
import random
import weakref
from pathlib import Path

import pytest
from scipy.stats import binom
from typer.testing import CliRunner

from engine import EngineError, SettingError, TooLongError
from engine.cli.commands import app
from engine.deciders import decider
from engine.evaluation import run
from engine.evaluation.cases import Scored
from engine.evaluation.replay import TaskModel, cheapest_plans, escalation_curve, fit_penalty
from engine.harness import Recorded
from engine.readout.calibration import Calibration, Entry
from engine.receipts.records import Receipts
from engine.schema import wording_hash
from tests.support.scripted import RISKY, SETUP, TEAM, Scripted

QUESTIONS = {"risky": RISKY, "team": TEAM}
SECONDS = {"small": 0.02, "large": 0.2, "broken": 0}


def reference_risk(state):
    return [0.9, 0.1] if int(state) % 2 else [0.1, 0.9]


def small_risk(state):
    """Of each 20 states, unsure of 0 to 7, and wrong on 0 to 3."""
    if int(state) % 20 >= 8:
        return reference_risk(state)
    return [0.625, 0.375] if (int(state) % 2 == 1) == (int(state) % 20 >= 4) else [0.375, 0.625]


def too_long(state):
    raise TooLongError("it does not fit")


SCRIPTS = {
    "small": {"risky": small_risk, "team": [0.8, 0.1, 0.1]},
    "large": {"risky": reference_risk, "team": [0.8, 0.1, 0.1]},
    "broken": {"risky": too_long},
}


@pytest.fixture(autouse=True)
def opened(monkeypatch, tmp_path):
    """Candidates from SCRIPTS, on a clock that only they advance. Lists the options that each was given."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    clock, alive, calls = [0.0], weakref.WeakSet(), []

    class Timed(Scripted):
        def system_one(self, state, questions):
            clock[0] += SECONDS[self.name]
            return super().system_one(state, questions)

    def open_decider(spec, **options):
        assert not alive, "the last candidate is still in memory"
        calls.append(options)
        name = spec.partition("@")[0]
        alive.add(fake := Timed(name, **SCRIPTS[name]))
        return fake

    monkeypatch.setattr(decider, "open_decider", open_decider)
    monkeypatch.setattr(run, "perf_counter", lambda: clock[0])
    return calls


def write_log(logged=True, states=range(200)):
    """The reference took a second for each request of two decisions. The labels are all yes."""
    with Path("log.jsonl").open("w") as file:
        for state in map(str, states):
            case = {"state": state, "questions": {name: q.model_dump() for name, q in QUESTIONS.items()}}
            reply = Scripted("big", **SCRIPTS["large"]).system_one(state, QUESTIONS).model_dump(mode="json")
            recorded = {"jev_responses": [reply | {"latency_ms": 1000}]} if logged else {}
            print(json.dumps(case | recorded | {"gold": {"risky": True}}), file=file)
    return "log.jsonl"


def invoke(file, args, **options):
    return CliRunner().invoke(app, ["replay", file, *args.split()], **options)


def replay(file, args):
    return json.loads(invoke(file, f"{args} --json", catch_exceptions=False).stdout)


def random_rows(rng, count):
    tops = [round(rng.uniform(0.51, 1), rng.choice([2, 2, 17])) for _ in range(count)]
    return [
        Scored("c", str(at), "q", "w", "noul", ["yes", "no"], [p, 1 - p], int(rng.random() > p))
        for at, p in enumerate(tops)
    ]


def outcome(rows, threshold):
    """(escalated, agreement), the slow way."""
    unsure = [row.top < threshold for row in rows]
    agreeing = [escalated or row.gold == 0 for escalated, row in zip(unsure, rows, strict=True)]
    return sum(unsure) / len(rows), sum(agreeing) / len(rows)


@pytest.mark.parametrize("seed", range(40))
def test_the_recommendation_is_the_one_that_brute_force_finds(seed):
    rng, count = random.Random(seed), 80
    candidates = [random_rows(rng, count) for _ in range(3)]
    prices, reference_price = [rng.uniform(0, 1) for _ in candidates], rng.uniform(0.2, 3)
    task, success = TaskModel(0.9, rng.randint(1, 20), rng.uniform(0, 0.2)), rng.uniform(0.5, 0.9)
    required = task.agreement_for(success) if seed % 2 else rng.choice([0.6, 0.8, 0.9, 0.95, 1])
    if seed % 2:
        assert task.success(required) == pytest.approx(success) or required == 0

    costs = [reference_price]
    for rows, price in zip(candidates, prices, strict=True):
        for threshold in [0, *(row.top for row in rows)]:
            escalated, agreement = outcome(rows, threshold)
            # Exact binomial tests: that it agrees enough, and that it escalates few enough to pay.
            agrees = binom.sf(round(agreement * count) - 1, count, required) <= 0.025
            affordable = max(1 - price / reference_price, 0)
            pays = not escalated or binom.cdf(round(escalated * count), count, affordable) <= 0.025
            costs += [price + escalated * reference_price] * bool(agrees and pays)

    plans = cheapest_plans(candidates, prices, reference_price, required)
    assert plans[0].cost == pytest.approx(min(costs))
    points = [(0, point) for point in escalation_curve(candidates[0])]
    for at, point in [(plan.candidate, plan.point) for plan in plans] + points:
        if at is not None:
            assert outcome(candidates[at], point.threshold) == pytest.approx(point[1:])


def test_a_recommended_threshold_holds_on_new_traffic():
    rng, runs = random.Random(0), 200
    world = random_rows(rng, 20_000)
    plans = [cheapest_plans([rng.choices(world, k=300)], [0], 1, 0.9)[0] for _ in range(runs)]
    assert all(plan.candidate == 0 for plan in plans)
    thresholds = [plan.point.threshold for plan in plans]
    lowest_sound = next(point.threshold for point in escalation_curve(world) if point.agreement >= 0.9)
    assert sum(threshold < lowest_sound for threshold in thresholds) <= binom.ppf(0.99, runs, 0.025)


@pytest.mark.parametrize(
    ("states", "args", "advice"),
    [
        (range(16), "", "too few cases. Showing this agreement takes at least 72 distinct states"),
        ([*range(16)] * 20, "", "too few cases"),
        (range(71), "", "too few cases"),
        (range(72), "", "Recommended: large, with no escalation"),
        (range(200), "--agreement 1", "no number of cases can show an agreement of 1"),
    ],
)
def test_even_a_flawless_candidate_is_recommended_only_on_enough_states(states, args, advice):
    log, args = write_log(states=states), f"--model large {args}"
    assert advice in invoke(log, args).stdout
    report = replay(log, args)
    assert report["too_few"] == (report["recommendation"] is None) == ("Recommended" not in advice)


def test_the_penalty_is_fitted_through_the_reference():
    assert fit_penalty(0.9, 10, [(0.9, 0.8), (0.8, 0.7), (1, 0.85)]) == pytest.approx(0.1)
    assert fit_penalty(0.9, 10, [(0.9, 0.9), (0.8, 0.6)]) == pytest.approx(0.6 / 5)
    for runs in ([(1, 0.8)], [(0.8, 0.95)]):
        with pytest.raises(SettingError, match="no loss"):
            fit_penalty(0.9, 10, runs)


def test_measured_time_is_the_default_price():
    report = replay(write_log(), "--model small --model large")
    small, large = report["candidates"]
    assert report["reference"] == {"name": "big-model", "cases": 200, "price": 0.5}
    assert (small["price"], large["price"]) == pytest.approx((0.01, 0.1))
    risky = small["questions"]["risky"]
    assert (risky["decisions"], risky["agreement"], risky["latency_p50"]) == pytest.approx((200, 0.8, 0.02))
    assert risky["ece"] == pytest.approx(0.4 * 0.125 + 0.6 * 0.1)
    assert (small["overall"]["agreement"], small["questions"]["team"]["agreement"]) == (0.9, 1)
    assert [plan["model"] for plan in report["plans"]] == ["large", "small", None]
    assert [plan["cost"] for plan in report["plans"]] == pytest.approx([0.1, 0.01 + 0.2 * 0.5, 0.5])


@pytest.mark.parametrize(
    ("args", "model", "threshold", "cost"),
    [
        ("--price 1 --price 5 --reference-price 10", "small", 0.8, 3),
        ("--price 1 --price 5 --reference-price 30", "large", 0, 5),
        ("--price 1 --price 5 --reference-price 1.1", None, None, 1.1),
        ("--price 1 --price 5", "large", 0, 5),
        ("--agreement 0.85", "small", 0, 0.01),
        ("--agreement 0.9", "large", 0, 0.1),  # small agrees on just 0.9 of this log
        ("--success 0.7 --reference-success 0.8 --decisions 7 --penalty 0.1", "small", 0, 0.01),
        ("--success 0.7 --reference-success 0.8 --decisions 8 --penalty 0.1", "large", 0, 0.1),
        ("--success 0.7 --reference-success 0.8 --decisions 10 --observed 0.8:0.66", "small", 0, 0.01),
        ("--success 0.7 --reference-success 0.8 --decisions 10 --observed 0.8:0.64", "large", 0, 0.1),
        ("--success 0.7 --reference-success 0.8 --decisions 1 --penalty 0 --agreement 0.98", "large", 0, 0.1),
    ],
)
def test_prices_and_requirements_decide(args, model, threshold, cost):
    best = replay(write_log(), f"--model small --model large {args}")["recommendation"]
    assert (best["model"], best["threshold"], best["cost"]) == (model, threshold, pytest.approx(cost))


def test_the_terminal_shows_the_curve_and_the_advice():
    task = "--reference-success 0.8 --decisions 10 --penalty 0.1"
    out = " ".join(invoke(write_log(), f"--model small {task}").stdout.split())
    assert "0.60 0.900 0% 0.70 1.000 20% 0.80 1.000 20% 0.90 1.000 70% 0.95 1.000 100%" in out
    assert "small 0.8 20.0% 1.000 0.982 0.800 0.11 0.1" in out
    assert "Recommended: small, escalating below a top probability of 0.8." in out


@pytest.mark.parametrize(("logged", "flag"), [(False, ""), (True, "--gold")])
def test_labels_can_be_the_reference(logged, flag):
    report = replay(write_log(logged), f"--model large {flag}")
    assert report["reference"] == {"name": "the labels", "cases": 200, "price": None}
    assert report["candidates"][0]["overall"]["agreement"] == 0.5
    assert list(report["candidates"][0]["questions"]) == ["risky"]
    assert report["recommendation"] is None
    assert "give --reference-price" in invoke("log.jsonl", f"--model large {flag}").stdout


def test_receipts_count_only_with_a_state_and_a_clear_answer(caplog):
    def record(states, keep_state, risky):
        recorded = Recorded(Scripted(risky=risky), Receipts("receipts.jsonl", keep_state=keep_state))
        for state in states:
            recorded.system_one(str(state), {"risky": RISKY})

    record(range(3), False, reference_risk)
    with pytest.raises(SettingError, match="hold no state"):
        replay("receipts.jsonl", "--model small")
    record(range(2), True, [0.5, 0.5])
    record(range(10), True, reference_risk)
    overall = replay("receipts.jsonl", "--model small")["candidates"][0]["overall"]
    assert (overall["decisions"], overall["agreement"]) == (10, 0.6)
    assert "left out 5 of 15 cases" in caplog.text


def test_the_report_says_which_of_a_candidates_questions_were_calibrated(monkeypatch):
    fitted = Calibration(setup=SETUP, questions={wording_hash(RISKY): Entry(id="risky", temperature=2)})
    monkeypatch.setitem(SCRIPTS, "small", SCRIPTS["small"] | {"calibration": fitted, "raw": True})
    assert "small, calibrated only for risky" in invoke(write_log(), "--model small").stdout
    [found] = replay("log.jsonl", "--model small")["candidates"]
    assert [found["calibrated"], *(q["calibrated"] for q in found["questions"].values())] == [
        False,
        True,
        False,
    ]


def test_a_failing_candidate_costs_only_its_own_result():
    result = invoke(write_log(), "--model broken --model large --price 1 --price 2 --json")
    report = json.loads(result.stdout)
    assert (report["recommendation"]["model"], report["recommendation"]["cost"]) == ("large", 2)
    assert isinstance(result.exception, EngineError)
    assert report["failures"] == ["broken is left out: the case on line 1: it does not fit"]


def test_model_options_go_to_the_local_candidates(opened):
    report = replay(write_log(), "--model small --model small@http://127.0.0.1:9 --dtype float32")
    assert ["dtype" in options for options in opened] == [True, False]
    assert [candidate["name"] for candidate in report["candidates"]] == ["small (1)", "small (2)"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--price 1 --price 2", "one --price for each"),
        ("--success 0.7", "task success needs"),
        ("--reference-success 0.8 --decisions 5", "task success needs"),
        ("--reference-success 0.8 --decisions 5 --penalty 1 --observed 0.9:0.7", "task success needs"),
        ("--reference-success 0.8 --decisions 5 --observed 90:70", "AGREEMENT:SUCCESS"),
        ("--reference-success 0.8 --decisions 5 --penalty 1 --success 0.9", "reference itself has 0.8"),
        ("--agreement 95", "Invalid value for '--agreement'"),
        ("--price inf", "finite"),
        ("--model ftp://127.0.0.1", "name a server as"),
    ],
)
def test_bad_settings_are_refused_before_a_model_loads(opened, args, message):
    result = invoke(write_log(), f"--model small {args}")
    assert result.exit_code
    assert message in result.output + str(result.exception)
    assert not opened
