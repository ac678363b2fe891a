"""Running the cases: the contenders take turns, each call on a new state."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.harness.suite import interleaved
from bench.wide.cases import RequestWriter
from bench.wide.process import CallCost, ContenderProcess, NoAnswer, OverLimit
from bench.wide.results import CaseSpec, Results, Timing

WARM_UP = CaseSpec(state=200, questions=2)
START_LIMIT = 600  # seconds for a call that loads the model


@dataclass
class Entrant:
    """A contender, its process, and how it has failed so far."""

    name: str
    contender: tuple[str, ...]  # the argument of `Contenders.open`
    process: ContenderProcess
    is_peer: bool = True
    broken: str | None = None  # why it cannot start
    over_limit: list[tuple[CaseSpec, str]] = field(default_factory=list)  # where it passed a limit, and how


@dataclass
class Race:
    """Fills in the timings of `results`, and saves them to `out` after every call."""

    writer: RequestWriter
    results: Results
    out: Path
    enough: float  # seconds on a case, after which a contender sits out its further rounds
    limit: float  # seconds for a call

    def run(self, entrants: Sequence[Entrant], rounds: int) -> None:
        """Small cases go first, so that none is charged with memory that a larger one left behind."""
        cases = self.results.cases
        for name in sorted(cases, key=lambda name: (cases[name].case.is_cold, cases[name].flops)):
            ours = {e.name: e for e in entrants if not e.is_peer and e.name in cases[name].case.interfaces}
            peers = {f"peer {entrant.name}": entrant for entrant in entrants if entrant.is_peer}
            if ours and not cases[name].skipped:
                interleaved(ours | peers, [[name]] * rounds, self._take_turn)

    def _take_turn(self, entrant: Entrant, name: str) -> None:
        measured = self.results.cases[name]
        timing = (measured.peers if entrant.is_peer else measured.ours).setdefault(entrant.name, Timing())
        if timing.failure or sum(timing.seconds) >= self.enough:
            return
        try:
            call = self._timed_call(entrant, measured.case)
        except NoAnswer as failure:
            timing.failure = str(failure)
            if isinstance(failure, OverLimit):
                timing.over_seconds = failure.seconds
                entrant.over_limit.append((measured.case, f"{failure} at {name}"))
        else:
            timing.seconds.append(call.seconds)
            if entrant.contender[0] != "url":  # another program's server has no memory figure
                timing.peak_bytes = max(timing.peak_bytes, call.peak_bytes)
        print(f"{name}, {entrant.name}: {timing}", file=sys.stderr)
        self.results.save(self.out)

    def _timed_call(self, entrant: Entrant, case: CaseSpec) -> CallCost:
        if entrant.broken:
            raise NoAnswer(entrant.broken)
        if case.is_cold:
            if entrant.contender[0] == "url":
                raise NoAnswer("it is already running")
            entrant.process.stop()
            return self._call(entrant, case, START_LIMIT)
        for smaller, reason in entrant.over_limit:
            if case.covers(smaller) and not smaller.covers(case):
                raise NoAnswer(f"not run: {reason}")
        if entrant.contender not in entrant.process.opened:
            try:
                self._call(entrant, case if entrant.name == "hook" else WARM_UP, START_LIMIT)
            except NoAnswer as failure:
                entrant.broken = f"did not start: {failure}"
                raise NoAnswer(entrant.broken) from None
        return self._call(entrant, case, self.limit)

    def _call(self, entrant: Entrant, case: CaseSpec, limit: float) -> CallCost:
        request = self.writer.prompt(case) if entrant.contender[0] == "llama" else self.writer.request(case)
        call = entrant.process.call(entrant.contender, request, limit)
        if call.answers != case.questions:
            raise NoAnswer(f"it gave {call.answers} answers to {case.questions} questions")
        return call
