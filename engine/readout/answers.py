"""Probabilities, scores and confidences, by the System One formulas.

The arithmetic is on Python floats: most questions have a few options, and one numpy call costs more
than such a softmax.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from engine.errors import NumericalError
from engine.readout.calibration import Calibration
from engine.schema import (
    Answer,
    ChoiceAnswer,
    NoulAnswer,
    Question,
    Response,
    Score,
    ScoreAnswer,
    Setup,
    Usage,
)


class Correction(NamedTuple):
    """What a prompt does to one question's mean logits, before any calibration."""

    temperature: float = 1
    catch_all: int | None = None  # the index of an option such as "other"
    catch_all_bias: float = 0

    def apply(self, logits: list[float]) -> list[float]:
        """Divide by the temperature, and add the catch-all's bias.

        When no option fits, a weak model wavers among them instead of choosing the catch-all. So the
        catch-all gains its whole bias when the other options tie, and none when one of them is certain.
        """
        logits = [logit / self.temperature for logit in logits]
        if (at := self.catch_all) is not None:
            others = softmax(logits[:at] + logits[at + 1 :])
            logits[at] += self.catch_all_bias * (1 - _confidence(others))
        return logits


def read_answers(
    questions: Mapping[str, Question],
    logits: Sequence[Sequence[np.ndarray]],
    corrections: Sequence[Correction] | None = None,
    calibration: Calibration | None = None,
) -> dict[str, Answer]:
    """Average each question's label rows into an answer. `logits[i]` is [rows, options], yes before no."""
    answers: dict[str, Answer] = {}
    corrections = corrections or [Correction()] * len(questions)
    for (name, question), rows, correction in zip(questions.items(), logits, corrections, strict=True):
        values = [sum(column) / len(rows) for column in zip(*(row.tolist() for row in rows), strict=True)]
        if not math.isfinite(sum(values)):
            raise NumericalError(
                f"The model gave a logit that is not finite for question {name!r}. "
                "If it runs in float16, use bfloat16 or float32."
            )
        values = correction.apply(values)
        if calibration and calibration.applies_to(question):
            answer = answer_from(question, softmax(calibration.adjust(question, values)))
            answers[name] = answer.model_copy(update={"x_calibrated": True})
        else:
            answers[name] = answer_from(question, softmax(values))
    return answers


def softmax(logits: list[float]) -> list[float]:
    """Probabilities from logits, as Python floats."""
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def answer_from(question: Question, probabilities: list[float]) -> Answer:
    """The answer with these probabilities, in option order."""
    if question.type == "noul":
        yes, _ = probabilities
        return NoulAnswer(noul=yes)
    if question.type == "choice":
        options = list(question.criteria)
        return ChoiceAnswer(
            choice=options[probabilities.index(max(probabilities))],
            confidence=_confidence(probabilities),
            probabilities=dict(zip(options, probabilities, strict=True)),
        )
    return _score(question, probabilities)


def _confidence(probabilities: list[float]) -> float:
    """A choice's confidence: 0 when all options tie, and 1 when one is certain."""
    n = len(probabilities)
    return _clamp((n * max(probabilities) - 1) / (n - 1)) if n > 1 else 1.0


def _score(question: Score, probabilities: list[float]) -> ScoreAnswer:
    n, mode = len(probabilities), probabilities.index(max(probabilities))
    by_level = dict(zip(range(len(question.criteria)), probabilities, strict=True))
    score = spread = 0.0
    for level, probability in by_level.items():
        score += probability * level
        spread += probability * abs(level - mode)
    flat_spread = (n * n // 4) / n  # the mean of |level - (n - 1) / 2|
    return ScoreAnswer(
        score=_clamp(score, n - 1),
        confidence=_clamp(1 - spread / flat_spread) if n > 1 else 1.0,
        legend=dict(enumerate(question.criteria)),
        probabilities=by_level,
    )


def _clamp(value: float, most: float = 1.0) -> float:
    return min(max(value, 0.0), most)


def read_reply(
    questions: Mapping[str, Question],
    rows: Iterable[np.ndarray],
    suffix_counts: Sequence[int],
    *,
    corrections: Sequence[Correction] | None,
    calibration: Calibration | None,
    model: str,
    setup: Setup,
    usage: Usage,
) -> Response:
    """Build the response from each suffix's label logits. Question `i` has `suffix_counts[i]` of the rows."""
    rest = iter(rows)
    logits = [list(islice(rest, count)) for count in suffix_counts]
    answers = read_answers(questions, logits, corrections, calibration)
    return Response(
        model=model,
        usage=usage,
        answers=answers,
        x_calibrated=all(answer.x_calibrated for answer in answers.values()),
        x_calibration=calibration.digest if calibration else None,
        x_setup=setup,
    )
