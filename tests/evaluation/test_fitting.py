"""The calibration file, the fit, and the thresholds' bound."""

import errno
import json
import math
import os
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom

from engine import Choice, Noul, Score, SettingError
from engine.digest import digest
from engine.evaluation import metrics
from engine.evaluation.cases import Scored
from engine.evaluation.fitting import QuestionFit, calibrated, fit
from engine.evaluation.fitting.scaling import FOLDS
from engine.evaluation.fitting.thresholds import Bound, TopAnswers
from engine.readout.calibration import Calibration, Entry
from engine.schema import Setup, wording_hash

SETUP = Setup(revision="r1", precision="float32", prompt="p1")
RISKY = Noul(instructions="Is it risky?")
STORED = Calibration(
    setup=SETUP,
    temperatures={"noul:2": 4.0, "choice:3-5": 0.5},
    questions={wording_hash(RISKY): Entry(id="risky", temperature=2.0, bias=[-1.0, 1.0], threshold=0.8)},
)


def answers(seed, count, options=2, signal=1.5, scale=1.0, lean=0.0, question="q"):
    """A model that is exactly calibrated at scale 1 and lean 0, and whose labels are equally common."""
    rng = np.random.default_rng(seed)
    gold = rng.integers(options, size=count)
    evidence = rng.normal(size=(count, options)) + signal * np.eye(options)[gold]
    probabilities = softmax(scale * (signal or 1) * evidence + lean, axis=1).tolist()
    kind, keys = ("noul", ["yes", "no"]) if options == 2 else ("choice", list(map(str, range(options))))
    return [
        Scored(f"{seed}-{at}", f"{seed}-{at}", question, question, kind, keys, p, int(gold[at]))
        for at, p in enumerate(probabilities)
    ]


def test_across_wordings_a_known_wording_gets_its_own_fit_and_any_other_its_types_temperature():
    assert STORED.adjust(RISKY, [2.0, 0.0]) == [0.0, 1.0]
    assert STORED.adjust(Noul(instructions="Is it safe?"), [2.0, 0.0]) == [0.5, 0.0]
    assert STORED.adjust(Choice(criteria=dict.fromkeys("abc")), [1.0, 0.0, 2.0]) == [2.0, 0.0, 4.0]
    assert STORED.adjust(Choice(criteria=dict.fromkeys("ab")), [1.0, 0.0]) == [1.0, 0.0]
    assert STORED.adjust(Score(criteria=list("abc")), [1.0, 0.0, 2.0]) == [1.0, 0.0, 2.0]
    assert STORED.threshold(RISKY) == 0.8
    assert STORED.threshold(Noul(instructions="Is it safe?")) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_calibration_can_be_undone(seed):
    rng = np.random.default_rng(seed)
    scores, temperature = rng.normal(0, 3, 4).tolist(), math.exp(rng.normal())
    entry = Entry(id="q", temperature=temperature, bias=rng.normal(0, 2, 4).tolist())
    calibration = STORED.model_copy(update={"questions": {"known": entry}})
    for wording, kind in [("known", "choice"), ("new", "choice"), ("new", "score")]:
        logged = softmax(calibration.adjust_wording(wording, kind, scores)).tolist()
        assert softmax(calibration.undo_wording(wording, kind, logged)) == pytest.approx(softmax(scores))


