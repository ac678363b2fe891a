"""The prefix cache: computed branches that outlive their request."""

from collections import Counter, OrderedDict

from engine.runtime.branch import Branch

_HOST_BYTES_PER_TOKEN = 40  # in a list of Python integers


class PrefixCache:
    """An LRU cache of branches at whose end a request can resume, within a budget of bytes.

    Entries share their ancestors, which count against the budget once.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.bytes = 0
        self.entries: OrderedDict[bytes, Branch] = OrderedDict()
        self._holders: Counter[int] = Counter()  # reference counts of KV blocks, by address

    def __contains__(self, branch: Branch) -> bool:
        return branch.key is not None and self.entries.get(branch.key) is branch

    def touch(self, branch: Branch) -> None:
        if branch.key and branch.key in self.entries:
            self.entries.move_to_end(branch.key)

    def add(self, branch: Branch) -> list[Branch]:
        """Cache a computed branch, and return the entries evicted to make room."""
        assert branch.key and branch.key not in self.entries
        blocks = _blocks(branch)
        if _entry_bytes(branch) + sum(blocks.values()) > self.budget:
            return []  # it would evict every entry, and then itself
        self.entries[branch.key] = branch
        self.bytes += _entry_bytes(branch) + sum(blocks[at] for at in blocks.keys() - self._holders.keys())
        self._holders.update(blocks.keys())
        return self.shrink(self.budget)

    def shrink(self, size: int) -> list[Branch]:
        """Evict entries until at most `size` bytes are held, and return them."""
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
    """The sizes, by address, of the KV blocks up to the branch's end. A slice keeps its whole block alive."""
    storages = (part.kv.untyped_storage() for part in branch.lineage() if part.kv is not None)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
