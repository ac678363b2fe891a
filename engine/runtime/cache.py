"""Computed prefixes that outlive their request."""

from array import array
from bisect import bisect
from collections import Counter, OrderedDict
from collections.abc import Mapping
from hashlib import sha256
from operator import methodcaller

from engine.runtime.branch import Branch
from engine.runtime.job import Job
from engine.tokens import shared_length

MIN_GAIN = 64
"""A place is kept only if it lies this many tokens past the last one: a snapshot is large."""

_TOKEN_BYTES = array("I").itemsize
_SCOPE_BYTES = sha256().digest_size
_HOST_BYTES_PER_TOKEN = 40  # in a list of Python integers


class PrefixCache:
    """Branches at whose end a request can resume, the least recently used leaving first.

    Entries share their ancestors, which count against the budget once.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.bytes = 0
        self.entries: OrderedDict[bytes, Branch] = OrderedDict()
        self._holders: Counter[int] = Counter()  # entries, by the address of each block of keys they need

    def __contains__(self, branch: Branch) -> bool:
        return branch.key is not None and self.entries.get(branch.key) is branch

    def touch(self, branch: Branch) -> None:
        if branch.key and branch.key in self.entries:
            self.entries.move_to_end(branch.key)

    def add(self, branch: Branch) -> list[Branch]:
        """Returns the entries that left to make room."""
        assert branch.key and branch.key not in self.entries
        blocks = _blocks(branch)
        if _entry_bytes(branch) + sum(blocks.values()) > self.budget:
            return []  # it would push everything out, and then itself
        self.entries[branch.key] = branch
        self.bytes += _entry_bytes(branch) + sum(blocks[at] for at in blocks.keys() - self._holders.keys())
        self._holders.update(blocks.keys())
        return self.shrink(self.budget)

    def shrink(self, size: int) -> list[Branch]:
        """Returns the entries that left."""
        evicted = []
        while self.bytes > size:
            _, branch = self.entries.popitem(last=False)
            evicted.append(branch)
            self.bytes -= _entry_bytes(branch)
            for at, block_bytes in _blocks(branch).items():
                self._holders[at] -= 1
                if not self._holders[at]:
                    del self._holders[at]
                    self.bytes -= block_bytes
        return evicted


def _entry_bytes(branch: Branch) -> int:
    on_host = len(branch.key or b"") + len(branch.tokens) * _HOST_BYTES_PER_TOKEN
    return on_host + sum(tensor.nbytes for tensor in branch.snapshot or ())


def _blocks(branch: Branch) -> dict[int, int]:
    """The sizes, by address, of the keys and values up to its end. A slice keeps its whole block alive."""
    storages = (part.kv.untyped_storage() for part in branch.lineage() if part.kv is not None)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def attach(
    job: Job, known: Mapping[bytes, Branch], *, recurrent: bool
) -> tuple[Branch | None, Branch | None]:
    """Find what a job's prefix shares with the keyed branches that are cached or waiting to be computed.

    Returns the branch that it resumes from, and the last of the new keyed branches hung below that.
    """
    key = sha256(job.scope.encode(errors="surrogatepass")).digest() + job.packed_prefix.tobytes()

    def key_at(length: int) -> bytes:
        return key[: _SCOPE_BYTES + length * _TOKEN_BYTES]

    base = known.get(max(filter(key.startswith, known), key=len, default=b""))
    cache_points = {job.preamble, *job.cache_points, len(job.prefix)}

    # Another prefix may go on with this one, and part from it at a place that nobody marked.
    reach = max(base.end if base else 0, job.preamble) + MIN_GAIN
    if reach <= len(job.prefix) and (
        rivals := sorted(filter(methodcaller("startswith", key_at(reach)), known))
    ):
        at = bisect(rivals, key)  # the longest match lies next to the key
        shared, rival = max((shared_length(key, other), other) for other in rivals[max(at - 1, 0) : at + 1])
        length = (shared - _SCOPE_BYTES) // _TOKEN_BYTES
        cache_points.add(length)
        if cut := _cut(known[rival], length, recurrent):
            base = cut
            if not cut.done:
                cut.key = key_at(length)

    tip = base
    for mark in sorted(cache_points):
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
    return Branch(part.tokens[:count], part.parent, done=True, kv=part.kv[:, :count])
