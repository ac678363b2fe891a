"""Putting cases to a decider, resumably."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from time import perf_counter
from typing import cast

from engine.datafiles.progress import with_progress
from engine.deciders.decider import Decider, adapted
from engine.deciders.many import answer_many
from engine.digest import digest
from engine.errors import EngineError, SettingError
from engine.evaluation.cases import (
    Answered,
    Case,
    calibrated_questions,
    reply_probabilities,
    scored_rows,
)
from engine.evaluation.journal import Journal, SavedAnswer
from engine.evaluation.wordings import Wordings
from engine.schema import Request, Response

TIMED_CASES = 30
SAME_ANSWER = 0.02  # hosted answers have two decimals, and the last one wavers


def run_cases(decider: Decider, cases: Sequence[Case], *, resume: bool = True) -> list[Answered]:
    """One answer per case, in order.

    The first case warms the decider up, so its time is kept only if it is the only one. A request is timed
    only when no other is under way: an engine or a server answers TIMED_CASES alone, then the rest together
    and untimed. Any other decider need not be thread-safe, so it answers every case alone.

    With `resume`, a run that was stopped takes up the answers it had to the very same requests.
    """
    answers = dict(answer_cases(decider, cases, resume=resume))
    return [answers[at] for at in range(len(cases))]


def answer_cases(
    decider: Decider, cases: Sequence[Case], *, resume: bool = True
) -> Iterator[tuple[int, Answered]]:
    """`run_cases` for a caller that need not keep every answer: each with its position, in any order."""
    run = _CaseRunner(decider, cases)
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
    """The cases' requests. Raises SettingError if a case lacks its state."""
    return list(map(_request_of, cases))


def _request_of(case: Case) -> Request:
    if case.request is None:
        raise SettingError(f"the receipt on line {case.line} holds no state, so it cannot be asked again")
    return case.request


class _CaseRunner:
    def __init__(self, decider: Decider, cases: Sequence[Case]) -> None:
        self.decider, self.cases, self._wordings = decider, cases, Wordings()
        self.keys = [self._key(_request_of(case)) for case in cases]

    def answer(self, left: list[int]) -> Iterator[tuple[int, SavedAnswer]]:
        """Answer the cases at these positions, the timed ones first."""
        concurrency = getattr(self.decider, "untimed_concurrency", 1)
        if concurrency > 1 or hasattr(self.decider, "system_one_many"):
            timed = self._sample(per_question=concurrency > 1)
        else:
            timed = set(left)
        yield from ((at, self.alone(at)) for at in left if at in timed)
        yield from self._together([at for at in left if at not in timed], concurrency)

    def alone(self, at: int) -> SavedAnswer:
        """Answer one case, and time it."""
        request, ask = _request_of(self.cases[at]), adapted(self.decider).answer
        with _blaming(self.cases[at]):
            start = perf_counter()
            return self._entry(at, ask(request), perf_counter() - start)

    def _together(self, positions: list[int], concurrency: int) -> Iterator[tuple[int, SavedAnswer]]:
        requests = (_request_of(self.cases[at]) for at in positions)
        with closing(answer_many(self.decider, requests, concurrency)) as replies:
            for done, at in enumerate(positions):
                try:
                    with _blaming(self.cases[at]):
                        entry = self._entry(at, cast(Response, next(replies)), None)
                except EngineError:
                    if concurrency == 1:
                        raise
                    # The load itself may have caused a 429 or a timeout, so go on with one call at a time.
                    yield from self._together(positions[done:], 1)
                    return
                yield at, entry

    def answered(self, at: int, entry: SavedAnswer) -> Answered:
        case = self.cases[at]
        with _blaming(case):
            rows = scored_rows(case, entry.probabilities, entry.calibrated_questions, self._wordings)
        return Answered(
            case, rows, entry.seconds, entry.model, entry.setup, entry.calibrated, entry.calibration
        )

    def _key(self, request: Request) -> str:
        """A digest of everything in a request that decides its answers."""
        return digest(
            [request.state, [[name, self._wordings.of(q).hash] for name, q in request.questions.items()]]
        )

    def _sample(self, per_question: bool) -> set[int]:
        """TIMED_CASES positions spread over the file or, with `per_question`, over each question's cases.

        Only a state's first request is taken, because later ones would find it in the prefix cache.
        """
        firsts: dict[str, dict[str, int]] = defaultdict(dict)
        for at, case in enumerate(self.cases):
            for group in _request_of(case).questions if per_question else [""]:
                firsts[group].setdefault(case.state_hash, at)
        groups = ([at for at in by_state.values() if at] for by_state in firsts.values())  # 0 is the warm-up
        return {each[i * len(each) // TIMED_CASES] for each in groups if each for i in range(TIMED_CASES)}

    def _entry(self, at: int, reply: Response, seconds: float | None) -> SavedAnswer:
        return SavedAnswer(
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


def _identity(decider: Decider, first: SavedAnswer) -> object | None:
    """What must be equal for a run to resume. None if replies are calibrated and do not say how."""
    if first.calibrated and first.calibration is None:
        return None
    device = str(getattr(decider, "device", ""))
    return [
        decider.name,
        device,
        first.model_dump(exclude={"probabilities", "seconds", "calibrated_questions"}),
    ]


def _agree(new: SavedAnswer, old: SavedAnswer) -> bool:
    """Whether two answers to one request match. A server may change its model and keep its name."""
    return all(
        abs(probability - old.probabilities[name][option]) <= SAME_ANSWER
        for name, options in new.probabilities.items()
        for option, probability in options.items()
    )
