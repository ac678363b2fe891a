"""Putting cases to a decider, resumably."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

from engine.datafiles.progress import with_progress
from engine.digest import digest
from engine.errors import EngineError, SettingError
from engine.evaluation.cases import (
    Answered,
    Case,
    calibrated_questions,
    reply_probabilities,
    scored_rows,
)
from engine.evaluation.journal import Entry, Journal
from engine.evaluation.wordings import Wordings
from engine.schema import Request, Response

if TYPE_CHECKING:
    from engine.deciders.decider import Decider

TIMED_CASES = 30
SAME_ANSWER = 0.02  # hosted answers have two decimals, and the last one wavers


def run_cases(decider: "Decider", cases: Sequence[Case], *, resume: bool = True) -> list[Answered]:
    """One answer per case, in order.

    The first case warms the decider up, so its time is kept only if it is the only one. A decider with
    `system_one_many` then answers TIMED_CASES alone, for their latency, and the rest in untimed batches.

    With `resume`, a run that was stopped takes up the answers it had to the very same requests.
    """
    answers = dict(answer_cases(decider, cases, resume=resume))
    return [answers[at] for at in range(len(cases))]


def answer_cases(
    decider: "Decider", cases: Sequence[Case], *, resume: bool = True
) -> Iterator[tuple[int, Answered]]:
    """`run_cases` for a caller that need not keep every answer: each with its position, in any order."""
    run = _Run(decider, cases)
    if not cases:
        return
    first = run.alone(0)
    if len(cases) > 1:
        first.seconds = None
    yield 0, run.answered(0, first)
    identity = _identity(decider, first) if resume else None
    journal = Journal(identity, run.keys, lambda saved: _agree(first, saved.get(first.key, first)))
    try:
        left = [at for at in range(1, len(cases)) if run.keys[at] not in journal.saved]
        done = len(cases) - len(left)
        if (resumed := done - (first.key not in journal.saved)) > 1:
            print(f"Resuming: {resumed:,} of {len(cases):,} requests are answered.", file=sys.stderr)
        journal.add(first)
        for at, key in enumerate(run.keys):
            if at and key in journal.saved:
                yield at, run.answered(at, journal.saved[key])
        journal.saved.clear()
        for at, entry in with_progress(run.answer(left), done, len(cases)):
            answer = run.answered(at, entry)  # a reply that does not fit stops the run now, unsaved
            journal.add(entry)
            yield at, answer
        journal.close(finished=True)
    finally:
        journal.close()


def requests_of(cases: Sequence[Case]) -> list[Request]:
    """Raises SettingError if a case lacks its state."""
    return list(map(_request_of, cases))


def _request_of(case: Case) -> Request:
    if case.request is None:
        raise SettingError(f"the receipt on line {case.line} holds no state, so it cannot be asked again")
    return case.request


class _Run:
    def __init__(self, decider: "Decider", cases: Sequence[Case]) -> None:
        self.decider, self.cases, self._wordings = decider, cases, Wordings()
        self.keys = [self._key(_request_of(case)) for case in cases]

    def answer(self, left: list[int]) -> Iterator[tuple[int, Entry]]:
        many = getattr(self.decider, "system_one_many", None)
        timed = set(left) if many is None else self._sample()
        for at in left:
            if at in timed:
                yield at, self.alone(at)
        if many and (rest := [at for at in left if at not in timed]):
            replies = iter(many(_request_of(self.cases[at]) for at in rest))
            for at in rest:
                with _blaming(self.cases[at]):
                    entry = self._entry(at, next(replies), None)
                yield at, entry

    def alone(self, at: int) -> Entry:
        request = _request_of(self.cases[at])
        with _blaming(self.cases[at]):
            start = perf_counter()
            reply = self.decider.system_one(request.state, request.questions)
            return self._entry(at, reply, perf_counter() - start)

    def answered(self, at: int, entry: Entry) -> Answered:
        case = self.cases[at]
        with _blaming(case):
            rows = scored_rows(case, entry.probabilities, entry.calibrated_questions, self._wordings)
        return Answered(
            case, rows, entry.seconds, entry.model, entry.setup, entry.calibrated, entry.calibration
        )

    def _key(self, request: Request) -> str:
        """All of a request that decides its answers."""
        return digest(
            [request.state, [[name, self._wordings.of(q).hash] for name, q in request.questions.items()]]
        )

    def _sample(self) -> set[int]:
        """Spread over the file. A state's second request would be timed with the state cached."""
        firsts: dict[str, int] = {}
        for at, case in enumerate(self.cases):
            firsts.setdefault(case.state_hash, at)
        fresh = list(firsts.values())[1:]
        return {fresh[i * len(fresh) // TIMED_CASES] for i in range(TIMED_CASES if fresh else 0)}

    def _entry(self, at: int, reply: Response, seconds: float | None) -> Entry:
        return Entry(
            key=self.keys[at],
            probabilities=reply_probabilities(reply),
            seconds=seconds,
            model=reply.model,
            setup=reply.x_setup,
            calibrated=reply.x_calibrated,
            calibration=reply.x_calibration,
            calibrated_questions=calibrated_questions(reply),
        )


@contextmanager
def _blaming(case: Case) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise EngineError(f"the case on line {case.line}: {error}") from error


def _identity(decider: "Decider", first: Entry) -> object | None:
    """None if the replies are calibrated and do not say how."""
    if first.calibrated and first.calibration is None:
        return None
    device = str(getattr(decider, "device", ""))
    return [
        decider.name,
        device,
        first.model_dump(exclude={"probabilities", "seconds", "calibrated_questions"}),
    ]


def _agree(new: Entry, old: Entry) -> bool:
    """A server may keep its name and change its model."""
    return all(
        abs(probability - old.probabilities[name][option]) <= SAME_ANSWER
        for name, options in new.probabilities.items()
        for option, probability in options.items()
    )