def test_a_noul_that_rounded_to_certainty_is_undone_to_the_least_it_can_have_been():
    sharp = Calibration(setup=SETUP, temperatures={"noul:2": 0.1})
    yes, no = sharp.undo_wording("new", "noul", [1.0, 0.0])
    for nudge, certain in [(0.1, True), (-0.1, False)]:
        assert (softmax(sharp.adjust_wording("new", "noul", [yes + nudge, no]))[0] == 1) == certain


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, "no space left")

    STORED.save(path := tmp_path / "c.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(SettingError, match="no space"):
        Calibration(setup=SETUP).save(path)
    assert Calibration.load(path) == STORED
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("text", ["notes", '{"version": 1, "overall": {}}', '{"forkscore_receipt": 1}\n' * 2])
def test_a_save_replaces_no_file_of_another_kind(tmp_path, text):
    (path := tmp_path / "c.json").write_text(text)
    with pytest.raises(SettingError, match="holds something else"):
        STORED.save(path)
    assert path.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_loads(tmp_path, encoding):
    (path := tmp_path / "c.json").write_text(STORED.model_dump_json().replace("4.0", "4"), encoding)
    assert Calibration.load(path) == STORED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3, "new": 1}, "version 3 calibration"),
        ({"version": 0}, "invalid: version"),
        ({"version": 1, "temperatures": {"noul:2": 0}}, "temperatures.noul:2"),
        ({"version": None}, "has no version"),
        ({"temperatures": {"noul:2": 0}}, "temperatures.noul:2"),
        ({"temperatures": {"noul": 1}}, "temperatures.noul"),
        ({"questions": {"h": {"id": "q", "temperature": 1, "bias": [math.nan, 0]}}}, "questions.h.bias"),
        ({"questions": {"h": {"id": "q", "temperature": 1, "threshold": 1.5}}}, "questions.h.threshold"),
        ({"questions": {"h": {"id": "q", "temperature": 1, "treshold": 0.5}}}, "questions.h.treshold"),
        ({"setup": {"revision": "r1"}}, "setup.precision"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, change, message):
    (path := tmp_path / "c.json").write_text(json.dumps(STORED.model_dump() | change))
    with pytest.raises(SettingError, match=message):
        Calibration.load(path)


@pytest.mark.parametrize("text", [None, "", "[1]", "[" * 100_000], ids=["missing", "empty", "list", "deep"])
def test_a_file_of_another_kind_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "other").write_text(text)
    with pytest.raises(SettingError, match="other"):
        Calibration.load(tmp_path / "other")


def test_a_bias_of_the_wrong_length_is_an_error():
    entry = Entry(id="risky", temperature=1.0, bias=[0.0] * 3)
    with pytest.raises(SettingError, match="3 biases for 'risky'"):
        Calibration(setup=SETUP, questions={wording_hash(RISKY): entry}).adjust(RISKY, [0.0, 0.0])


@pytest.mark.parametrize(("field", "word"), [("revision", "model"), ("precision",) * 2, ("prompt",) * 2])
def test_another_setup_is_refused_with_what_differs(field, word):
    STORED.require(SETUP)
    with pytest.raises(SettingError, match=rf"fitted for {word} '{getattr(SETUP, field)}', not 'other'\."):
        STORED.require(SETUP.model_copy(update={field: "other"}))


@pytest.mark.parametrize(("options", "signal"), [(2, 1.0), (5, 1.2), (7, 1.5), (77, 2.5)])
def test_150_labels_undo_a_strong_leaning(options, signal):
    model = {"options": options, "signal": signal}
    skewed = model | {"scale": 0.3, "lean": np.linspace(2, -2, options)}
    fitted, fresh = fit(answers(0, 150, **skewed), SETUP), answers(1, 1500, **skewed)
    ideal, after = answers(1, 1500, **model), calibrated(fresh, fitted.calibration)
    assert metrics.accuracy(fresh) < metrics.accuracy(ideal) - 0.2
    assert metrics.accuracy(after) > metrics.accuracy(ideal) - 0.03
    assert metrics.log_loss(after) < metrics.log_loss(ideal) + 0.06
    assert [(finding.kept, finding.skill) for finding in fitted.findings] == [("bias", True)]


def test_a_calibrated_model_is_mostly_left_alone():
    kept = [fit(answers(seed, 80, options=4), SETUP).findings[0].kept for seed in range(20)]
    assert kept.count("nothing") >= 16


