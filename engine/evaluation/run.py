"""Putting cases to a decider, resumably."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from threading import Event
from time import perf_counter

from engine.datafiles.progress import with_progress
from engine.deciders.decider import Decider, adapted
from engine.deciders.many import in_threads
from engine.digest import digest
from engine.errors import EngineError, SettingError
from engine.evaluation.cases import Answered, Case, calibrated_questions, reply_probabilities, scored_rows
from engine.evaluation.journal import Journal, SavedAnswer
from engine.evaluation.wordings import Wordings
from engine.schema import Request, Response

TIMED_CASES = 30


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
    first = run.ask(0, timed=len(cases) == 1)
    yield 0, run.answered(0, first)
    with closing(Journal()) as journal:
        if resume:
            journal.open(decider, first, run.keys)
        left = [at for at in range(1, len(cases)) if run.keys[at] not in journal.saved]
        done = len(cases) - len(left)
        if (resumed := done - (first.key not in journal.saved)) > 1:
            print(f"Resuming: {resumed:,} of {len(cases):,} requests are answered.", file=sys.stderr)
        journal.add(first)
        for at, key in enumerate(run.keys):
            if at and key in journal.saved:
                yield at, run.answered(at, journal.saved[key])
        journal.saved.clear()
        for at, saved in with_progress(run.answer(left), done, len(cases)):
            answer = run.answered(at, saved)  # a reply that does not fit stops the run now, unsaved
            journal.add(saved)
            yield at, answer
    journal.delete()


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
        many = getattr(self.decider, "system_one_many", None)
        # Through `adapted`, because a user's wrapper of a server's decider need not be thread-safe.
        concurrency = getattr(adapted(self.decider), "untimed_concurrency", 1)
        timed = self._sample(per_question=not many) if many or concurrency > 1 else set(left)
        yield from ((at, self.ask(at)) for at in left if at in timed)
        rest = [at for at in left if at not in timed]
        if many and rest:
            replies = iter(many(_request_of(self.cases[at]) for at in rest))
            for at in rest:
                with _blaming(self.cases[at]):
                    reply = next(replies)
                yield at, self._saved(at, reply, None)
        else:
            yield from self._in_threads(rest, concurrency)

    def ask(self, at: int, *, timed: bool = True) -> SavedAnswer:
        case, decider = self.cases[at], adapted(self.decider)
        with _blaming(case):
            start = perf_counter()
            reply = decider.answer(_request_of(case))
            return self._saved(at, reply, perf_counter() - start if timed else None)

    def _in_threads(self, positions: list[int], concurrency: int) -> Iterator[tuple[int, SavedAnswer]]:
        """The load itself may cause a 429 or a timeout, so after a failure it asks one case at a time."""
        failed, unanswered = Event(), []

        def attempt(at: int) -> SavedAnswer | None:
            try:
                return None if failed.is_set() else self.ask(at, timed=False)
            except EngineError:
                failed.set()
                return None

        with closing(in_threads(attempt, positions, concurrency)) as attempts:
            for at, saved in zip(positions, attempts, strict=True):
                if saved:
                    yield at, saved
                else:
                    unanswered.append(at)
        yield from ((at, self.ask(at, timed=False)) for at in unanswered)

    def answered(self, at: int, saved: SavedAnswer) -> Answered:
        case = self.cases[at]
        with _blaming(case):
            rows = scored_rows(case, saved.probabilities, saved.calibrated_questions, self._wordings)
        return Answered(
            case, rows, saved.seconds, saved.model, saved.setup, saved.calibrated, saved.calibration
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

    def _saved(self, at: int, reply: Response, seconds: float | None) -> SavedAnswer:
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
