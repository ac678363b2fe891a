"""Computed prefixes that outlive their request."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from hashlib import sha256

from engine.runtime.branch import Branch
from engine.runtime.job import Job
from engine.runtime.tree import shared_length

MIN_GAIN = 64
"""A place is kept only if it lies this many tokens past the last one: a snapshot is large."""

_TOKEN_BYTES = array("i").itemsize
_SCOPE_BYTES = sha256().digest_size
_HOST_BYTES_PER_TOKEN = 40  # in a list of Python integers


class PrefixCache:
    """Branches at whose end a request can resume, the least recently used leaving first.

    Entries share their ancestors, which count against the budget once.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.bytes = 0
        self._entries: OrderedDict[Branch, int] = OrderedDict()  # each with the bytes that only it holds
        self._holders: Counter[Branch] = Counter()

    def __iter__(self) -> Iterator[Branch]:
        return iter(self._entries)

    def __contains__(self, branch: Branch) -> bool:
        return branch in self._entries

    def touch(self, branch: Branch) -> None:
        if branch in self._entries:
            self._entries.move_to_end(branch)

    def add(self, branch: Branch) -> None:
        own = len(branch.key or b"") + sum(tensor.nbytes for tensor in branch.snapshot or ())
        if own + sum(map(_bytes, branch.lineage())) > self.budget:
            return  # it would push everything out, and then itself
        self._entries[branch] = own
        self.bytes += own + sum(_bytes(part) for part in branch.lineage() if part not in self._holders)
        self._holders.update(branch.lineage())
        self.shrink(self.budget)

    def shrink(self, size: int) -> None:
        while self.bytes > size:
            branch, own = self._entries.popitem(last=False)
            self.bytes -= own
            for part in branch.lineage():
                self._holders[part] -= 1
                if not self._holders[part]:
                    del self._holders[part]
                    self.bytes -= _bytes(part)


def _bytes(branch: Branch) -> int:
    assert branch.kv is not None
    return branch.kv.nbytes + len(branch.tokens) * _HOST_BYTES_PER_TOKEN


def attach(job: Job, known: Iterable[Branch], *, recurrent: bool) -> tuple[Branch | None, Branch | None]:
    """Find what a job's prefix shares with branches that are cached or waiting to be computed.

    Returns the branch that it resumes from, and the last of the new keyed branches hung below that.
    """
    key = sha256(job.scope.encode()).digest() + array("i", job.prefix).tobytes()

    def key_at(length: int) -> bytes:
        return key[: _SCOPE_BYTES + length * _TOKEN_BYTES]

    keyed = [(branch.key, branch) for branch in known if branch.key]
    base = max((b for other, b in keyed if key.startswith(other)), key=lambda b: b.end, default=None)
    marks = {job.preamble, *job.marks, len(job.prefix)}

    # Another prefix may go on with this one, and part from it at a place that nobody marked.
    reach = max(base.end if base else 0, job.preamble) + MIN_GAIN
    further = key_at(reach)
    if reach <= len(job.prefix) and (rivals := [pair for pair in keyed if pair[0].startswith(further)]):
        # The longest match is next to the key in sorted order.
        sides = [pair for pair in rivals if pair[0] < key], [pair for pair in rivals if pair[0] > key]
        nearest = [
            pick(side, key=lambda p: p[0]) for pick, side in zip((max, min), sides, strict=True) if side
        ]
        shared, rival = max(((shared_length(key, other), b) for other, b in nearest), key=lambda p: p[0])
        length = (shared - _SCOPE_BYTES) // _TOKEN_BYTES
        marks.add(length)
        if cut := _cut(rival, length, recurrent):
            base = cut
            if not cut.done:
                cut.key = key_at(length)

    tip = base
    for mark in sorted(marks):
        start = tip.end if tip else 0
        if mark - start >= (1 if mark == job.preamble else MIN_GAIN):
            tip = Branch(job.prefix[start:mark], tip, key=key_at(mark))
    return base, tip


def _cut(branch: Branch, length: int, recurrent: bool) -> Branch | None:
    """A branch that ends `length` tokens along the way to this one, if work can resume there."""
    part = next(part for part in branch.lineage() if part.start < length)
    count = length - part.start
    if not part.done:
        return part if length == part.end else part.split(count)
    if recurrent:  # a recurrent state cannot be rewound
        return None
    assert part.kv is not None
    return Branch(part.tokens[:count], part.parent, done=True, kv=part.kv[:, :count].clone())
