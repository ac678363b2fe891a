"""Whether a choice changes when its options are listed in another order.

A noul's sides have a fixed order, and a reversed score is another question, so only choices are reordered.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from engine.deciders.decider import Decider
from engine.evaluation.cases import Answered, Case
from engine.evaluation.run import answer_cases
from engine.schema import Choice, Request

Flips = dict[str, bool]  # by question id


def run_with_flips(
    decider: Decider, cases: Sequence[Case], *, resume: bool = True
) -> tuple[list[Answered], list[Flips]]:
    """Each case's answer, and which of its labelled choices flipped."""
    asked = _WithReordered(cases)
    answers: dict[int, Answered] = {}
    again: dict[int, dict[str, str]] = {}
    for at, answer in answer_cases(decider, asked, resume=resume):
        number, is_reordered = asked.places[at]
        if is_reordered:
            again[number] = _choices(answer)
        else:
            answers[number] = answer
    flips = []
    for number in range(len(cases)):
        before = _choices(answers[number])
        flips.append({name: choice != before[name] for name, choice in again.pop(number, {}).items()})
    return [answers[number] for number in range(len(cases))], flips


class _WithReordered(Sequence[Case]):
    """The cases, each followed by its reordered copy so that the copy's state is still in the prefix cache.

    Copies are made on access: with many options no two are alike, so holding them all would fill memory.
    """

    def __init__(self, cases: Sequence[Case]) -> None:
        self.places = [
            (number, is_reordered)
            for number, case in enumerate(cases)
            for is_reordered in ((False, True) if _movable(case) else (False,))
        ]
        self._cases = cases
        self._reordered = lru_cache(maxsize=1)(lambda number: reordered(cases[number]))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, at: Any) -> Any:
        number, is_reordered = self.places[at]
        return self._reordered(number) if is_reordered else self._cases[number]


def reordered(case: Case) -> Case | None:
    """The case's labelled choices with every option moved, or None if it has none."""
    if case.request is None or not (movable := _movable(case)):
        return None
    seeded = random.Random(case.state_hash)
    questions = {
        name: Choice(instructions=question.instructions, criteria=_moved(question, seeded))
        for name, question in movable.items()
    }
    return replace(case, request=Request(state=case.request.state, questions=questions), gold={}, logged=None)


def _movable(case: Case) -> dict[str, Choice]:
    return {
        name: question
        for name, question in (case.request.questions if case.request else {}).items()
        if question.type == "choice" and name in case.gold and len(question.criteria) > 1
    }


def _moved(question: Choice, seeded: random.Random) -> dict:
    """The options in one random cycle (Sattolo's algorithm), so that every option moves.

    Reversing them would show nothing in a decider that averages an order and its reverse.
    """
    options = list(question.criteria.items())
    for at in range(len(options) - 1, 0, -1):
        other = seeded.randrange(at)
        options[at], options[other] = options[other], options[at]
    return dict(options)


def _choices(answer: Answered) -> dict[str, str]:
    return {row.question: row.options[row.predicted] for row in answer.rows}
