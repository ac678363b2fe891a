"""How one pass's token tree lies in memory, as the tables that the operators read."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 64
"""Rows in a chunk, the unit of work of the Triton kernels. A chunk never straddles a fork."""

TAIL = 3
"""Earlier tokens that the short convolution reads."""

LONG_PAST = 512
"""With more earlier tokens than this, a pass of few rows splits their keys among a GPU's SMs."""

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


@lru_cache(maxsize=256)
def _sections(capacity: Capacity) -> dict[str, tuple[int, tuple[int, ...]]]:
    """Each table's offset in the one buffer, aligned to 16 bytes as the kernels assume, and its shape."""
    rows, runs = capacity
    shapes = {
        "counts": (4,),
        "tokens": (rows,),
        "positions": (rows,),
        "keep": (rows,),
        "history": (rows, TAIL),
        "answers": (runs,),
        "ranges": (runs, 4),
        "scans": (runs, 4),
        "chunks": (rows // CHUNK + runs, 3),
    }
    offsets = accumulate((prod(shape) + -prod(shape) % 4 for shape in shapes.values()), initial=0)
    return dict(zip(shapes, zip(offsets, shapes.values(), strict=False), strict=True))


@dataclass(frozen=True)
class Layout:
    """A forest of runs in depth-first order. The tables are int32 views of one buffer."""

    runs: Sequence[Run]  # on the host; a kernel that a CUDA graph captures reads only the tables
    counts: Tensor  # [4] zero, then the numbers of scans that have a target, of all scans, and of chunks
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
        tables = {
            name: buffer[at : at + prod(shape)].view(shape)
            for name, (at, shape) in _sections(capacity).items()
        }
        return cls(runs, **tables)


@lru_cache(maxsize=256)
def _blank(capacity: Capacity) -> bytes:
    """Tables of zeros, except for a history in which each row follows the one before."""
    sections = _sections(capacity)
    (history, _), (last, shape) = sections["history"], sections["chunks"]
    buffer = np.zeros(last + prod(shape), np.int32)
    rows = np.arange(capacity.rows)[:, None] - np.arange(1, TAIL + 1)
    buffer[history : history + rows.size] = rows.ravel()
    return buffer.tobytes()


def tabulate(runs: Sequence[Run], tokens: list[int], answers: list[int], capacity: Capacity) -> Tensor:
    """Every table of a `Layout` in one buffer, so that a pass needs one upload.

    The GPU idles while this runs. For the few values of a short pass, `array` is far quicker than numpy.
    """
    buffer, sections = array("i", _blank(capacity)), _sections(capacity)

    def write(table: str, values: Iterable[int], at: int = 0) -> None:
        at += sections[table][0]
        packed = array("i", values)
        buffer[at : at + len(packed)] = packed

    ends: list[tuple[int, list[int]]] = []  # after each run: the position, and the last rows, newest first
    ranges, chunks, inner, leaves = array("i"), array("i"), array("i"), array("i")
    for index, (start, stop, parent, past, source, target) in enumerate(runs):
        position, recent = ends[parent] if parent >= 0 else (0, [])
        ranges.extend((start, stop, parent, past))
        if not past:
            recent = recent or [~(source * TAIL + age) for age in range(TAIL)]
            for row in range(start, min(start + TAIL, stop)):
                write("history", recent, row * TAIL)
                recent = [row, *recent[:-1]]
            if stop - start > TAIL:
                recent = list(range(stop - 1, stop - 1 - TAIL, -1))
            if target > 0:
                write("keep", [target], stop - 1)
            write("positions", range(position, position + stop - start), start)
            (inner if target else leaves).extend((start, stop, source, target))
            for row in range(start, stop, CHUNK):
                chunks.extend((row, min(row + CHUNK, stop), index))
        ends.append((position + stop - start, recent))

    write("counts", (0, len(inner) // 4, len(inner + leaves) // 4, len(chunks) // 3))
    write("tokens", tokens)
    write("answers", answers)
    write("ranges", ranges)
    write("scans", inner + leaves)
    write("chunks", chunks)
    return torch.frombuffer(buffer, dtype=torch.int32)