@pytest.mark.parametrize("seed", range(6))
def test_the_labels_of_one_wording_change_no_other(seed):
    rng = np.random.default_rng(seed)
    own = answers(seed, rng.choice([12, 40, 120]), scale=rng.choice([0.1, 6]), question="own")
    others = answers(seed + 100, rng.choice([15, 60]), scale=0.05, lean=[1, 0], question="other")
    rare = [replace(row, wording=row.case) for row in answers(seed + 200, 30, scale=9, question="rare")]
    alone, together = (fit(rows, SETUP).calibration for rows in (own, [*own, *others, *rare]))
    assert together.questions.get("own") == alone.questions.get("own")
    assert together.questions.keys() <= {"own", "other"}
    for row in [*rare, *answers(seed, 5, question="unlabelled")]:
        assert calibrated([row], together) == [row]


def test_a_fit_across_wordings_applies_to_a_wording_without_being_its_own():
    safe, three = Noul(instructions="Is it safe?"), Score(criteria=list("abc"))
    assert [STORED.has_fit(question) for question in (RISKY, safe, three)] == [True, False, False]
    assert [STORED.applies_to(question) for question in (RISKY, safe, three)] == [True, True, False]


@pytest.mark.parametrize("count", [12, 40, 400])
def test_a_flawless_sample_gives_no_more_certainty_than_its_size_supports(count):
    gaps = np.random.default_rng(0).uniform(0.2, 0.6, count)
    rows = [
        replace(row, probabilities=softmax([(1 - 2 * row.gold) * gap, 0]).tolist())
        for row, gap in zip(answers(0, count), gaps, strict=True)
    ]
    doubt = np.mean([1 - row.top for row in calibrated(rows, fit(rows, SETUP).calibration)])
    assert 0.5 / (count + 1) < doubt < 3 / count  # from Jeffreys' estimate to the 95% upper bound


@pytest.mark.parametrize("version", [1, 2])
def test_the_digest_covers_the_temperatures_that_apply_however_numbers_are_written(tmp_path, version):
    stored = STORED.model_dump(exclude_none=True) | {"version": version}
    (path := tmp_path / "c.json").write_text(json.dumps(stored).replace(".0,", ","))
    assert (Calibration.load(path).digest == STORED.digest) == (version == 2)


def test_varying_wording_gets_one_temperature_which_a_common_question_does_not_skew():
    varied = [replace(row, wording=row.case) for row in answers(0, 600, scale=3)]
    fitted = fit(
        [*varied, *answers(1, 600, scale=0.2, lean=[3, 0], question="fixed")], SETUP, across_wordings=True
    )
    assert fitted.calibration.temperatures == {"noul:2": pytest.approx(3, rel=0.2)}
    assert list(fitted.calibration.questions) == ["fixed"]
    finding = fitted.findings[1]
    assert (finding.kept, finding.wordings, finding.threshold) == ("type temperature", 600, None)
    assert metrics.accuracy(finding.after) == metrics.accuracy(finding.before)


def test_sizes_that_share_a_temperature_are_fitted_together():
    rows = [*answers(0, 300, options=3, scale=4), *answers(1, 300, options=5, scale=4)]
    fitted = fit([replace(row, wording=row.case) for row in rows], SETUP, across_wordings=True)
    assert fitted.calibration.temperatures == {"choice:3-5": pytest.approx(4, rel=0.2)}
    assert [sum(row.probabilities) for row in fitted.findings[0].after] == pytest.approx([1] * 600)


def test_a_question_that_the_types_temperature_harms_is_exempt():
    varied = [replace(row, wording=row.case) for row in answers(0, 200, scale=8)]
    sound = answers(1, 80, question="sound")
    calibration = fit([*varied, *sound], SETUP, across_wordings=True).calibration
    assert calibration.temperatures["noul:2"] > 4
    assert calibration.questions["sound"].temperature == pytest.approx(1, rel=0.4)


def test_repeated_random_labels_show_no_skill():
    accuracies = []
    for seed in range(10):
        rows = answers(seed, 40, options=10, signal=0, scale=3)
        fitted = fit([replace(row, case=f"{row.case}-{copy}") for row in rows for copy in range(5)], SETUP)
        [finding] = fitted.findings
        assert (len(finding.after), fitted.repeats, finding.skill, finding.threshold) == (
            40,
            160,
            False,
            None,
        )
        accuracies.append(metrics.accuracy(finding.after))
    assert np.mean(accuracies) < 0.14


