"""The tree of all waiting and cached tokens, and every change that is made to it."""

from array import array
from bisect import bisect
from collections.abc import Mapping
from hashlib import sha256
from operator import methodcaller

from engine.runtime.branch import Branch, Saved, pending
from engine.runtime.cache import PrefixCache
from engine.runtime.job import Job
from engine.tokens import Node, TokenTree, shared_length

_MIN_GAIN = 64  # tokens between cache points, because each may cost a large snapshot
_FORK_COST = 8  # storing a recurrent state at a fork takes about as long as computing this many tokens
_TOKEN_BYTES = array("I").itemsize
_SCOPE_BYTES = sha256().digest_size


class BranchTree:
    """The one owner of branches: `add` makes, `split` cuts, `commit` fills and `prune` frees them."""

    def __init__(self, cache: PrefixCache, *, recurrent: bool) -> None:
        self._cache, self._recurrent = cache, recurrent
        self._waiting: dict[bytes, Branch] = {}  # branches with a cache key that are not yet computed
        self._uncached: set[Branch] = set()  # branches that may hold a snapshot outside the cache

    def add(self, job: Job) -> None:
        """Hang the job below its longest cached or waiting prefix. Sets its `ends` and `cached_tokens`."""
        tip = self._add_prefix(job)
        if tip:
            self._waiting |= {branch.key: branch for branch in pending([tip]) if branch.key}
        stem = job.prefix[tip.end if tip else 0 :]
        job.ends = _grow(tip, stem, job.suffixes, _FORK_COST if self._recurrent else 1)

    def split(self, branch: Branch, count: int) -> Branch:
        """Move the first `count` tokens of an uncomputed branch to a new parent, and return that parent."""
        branch.parent = Branch(branch.tokens[:count], branch.parent)
        branch.tokens = branch.tokens[count:]
        return branch.parent

    def cacheable(self, branches: list[Branch]) -> list[Branch]:
        """The branches that `commit` would offer to the prefix cache."""
        return [branch for branch in branches if branch.key and self._cache.budget]

    def commit(self, branches: list[Branch], saved: Mapping[Branch, Saved]) -> None:
        """Mark the branches of a launched pass as computed, and store what the pass saved for them."""
        for branch in branches:
            branch.done = True
        for branch, (kv, snapshot) in saved.items():
            branch.kv, branch.snapshot = kv, snapshot
        self._uncached.update(saved)
        for branch in self.cacheable(branches):
            self._uncached.update(self._cache.add(branch))

    def empty_cache(self) -> None:
        self._uncached.update(self._cache.shrink(0))

    def prune(self, jobs: list[Job]) -> None:
        """Drop the waiting branches and the snapshots that neither these jobs nor the cache can use."""
        waiting = pending([end for job in jobs for end in job.ends])
        self._waiting = {branch.key: branch for branch in waiting if branch.key}
        needed = self._uncached.intersection(branch.parent for branch in waiting)
        for branch in self._uncached - needed:
            if branch not in self._cache:
                branch.snapshot = None
        self._uncached = needed

    def _add_prefix(self, job: Job) -> Branch | None:
        """Match the job's prefix, and add a branch for each cache point past the match. Returns the last."""
        known = self._waiting | self._cache.entries
        key = sha256(job.scope.encode(errors="surrogatepass")).digest() + job.packed_prefix.tobytes()

        def key_at(length: int) -> bytes:
            return key[: _SCOPE_BYTES + length * _TOKEN_BYTES]

        tip = known.get(max(filter(key.startswith, known), key=len, default=b""))
        cache_points = {job.preamble, *job.cache_points, len(job.prefix)}

        # A known prefix may match well past that point and then diverge. The fork becomes a cache point.
        reach = max(tip.end if tip else 0, job.preamble) + _MIN_GAIN
        matches_further = methodcaller("startswith", key_at(reach))
        if reach <= len(job.prefix) and (others := sorted(filter(matches_further, known))):
            at = bisect(others, key)  # in sorted order, the longest match is a neighbour
            neighbours = others[max(at - 1, 0) : at + 1]
            shared, closest = max((shared_length(key, other), other) for other in neighbours)
            length = (shared - _SCOPE_BYTES) // _TOKEN_BYTES
            cache_points.add(length)
            tip = self._cut(known[closest], length, key_at(length)) or tip
        if tip:
            job.cached_tokens = tip.end
            self._cache.touch(tip)

        for point in sorted(cache_points):
            start = tip.end if tip else 0
            if point - start >= (1 if point == job.preamble else _MIN_GAIN):
                tip = Branch(job.prefix[start:point], tip, key=key_at(point))
        return tip

    def _cut(self, branch: Branch, length: int, key: bytes) -> Branch | None:
        """A branch that ends `length` tokens along the path to `branch`, if work can resume there."""
        part = next(part for part in branch.lineage() if part.start < length)
        count = length - part.start
        if not part.done:
            part = part if length == part.end else self.split(part, count)
            part.key = key
            return part
        if self._recurrent:  # a recurrent state cannot be rewound
            return None
        assert part.kv is not None
        return Branch(part.tokens[:count], part.parent, done=True, kv=part.kv[:, :count])


def _grow(base: Branch | None, stem: list[int], suffixes: TokenTree, fork_cost: int) -> list[Branch]:
    """Hang `stem`, then the suffixes, below `base`. Returns the branches that end prompts, depth first.

    Where a fork would save fewer than `fork_cost` tokens, each child repeats the shared tokens instead.
    """
    sizes: dict[Node, int] = {}
    for node in reversed(suffixes.nodes()):
        sizes[node] = len(node.tokens) + sum(sizes[child] for child in node.children.values())

    ends = []
    stack: list[tuple[Node, Branch | None, list[int]]] = [(suffixes.root, base, stem)]
    while stack:
        node, parent, repeated = stack.pop()
        branch = Branch(repeated + node.tokens, parent, node.prompts)
        if node.prompts:
            ends.append(branch)
        if not node.children:
            continue
        readers = len(node.children) + (1 if node.prompts else 0)
        forks = len(branch.tokens) * (readers - 1) >= fork_cost
        # The largest subtree goes last, so few ancestors wait with a snapshot at any time. Breaking ties
        # by token makes the rows, and so the rounding, the same in whatever order the prompts came.
        for child in sorted(node.children.values(), key=lambda n: (sizes[n], n.tokens[0]), reverse=True):
            stack.append((child, branch, []) if forks else (child, parent, branch.tokens))
    return ends
