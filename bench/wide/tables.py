"""The results in Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from bench.wide.results import Results, Timing, quickest

LONGEST_CELL = 24
LONGEST_NOTE = 200


def markdown(results: Results) -> str:
    parts = [f"{results.model}: {results.setting}", *_comparison(results)]
    if growth := list(_growth(results)):
        parts.append(_table(["Ten times", "Arithmetic", "Time", "Peak memory", "Added by a call"], growth))
    return "\n\n".join(parts)


def _comparison(results: Results) -> Iterator[str]:
    """The table, and notes for what is too long for it. Peers named alike up to a comma share a column."""
    notes: list[str] = []

    def cell(timings: dict[str, Timing]) -> str:
        if not timings:
            return ""
        name = quickest(timings) or next(iter(timings))
        timing, variant = timings[name], name.partition(", ")[2]
        if not timing.failure:
            memory = f"{timing.peak_bytes / 1e9:.1f} GB" if timing.peak_bytes else ""
            return ", ".join(filter(None, [str(timing), memory, variant]))
        if len(timing.failure) <= LONGEST_CELL:
            return timing.failure
        if (note := " ".join(f"{name}: {timing.failure}".split())[:LONGEST_NOTE]) not in notes:
            notes.append(note)
        return f"note {notes.index(note) + 1}"

    def family(name: str) -> str:
        return name.partition(", ")[0]

    columns = list(dict.fromkeys(family(name) for each in results.cases.values() for name in each.peers))
    rows = []
    for row in results.rows():
        peers = row.measured.peers.items()
        theirs = [cell({name: t for name, t in peers if family(name) == column}) for column in columns]
        ours = cell({row.interface: row.ours})
        rows.append([row.name, row.interface, f"{row.measured.tokens:,}", row.verdict, ours, *theirs])
    yield _table(["Case", "Interface", "Tokens", "Against the best", "forkscore", *columns], rows)
    if notes:
        yield "\n".join(f"{number}. {note}" for number, note in enumerate(notes, 1))
    for name, measured in results.cases.items():
        if measured.skipped:
            yield f"{name} was not run: {measured.skipped}"


def _growth(results: Results) -> Iterator[list[str]]:
    """The library's figures for each two cases that differ tenfold in one size, and in nothing else."""
    for small, large in permutations(results.cases.values(), 2):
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
                    f"{before.added_bytes / 1e6:,.0f} to {after.added_bytes / 1e6:,.0f} MB",
                ]


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in [head, *rows])
    return "\n".join([first, "|-" * len(head) + "|", *rest])
