"""How one pass's token tree lies in memory, as the tables that the operators read."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

CHUNK = 64
"""Rows in a chunk, the unit of work of the Triton kernels. A chunk never straddles a fork."""

TAIL = 3
"""Earlier tokens that the short convolution reads."""

MAX_FORKS = 64
"""Scratch recurrent states that one pass may use."""


class Run(NamedTuple):
    """Consecutive rows with no fork among them.

    `source` and `target` say where the recurrent state before and after the run lives: a positive slot
    is kept in memory for every layer, a negative one is scratch that lasts for one layer, and 0 is the
    empty state (as a source) or nowhere (as a target).
    """

    start: int
    stop: int
    parent: int = -1  # an earlier run, or -1
    past: bool = False  # an earlier pass computed it, and its rows index that pass's keys and values
    source: int = 0
    target: int = 0


class Capacity(NamedTuple):
    """The sizes that fix every table's shape."""

    rows: int
    runs: int

    def sections(self) -> Iterator[tuple[str, slice, tuple[int, ...]]]:
        """Each table's place in the one buffer, aligned to 16 bytes as the kernels assume, and its shape."""
        shapes = {
            "counts": (4,),
            "tokens": (self.rows,),
            "positions": (self.rows,),
            "keep": (self.rows,),
            "history": (self.rows, TAIL),
            "answers": (self.runs,),
            "ranges": (self.runs, 4),
            "scans": (self.runs, 4),
            "chunks": (self.rows // CHUNK + self.runs, 3),
        }
        offset = 0
        for name, shape in shapes.items():
            size = prod(shape)
            yield name, slice(offset, offset + size), shape
            offset += size + -size % 4


@dataclass(frozen=True)
class Layout:
    """A forest of runs in depth-first order. The tables are int32 views of one buffer, padded with 0."""

    runs: Sequence[Run]  # on the host; a kernel that a CUDA graph captures reads only the tables
    counts: Tensor  # 0, the scans that have a target, all scans, chunks
    tokens: Tensor  # [T]
    positions: Tensor  # [T] distance from the start of the prompt
    keep: Tensor  # [T] the kept slot that stores the convolution tail ending at this row, or 0
    history: Tensor  # [T, TAIL] earlier rows, newest first; ~(slot * TAIL + age) names a row of a tail
    answers: Tensor  # the rows that are read out
    ranges: Tensor  # start, stop, parent and past of every run
    scans: Tensor  # start, stop, source and target of each computed run; those with a target come first
    chunks: Tensor  # start, stop, run

    @classmethod
    def over(cls, buffer: Tensor, capacity: Capacity, runs: Sequence[Run]) -> "Layout":
        """View a buffer that holds, or will hold, the result of `tabulate`."""
        return cls(runs, **{name: buffer[place].view(shape) for name, place, shape in capacity.sections()})


def tabulate(
    runs: Sequence[Run], tokens: Sequence[int], answers: Sequence[int], capacity: Capacity
) -> np.ndarray:
    """Every table of a `Layout` in one array, so that a pass needs one upload."""
    depths: list[int] = []  # the position after each run
    shifts, lengths, before, chunks, computed = [], [], [], [], []
    for index, run in enumerate(runs):
        start, stop, parent, past, source, _ = run
        position = depths[parent] if parent >= 0 else 0
        depths.append(position + stop - start)
        if not past:
            computed.append(run)
            shifts.append(position - start)
            lengths.append(stop - start)
            continues_here = parent >= 0 and not runs[parent].past
            before.append(runs[parent].stop - 1 if continues_here else ~(source * TAIL))
            chunks += [(row, min(row + CHUNK, stop), index) for row in range(start, stop, CHUNK)]

    rows = np.arange(len(tokens))
    previous = rows - 1
    previous[[run.start for run in computed]] = before
    history = [previous]
    while len(history) < TAIL:
        at = history[-1]
        history.append(np.where(at < 0, at - 1, previous.take(at, mode="clip")))
    keep = np.zeros_like(rows)
    keep[[run.stop - 1 for run in computed]] = [max(run.target, 0) for run in computed]
    scans = sorted(computed, key=lambda run: run.target == 0)
    values: dict[str, Any] = {
        "counts": (0, sum(run.target != 0 for run in scans), len(scans), len(chunks)),
        "tokens": array("i", tokens),
        "positions": rows + np.repeat(shifts, lengths),
        "keep": keep,
        "history": np.stack(history, axis=1).ravel(),
        "answers": answers,
        "ranges": [value for run in runs for value in run[:4]],
        "scans": [value for run in scans for value in (run.start, run.stop, run.source, run.target)],
        "chunks": [value for chunk in chunks for value in chunk],
    }
    places = {name: place for name, place, _ in capacity.sections()}
    buffer = np.zeros(places["chunks"].stop, np.int32)
    for name, place in places.items():
        buffer[place][: len(values[name])] = values[name]
    return buffer