def test_no_label_of_a_state_shapes_its_held_out_answers():
    rows = answers(0, 30, scale=6)
    rows = [replace(row, wording=f"{row.case}-{copy}") for row in rows for copy in range(3)]
    flipped = [replace(row, gold=1 - row.gold) if row.case == "0-0" else row for row in rows]
    findings = [fit(x, SETUP, across_wordings=True).findings[0] for x in (rows, flipped)]
    ours, theirs = ([row.probabilities for row in finding.after] for finding in findings)
    assert ours[:3] == theirs[:3]
    assert ours[3:] != theirs[3:]


def test_no_label_of_a_fold_chooses_the_fit_that_answers_it():
    kept = set()
    for seed in range(4):
        rows = sorted(answers(seed, 30, scale=6, lean=[3, 0]), key=lambda row: digest(row.state_hash))
        versions = [
            [replace(row, gold=gold) if at % FOLDS == 0 else row for at, row in enumerate(rows)]
            for gold in (0, 1)
        ]
        ours, theirs = (fit(version, SETUP).findings[0] for version in versions)
        for one, other in zip(ours.after[::FOLDS], theirs.after[::FOLDS], strict=True):
            assert one.probabilities == other.probabilities
        kept.add((ours.kept, theirs.kept))
    assert any(one != other for one, other in kept)  # those labels do sway the file's own choice


def test_knowing_the_commonest_name_is_no_skill_when_options_move():
    def moved(row, at):
        options = ["common", "rare"][:: 1 if at % 2 else -1]
        probabilities = [0.9 if name == "common" else 0.1 for name in options]
        gold = options.index("rare" if at % 20 < 2 else "common")
        return replace(
            row, type="choice", wording=options[0], options=options, probabilities=probabilities, gold=gold
        )

    rows = [moved(row, at) for at, row in enumerate(answers(0, 38))]
    assert not QuestionFit(rows, rows, "nothing").skill


def test_many_questions_about_a_few_states_show_no_skill():
    rows = answers(0, 12, signal=0.8, scale=0.5)
    rows = [replace(row, wording=f"{row.case}-{copy}") for row in rows for copy in range(30)]
    assert not QuestionFit(rows, rows, "nothing").skill
    apart = [replace(row, state_hash=row.wording) for row in rows]
    assert QuestionFit(apart, apart, "nothing").skill


def test_the_order_of_the_rows_does_not_matter():
    rows = answers(0, 200, signal=2.5, lean=[2, 0])
    rows += [replace(row, case=f"again {row.case}", gold=1 - row.gold) for row in rows[:3]]
    assert fit(rows, SETUP).calibration.questions == fit(rows[::-1], SETUP).calibration.questions


def test_certain_answers_and_one_sided_labels_give_a_finite_fit():
    rows = [replace(row, probabilities=[1.0, 0.0], gold=1) for row in answers(0, 30)]
    [after] = calibrated(rows[:1], fit(rows, SETUP).calibration)
    assert 0.9 < after.probabilities[1] < 0.9999


def test_too_few_labels():
    with pytest.raises(SettingError, match="needs 10 labelled states, not 9"):
        fit(answers(0, 9, scale=5) * 20, SETUP)
    for count in (10, 19):
        entry = fit(answers(0, count, lean=[9, 0]), SETUP).calibration.questions["q"]
        assert entry.temperature > 3 and entry.bias is None
    assert fit(answers(0, 20, lean=[9, 0]), SETUP).calibration.questions["q"].bias


def test_the_fewest_labels_for_a_threshold_count_each_state_once():
    def flawless(count):
        return [replace(row, probabilities=[0.99, 0.01], gold=0) for row in answers(0, count)]

    assert Bound().fewest == 45
    assert fit(flawless(88) * 5, SETUP).findings[0].threshold is None
    fitted = fit(flawless(90), SETUP)
    [after] = calibrated(flawless(1), fitted.calibration)
    assert after.top - 1e-5 < fitted.findings[0].threshold < after.top


