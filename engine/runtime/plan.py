"""Cutting a token tree into passes of bounded size."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from engine.runtime.tree import Node, TokenTree
from engine_kernels.layout import MAX_FORKS, Run

_STATE_COST = 8  # a recurrent state at a fork takes about as long as computing this many tokens


@dataclass(eq=False, slots=True)
class Branch:
    """Tokens with no fork among them. Once computed, it holds what the branches below still need."""

    tokens: list[int]
    parent: "Branch | None"
    prompts: list[int] = field(default_factory=list)  # those that end at its last token
    waiting: int = 0  # children that no pass has taken yet
    kv: Tensor | None = None
    snapshot: tuple[Tensor, Tensor] | None = None  # recurrent states and convolution tails at its end

    def path(self) -> list["Branch"]:
        """Its ancestors from the root down, then itself."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]


@dataclass
class Pass:
    """One forward pass: its rows, and what moves between its memory and the branches."""

    runs: list[Run] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)  # rows
    prompts: list[list[int]] = field(default_factory=list)  # for each of those rows
    past: list[Tensor] = field(default_factory=list)
    snapshots: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # to load into slots 1, 2, ...
    kept: list[tuple[Branch, Run]] = field(default_factory=list)  # to save for later passes
    slots: int = 1


def max_branches(budget: int) -> int:
    """The most branches in a pass of `budget` tokens: room for any tree of real questions."""
    return budget // 16 + 8


def plan(tree: TokenTree, budget: int, *, recurrent: bool) -> Iterator[Pass]:
    """Passes of at most `budget` tokens. Run each, saving what it keeps, before asking for the next."""
    queue = _flatten(tree, _STATE_COST if recurrent else 1)
    left = sum(len(branch.tokens) for branch in queue)
    while queue:
        passes = -(-left // budget)
        share = -(-left // passes)  # even shares, because a small last pass would waste the device
        taken = _take(queue, share, max_branches(budget), MAX_FORKS if recurrent else budget)
        left -= sum(len(branch.tokens) for branch in taken)
        needed = queue[0].path() if queue else []
        yield _lay_out(taken, set(needed), recurrent)


def _flatten(tree: TokenTree, fork_cost: int) -> deque[Branch]:
    """Branches in depth-first order. Shared tokens too few to pay for a fork are repeated below it."""
    sizes: dict[Node, int] = {}
    for node in reversed(tree.nodes()):
        sizes[node] = len(node.tokens) + sum(sizes[child] for child in node.children.values())

    branches: deque[Branch] = deque()
    stack: list[tuple[Node, Branch | None, list[int]]] = [(tree.root, None, [])]
    while stack:
        node, parent, repeated = stack.pop()
        tokens = repeated + node.tokens
        forks = len(tokens) * (len(node.children) + bool(node.prompts) - 1) >= fork_cost
        if forks or node.prompts:
            branches.append(Branch(tokens, parent, node.prompts))
            if parent:
                parent.waiting += 1
        if forks:
            parent, tokens = branches[-1], []
        # The largest subtree goes last, so few ancestors wait with a snapshot at any time. Breaking ties
        # by token makes the rows, and so the rounding, the same in whatever order the prompts came.
        children = sorted(node.children.values(), key=lambda n: (sizes[n], n.tokens[0]), reverse=True)
        stack += [(child, parent, tokens) for child in children]
    return branches


def _take(queue: deque[Branch], tokens: int, runs: int, forks: int) -> list[Branch]:
    """As much from the front of the queue as the limits allow, splitting the branch that crosses them."""
    taken: list[Branch] = []
    while queue and tokens and forks and len(taken) < runs:
        branch = queue[0]
        if len(branch.tokens) <= tokens:
            queue.popleft()
        else:
            rest, branch = branch, Branch(branch.tokens[:tokens], branch.parent, waiting=1)
            rest.tokens, rest.parent = rest.tokens[tokens:], branch
        taken.append(branch)
        tokens -= len(branch.tokens)
        forks -= branch.waiting > 0
        if branch.parent:
            branch.parent.waiting -= 1
    return taken


def _lay_out(taken: list[Branch], needed: set[Branch], recurrent: bool) -> Pass:
    """Give the branches rows and state slots. Those in `needed` lie above work for a later pass."""
    step = Pass()
    parents = {branch.parent for branch in taken}
    index: dict[Branch | None, int] = {None: -1}
    slot: dict[Branch | None, int] = {None: 0}

    # In depth-first order, all that a pass reads from earlier ones lies above its first branch.
    row = 0
    for branch in taken[0].path()[:-1]:
        assert branch.kv is not None
        index[branch] = len(step.runs)
        step.runs.append(Run(row, row + len(branch.tokens), index[branch.parent], past=True))
        step.past.append(branch.kv)
        row += len(branch.tokens)
        if branch.snapshot and branch in parents:
            step.snapshots.append(branch.snapshot)
            slot[branch] = step.slots
            step.slots += 1
        if not branch.waiting:
            branch.snapshot = None

    scratch = 0
    for branch in taken:
        if recurrent and branch.waiting:
            slot[branch] = step.slots
            step.slots += 1
        elif recurrent and branch in parents:
            slot[branch] = scratch = scratch - 1
        index[branch] = len(step.runs)
        start = len(step.tokens)
        step.tokens += branch.tokens
        source = slot[branch.parent] if recurrent else 0
        run = Run(start, len(step.tokens), index[branch.parent], False, source, slot.get(branch, 0))
        step.runs.append(run)
        if branch.prompts:
            step.answers.append(run.stop - 1)
            step.prompts.append(branch.prompts)
        if branch in needed:
            step.kept.append((branch, run))
    return step
