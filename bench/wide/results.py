"""What a run measured, as it is stored, and how ours compares."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from bench.harness.suite import duration, print_table
from engine.datafiles.output import write_output

LONGEST_CELL = 80  # characters of a failure; the JSON file has all of it


@dataclass(frozen=True)
class CaseSpec:
    """The size of a request, and the interfaces that it is timed through."""

    state: int = 320  # tokens
    questions: int = 10
    options: int = 4
    kinds: tuple[str, ...] = ("choice", "noul", "score")  # the questions take them in turn
    interfaces: tuple[str, ...] = ("library",)
    is_random: bool = False  # random words, even where there is a text
    is_cold: bool = False  # timed from the start of a new process

    def covers(self, other: "CaseSpec") -> bool:
        """Whether it is at least as much work in every way."""
        sizes = ("state", "questions", "options")
        return all(getattr(self, size) >= getattr(other, size) for size in sizes)


class Timing(BaseModel):
    """One contender's calls on one case."""

    seconds: list[float] = []
    peak_bytes: int = 0
    failure: str | None = None
    over_seconds: float | None = None  # the time limit, if the failure was to pass it

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds and not self.failure else None

    def __str__(self) -> str:
        return self.failure or duration(statistics.median(self.seconds))

    @property
    def cell(self) -> str:
        if self.failure:
            return " ".join(self.failure.split())[:LONGEST_CELL]
        return f"{self}, {self.peak_bytes / 1e9:.1f} GB" if self.peak_bytes else str(self)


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
            peer = _quickest(measured.peers)
            theirs = measured.peers[peer] if peer else Timing()
            seconds = theirs.median or theirs.over_seconds
            for interface, ours in measured.ours.items():
                ratio = seconds / ours.median if seconds and ours.median else None
                rows.append(Matchup(name, interface, measured, peer, ratio, theirs.median is None))
        return sorted(rows, key=lambda row: (row.ours.median is not None, row.ratio or float("inf")))

    def print_tables(self) -> None:
        """The comparison with each peer, and how the library's costs grow."""
        print(f"{self.model}: {self.setting}\n")
        peers = list(dict.fromkeys(name for measured in self.cases.values() for name in measured.peers))
        lines = []
        for row in self.rows():
            theirs = [row.measured.peers[name].cell if name in row.measured.peers else "" for name in peers]
            tokens = f"{row.measured.tokens:,}"
            lines.append([row.name, row.interface, tokens, row.verdict, row.ours.cell, *theirs])
        print_table(["Case", "Interface", "Tokens", "Against the best", "forkscore", *peers], lines)
        if growth := list(self._growth()):
            print_table(["Ten times", "Arithmetic", "Time", "Peak memory"], growth)
        for name, measured in self.cases.items():
            if measured.skipped:
                print(f"{name} was not run: {measured.skipped}")

    def _growth(self) -> Iterator[list[str]]:
        """The library's figures for each two cases that differ tenfold in one size, and in nothing else."""
        for small, large in permutations(self.cases.values(), 2):
            before, after = (each.ours.get("library", Timing()) for each in (small, large))
            for size in ("questions", "state"):
                count = getattr(small.case, size)
                grown = replace(small.case, interfaces=large.case.interfaces, **{size: 10 * count})
                if grown == large.case and before.median and after.median:
                    yield [
                        f"{size}, {count:,} to {10 * count:,}",
                        f"{large.flops / small.flops:.1f}x",
                        f"{after.median / before.median:.1f}x",
                        f"{after.peak_bytes / before.peak_bytes:.1f}x",
                    ]


def _quickest(timings: dict[str, Timing]) -> str | None:
    """The quickest contender that answered, or else the first that ran out of time."""
    answered = {name: timing.median for name, timing in timings.items() if timing.median}
    late = (name for name, timing in timings.items() if timing.over_seconds)
    return min(answered, key=answered.__getitem__) if answered else next(late, None)
