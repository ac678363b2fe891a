"""Token sequences as a tree in which every shared token appears once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens with no fork among them."""

    tokens: list[int]
    children: dict[int, "Node"] = field(default_factory=dict)  # by first token
    prompts: list[int] = field(default_factory=list)  # the sequences that end here, by index


class TokenTree:
    """A radix tree that counts its distinct `tokens` and its `sequences`. The root holds no token."""

    def __init__(self, sequences: Iterable[list[int]]) -> None:
        self.root = Node([])
        self.tokens = self.sequences = 0
        for tokens in sequences:
            self.insert(tokens).prompts.append(self.sequences)
            self.sequences += 1

    def nodes(self) -> list[Node]:
        """Every node, parents before their children."""
        nodes = [self.root]
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def insert(self, tokens: list[int]) -> Node:
        """Add a sequence, and return the node at which it ends."""
        node, at = self.root, 0
        while at < len(tokens):
            first = tokens[at]
            child = node.children.get(first)
            if child is None:
                child = node.children[first] = Node(tokens[at:])
                self.tokens += len(child.tokens)
            else:
                shared = shared_length(tokens[at : at + len(child.tokens)], child.tokens)
                if shared < len(child.tokens):  # split the child where the sequence leaves it
                    head, child.tokens = child.tokens[:shared], child.tokens[shared:]
                    child = node.children[first] = Node(head, {child.tokens[0]: child})
            node, at = child, at + len(child.tokens)
        return node


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    return len(a) if a == b else next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
