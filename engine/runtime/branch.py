"""Branches, the units in which tokens are computed and kept."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from engine.tokens import Node, TokenTree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False, slots=True)
class Branch:
    """Tokens with no fork among them. It points only to its parent, so what nothing needs is freed."""

    tokens: list[int]
    parent: "Branch | None"
    prompts: list[int] = field(default_factory=list)  # those that end at its last token
    key: bytes | None = None  # set where other requests may continue from its end
    done: bool = False
    kv: "Tensor | None" = None
    snapshot: "tuple[Tensor, Tensor] | None" = None  # recurrent states and convolution tails at its end
    end: int = field(init=False)  # tokens from the start of the prompt

    def __post_init__(self) -> None:
        self.end = len(self.tokens) + (self.parent.end if self.parent else 0)

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)

    def lineage(self) -> Iterator["Branch"]:
        """Itself, then its ancestors."""
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent

    def split(self, count: int) -> "Branch":
        """Move the first `count` tokens, not yet computed, to a new parent, and return that."""
        self.parent = Branch(self.tokens[:count], self.parent)
        self.tokens = self.tokens[count:]
        return self.parent


def grow(base: Branch | None, stem: list[int], tree: TokenTree, fork_cost: int) -> list[Branch]:
    """Hang `stem`, then the tree, below `base`. Returns the branches that end prompts, depth first.

    Shared tokens that would save fewer than `fork_cost` are repeated below the fork instead.
    """
    sizes: dict[Node, int] = {}
    for node in reversed(tree.nodes()):
        sizes[node] = len(node.tokens) + sum(sizes[child] for child in node.children.values())

    ends = []
    stack: list[tuple[Node, Branch | None, list[int]]] = [(tree.root, base, stem)]
    while stack:
        node, parent, repeated = stack.pop()
        branch = Branch(repeated + node.tokens, parent, node.prompts)
        if node.prompts:
            ends.append(branch)
        if not node.children:
            continue
        forks = len(branch.tokens) * (len(node.children) + bool(node.prompts) - 1) >= fork_cost
        # The largest subtree goes last, so few ancestors wait with a snapshot at any time. Breaking ties
        # by token makes the rows, and so the rounding, the same in whatever order the prompts came.
        for child in sorted(node.children.values(), key=lambda n: (sizes[n], n.tokens[0]), reverse=True):
            stack.append((child, branch, []) if forks else (child, parent, branch.tokens))
    return ends


def pending(ends: list[Branch]) -> list[Branch]:
    """What is left to compute for these branches, each parent before its children."""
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
