"""Whether a choice changes when its options are listed in another order.

The wire fixes a noul's sides, and a reversed score is another question, so only choices are reordered.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.evaluation.cases import Answered, Case
from engine.evaluation.run import answer_cases
from engine.evaluation.wordings import Wordings
from engine.schema import Choice, Request

if TYPE_CHECKING:
    from engine.harness.decider import Decider

Flips = dict[str, bool]  # by question id


def run_with_flips(
    decider: "Decider", cases: Sequence[Case], *, resume: bool = True
) -> tuple[list[Answered], list[Flips]]:
    """Each case's answer, and which of its labelled choices flipped."""
    asked, own = _with_twins(cases)
    answers, again, is_own = {}, {}, set(own).__contains__
    for at, answer in answer_cases(decider, asked, resume=resume):
        if is_own(at):
            answers[at] = answer
        else:
            again[at - 1] = _choices(answer)
    flips = []
    for at in own:
        before = _choices(answers[at])
        flips.append({name: choice != before[name] for name, choice in again.pop(at, {}).items()})
    return [answers[at] for at in own], flips


def _with_twins(cases: Sequence[Case]) -> tuple[list[Case], list[int]]:
    """All that is asked, and where in it the cases themselves are."""
    asked: list[Case] = []
    own, wordings = [], Wordings()
    for case in cases:
        own.append(len(asked))
        asked.append(case)
        # A twin follows its case, so that an engine computes their state once.
        if (twin := reordered(case)) and twin.request:
            asked.append(replace(twin, request=wordings.shared(twin.request)))
    return asked, own


def reordered(case: Case) -> Case | None:
    """The case's labelled choices with every option moved, or None if it has none."""
    if case.request is None:
        return None
    seeded = random.Random(case.state_hash)
    questions = {
        name: Choice(instructions=question.instructions, criteria=_moved(question, seeded))
        for name, question in case.request.questions.items()
        if question.type == "choice" and name in case.gold and len(question.criteria) > 1
    }
    if not questions:
        return None
    return replace(case, request=Request(state=case.request.state, questions=questions), gold={}, logged=None)


def _moved(question: Choice, seeded: random.Random) -> dict:
    """One random cycle. Reversal would show nothing in a decider that averages an order and its reverse."""
    options = list(question.criteria.items())
    for at in range(len(options) - 1, 0, -1):
        other = seeded.randrange(at)
        options[at], options[other] = options[other], options[at]
    return dict(options)


def _choices(answer: Answered) -> dict[str, str]:
    return {row.question: row.options[row.predicted] for row in answer.rows}
