"""Branches, the units in which tokens are computed and cached. Only `tree.BranchTree` changes one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

StateSnapshot = tuple["Tensor", "Tensor"]
"""A hybrid model's recurrent states and convolution tails after some token."""

Saved = tuple["Tensor", StateSnapshot | None]
"""A branch's keys and values, and the snapshot at its end if later work resumes there."""


@dataclass(eq=False, slots=True)
class Branch:
    """Tokens with no fork among them. A branch points only to its parent, so an unused one is freed."""

    tokens: list[int]
    parent: "Branch | None"
    prompts: list[int] = field(default_factory=list)  # the job's prompts that end at its last token
    key: bytes | None = None  # its key in the prefix cache, if it ends at a cache point
    done: bool = False  # whether a pass has been launched for it
    kv: "Tensor | None" = None
    snapshot: StateSnapshot | None = None
    end: int = field(init=False)  # tokens from the start of the prompt

    def __post_init__(self) -> None:
        self.end = len(self.tokens) + (self.parent.end if self.parent else 0)

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)

    def lineage(self) -> Iterator["Branch"]:
        """This branch, then its ancestors."""
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent


def count_tokens(branches: Iterable[Branch]) -> int:
    return sum([len(branch.tokens) for branch in branches])


def pending(ends: list[Branch]) -> list[Branch]:
    """The branches still to compute on the way to `ends`, each parent before its children."""
    order: dict[Branch, None] = {}
    for end in ends:
        missing = []
        for branch in end.lineage():
            if branch.done or branch in order:
                break
            missing.append(branch)
        while missing:
            order[missing.pop()] = None
    return list(order)