def test_the_labels_it_asks_for_are_about_enough():
    needed = int(np.median([fit(answers(seed, 80), SETUP).findings[0].needed for seed in range(7)]))
    found = [fit(answers(seed, needed), SETUP).findings[0].threshold for seed in range(10, 20)]
    assert 90 < needed < 1500
    assert found.count(None) <= 4
    assert fit(answers(0, 200, signal=0), SETUP).findings[0].needed is None


@pytest.mark.parametrize("seed", range(10))
def test_no_count_of_labels_is_given_without_skill(seed):
    rows = answers(seed, 60, signal=0.1, scale=30)
    lucky = [replace(row, probabilities=[1 - 1e-9, 1e-9], gold=0) for row in rows[:2]]
    [finding] = fit([*lucky, *rows[2:]], SETUP, max_error=0.3).findings
    assert (finding.skill, finding.needed) == (False, None)


def test_one_sure_answer_gives_no_count_of_labels():
    top = np.array([0.999, *[0.7] * 99])
    assert Bound().test_size(TopAnswers(top, np.arange(100) >= 70)) is None


def test_labels_are_held_back_only_where_they_buy_a_threshold():
    def outcome(rows):
        """Whether there is a threshold, and whether each half of the states shapes the fit."""
        rows = sorted(rows, key=lambda row: digest(row.state_hash))
        nudged = [replace(r, probabilities=softmax(np.log(r.probabilities) * 1.01).tolist()) for r in rows]
        versions = rows, nudged[:60] + rows[60:], rows[:60] + nudged[60:]
        entry, *others = (fit(version, SETUP).calibration.questions["q"] for version in versions)
        return entry.threshold is not None, [other.bias != entry.bias for other in others]

    assert outcome(answers(0, 120, signal=0.7, lean=[3, 0])) == (False, [True, True])
    assert outcome(answers(0, 120, signal=3.5, scale=0.2, lean=[3, 0])) == (True, [True, False])


@pytest.mark.parametrize(
    ("wrong_at", "risk_above", "count", "least_found"),
    [
        (lambda top: 0.051 + 0 * top, lambda t: 0.051, 400, 0),  # every threshold is just too bad
        (lambda top: 1 - top, lambda t: (1 - t) / 2, 3000, 0.6),  # calibrated
        (lambda top: 0.11 * (top > 0.75), lambda t: min(0.0275 / (1 - t), 0.11), 400, 0),  # worst when surest
    ],
)
def test_the_bound_holds_in_simulation(wrong_at, risk_above, count, least_found):
    rng, runs = np.random.default_rng(0), 500

    def sample():
        top = rng.uniform(0.5, 1, count)
        return TopAnswers(top, rng.random(count) < wrong_at(top))

    found = [t for _ in range(runs) if (t := Bound().threshold(sample(), sample())) is not None]
    assert sum(risk_above(t) > 0.05 for t in found) <= binom.ppf(0.99, runs, 0.1)
    assert len(found) >= least_found * runs


@pytest.mark.slow
def test_the_bound_holds_for_the_file_that_is_written():
    model, runs = {"options": 3, "signal": 1.5, "scale": 0.5, "lean": [1, 0, -1]}, 40
    world, errors = answers(1000, 10_000, **model), []
    scores, gold = np.log([row.probabilities for row in world]), np.array([row.gold for row in world])
    for seed in range(runs):
        entry = fit(answers(seed, 200, **model), SETUP, max_error=0.15).calibration.questions["q"]
        if entry.threshold is not None:
            after = softmax(scores / entry.temperature + (entry.bias or 0), axis=1)
            errors.append(np.mean((after.argmax(1) != gold)[after.max(1) >= entry.threshold]))
    assert len(errors) > runs / 2
    assert sum(error > 0.15 for error in errors) <= binom.ppf(0.95, runs, 0.1)


@pytest.mark.parametrize("value", [0, 1, 5, -0.1, math.nan])
def test_a_bound_is_made_of_shares(value):
    with pytest.raises(SettingError, match="max_error"):
        Bound(max_error=value)
    with pytest.raises(SettingError, match="confidence"):
        Bound(confidence=value)
