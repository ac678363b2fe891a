"""Prompts as a tree in which every shared token appears once."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    tokens: list[int]
    children: dict[int, "Node"] = field(default_factory=dict)  # by first token
    prompts: list[int] = field(default_factory=list)  # those that end here


class TokenTree:
    """A radix tree. Prompts are numbered in the order they are added."""

    def __init__(self) -> None:
        self.root = Node([])
        self.tokens = 0
        self.prompts = 0

    def add(self, prefix: Sequence[int], suffixes: Sequence[Sequence[int]]) -> None:
        """Add the prompt prefix + suffix for each suffix, reading the prefix only once."""
        fork = self._extend(self.root, list(prefix))
        for suffix in suffixes:
            self._extend(fork, list(suffix)).prompts.append(self.prompts)
            self.prompts += 1

    def nodes(self) -> list[Node]:
        """Every node, parents before their children."""
        nodes = [self.root]
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _extend(self, node: Node, tokens: list[int]) -> Node:
        """The node that ends `tokens` below `node`."""
        at = 0
        while at < len(tokens):
            first = tokens[at]
            child = node.children.get(first)
            if child is None:
                child = node.children[first] = Node(tokens[at:])
                self.tokens += len(child.tokens)
            elif (ahead := tokens[at : at + len(child.tokens)]) != child.tokens:
                pairs = enumerate(zip(ahead, child.tokens, strict=False))
                shared = next((i for i, (ours, theirs) in pairs if ours != theirs), len(ahead))
                below, child = child, Node(child.tokens[:shared])
                below.tokens = below.tokens[shared:]
                child.children[below.tokens[0]] = below
                node.children[first] = child
            node, at = child, at + len(child.tokens)
        return node
