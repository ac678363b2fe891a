"""What a run measured, as it is stored, and how ours compares."""

import statistics
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from bench.wide.cases import CaseSpec
from engine.datafiles.output import write_output


class Timing(BaseModel):
    """One contender's calls on one case."""

    seconds: list[float] = []
    peak_bytes: int = 0
    added_bytes: int = 0
    failure: str | None = None
    over_seconds: float | None = None  # the time limit, if the failure was to pass it

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds and not self.failure else None

    def __str__(self) -> str:
        return self.failure or duration(statistics.median(self.seconds))


class CaseResult(BaseModel):
    """A case's size, and every contender's timing."""

    case: CaseSpec
    tokens: int = 0  # distinct ones, in one option order
    longest: int = 0  # tokens in the longest prompt
    flops: float = 0
    skipped: str | None = None
    ours: dict[str, Timing] = {}  # by interface
    peers: dict[str, Timing] = {}


class Matchup(NamedTuple):
    """One of our interfaces against the best peer, on one case."""

    name: str
    interface: str
    measured: CaseResult
    best_peer: str | None
    ratio: float | None  # that peer's time over ours
    is_bound: bool  # the peer passed the time limit, so the true ratio is higher

    @property
    def ours(self) -> Timing:
        return self.measured.ours[self.interface]

    @property
    def verdict(self) -> str:
        return "" if self.ratio is None else f"{'over ' if self.is_bound else ''}{self.ratio:.2f}x"


class Results(BaseModel):
    """A whole run, as its JSON file holds it."""

    version: Literal[1] = 1
    model: str
    setting: str
    cases: dict[str, CaseResult] = {}

    def save(self, path: Path) -> None:
        write_output(path, self.model_dump_json(indent=1), replaces=lambda _: True)

    def rows(self) -> list[Matchup]:
        """Worst first: our failures, then by ratio, then those that no peer could do."""
        rows = []
        for name, measured in self.cases.items():
            peer = quickest(measured.peers)
            theirs = measured.peers[peer] if peer else Timing()
            seconds = theirs.median or theirs.over_seconds
            for interface, ours in measured.ours.items():
                ratio = seconds / ours.median if seconds and ours.median else None
                rows.append(Matchup(name, interface, measured, peer, ratio, theirs.median is None))
        return sorted(rows, key=lambda row: (row.ours.median is not None, row.ratio or float("inf")))


def quickest(timings: dict[str, Timing]) -> str | None:
    """The quickest contender that answered, or else the first that ran out of time."""
    answered = {name: timing.median for name, timing in timings.items() if timing.median}
    late = (name for name, timing in timings.items() if timing.over_seconds)
    return min(answered, key=answered.__getitem__) if answered else next(late, None)


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 10 else 1}f} s"
