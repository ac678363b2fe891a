import numpy as np
import pytest
from pytest import approx

from engine.errors import NumericalError
from engine.readout import read_answers
from engine.schema import Choice, Noul, Score


def choice(n):
    return Choice(criteria=dict.fromkeys(f"option {i}" for i in range(n)))


def score(n):
    return Score(criteria=[f"level {i}" for i in range(n)])


def read(question, logits):
    return read_answers({"q": question}, [[np.asarray(logits, dtype=np.float32)]])["q"]


def test_a_worked_example_of_each_type():
    questions = {
        "leak": Noul(instructions="Leaking?"),
        "trade": Choice(criteria={"roof": None, "pipes": "Taps", "wiring": None, "other": None}),
        "harm": Score(criteria=["dry", {"is": "damp"}, "flooded"]),
    }
    given = [[0.91, 0.09], [0.2, 0.7, 0.06, 0.04], [0.1, 0.2, 0.7]]
    answers = read_answers(questions, [[np.log(np.float32(row)) + 3] for row in given])
    assert list(answers) == list(questions)
    leak, trade, harm = answers.values()
    assert leak.noul == approx(0.91)
    assert (trade.choice, trade.confidence) == ("pipes", approx(0.6))
    assert trade.probabilities == approx({"roof": 0.2, "pipes": 0.7, "wiring": 0.06, "other": 0.04})
    assert (harm.score, harm.confidence) == approx((1.6, 0.4))
    assert harm.legend == {0: "dry", 1: {"is": "damp"}, 2: "flooded"}
    assert harm.probabilities == approx({0: 0.1, 1: 0.2, 2: 0.7})


@pytest.mark.parametrize("n", range(2, 11))
@pytest.mark.parametrize("scale", [0, 1e-6, 1, 30, 1e30])
def test_the_formulas_hold_and_stay_in_range(n, scale):
    levels = np.arange(n)
    for logits in np.float32(np.random.default_rng(n).normal(size=(20, n)) * scale):
        p = np.exp(np.float64(logits) - logits.max())
        p /= p.sum()
        picked, rated = read(choice(n), logits), read(score(n), logits)
        assert picked.choice == f"option {p.argmax()}"
        assert picked.confidence == approx((p.max() - 1 / n) / (1 - 1 / n))
        assert rated.score == approx(p @ levels)
        flat = np.abs(levels - (n - 1) / 2).mean()
        assert rated.confidence == approx(max(0, 1 - p @ np.abs(levels - p.argmax()) / flat))
        assert 0 <= picked.confidence <= 1 and 0 <= rated.confidence <= 1 and 0 <= rated.score <= n - 1


def test_a_flat_answer_is_unrounded_and_its_confidence_never_negative():
    for n in range(2, 256):
        answer = read(choice(n), np.zeros(n))
        assert list(answer.probabilities.values()) == [1 / n] * n
        assert 0 <= answer.confidence < 1e-15


def test_one_option_is_certain():
    picked, rated = read(choice(1), [-7]), read(score(1), [-7])
    assert (picked.confidence, picked.probabilities) == (1, {"option 0": 1})
    assert (rated.confidence, rated.score) == (1, 0)


def test_unlikely_options_keep_a_probability():
    probabilities = list(read(choice(40), -5 * np.arange(40)).probabilities.values())
    assert len(set(probabilities)) == 40 and min(probabilities) > 0


@pytest.mark.parametrize("logits", [[0, np.nan], [np.inf, 0], [0, -np.inf], [np.inf, -np.inf]])
def test_a_logit_that_is_not_finite_is_an_error(logits):
    with pytest.raises(NumericalError, match="'q'"):
        read(choice(2), logits)


@pytest.mark.parametrize("question", [Noul(instructions="x"), choice(2), score(2)])
def test_logits_of_the_wrong_length_are_not_read(question):
    with pytest.raises(ValueError):
        read(question, [0, 0, 0])


def test_readings_are_averaged_as_log_probabilities():
    rows = [np.log([0.9, 0.1]) + 7, np.log([0.5, 0.5]) - 2]
    assert read_answers({"q": Noul(instructions="x")}, [rows])["q"].noul == approx(0.75)
