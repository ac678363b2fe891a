"""Choosing the branches of one forward pass, and giving them rows and state slots."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from engine.runtime.branch import Branch
from engine_kernels.layout import MAX_FORKS, Run

MAX_SNAPSHOTS = 12
"""Jobs stop joining a pass when it would read and save more recurrent states than this."""

_MAX_PAST = 32768  # likewise for the earlier tokens that it reads


def max_branches(budget: int) -> int:
    """The most branches in a pass of `budget` tokens: room for any tree of real questions."""
    return budget // 16 + 8


def choose(queues: Iterable[list[Branch]], budget: int, *, recurrent: bool) -> list[Branch]:
    """Fill a pass from jobs' pending branches: as much as fits of the first, then others that fit whole."""
    first, *others = queues
    taken = _front(first, budget, recurrent)
    if taken != first or not others:
        return taken
    chosen, load = dict.fromkeys(taken), _Load.of(taken, set())
    for queue in others:
        more = [branch for branch in queue if branch not in chosen]
        total = _Load.of(more, load.resumed) + load
        if not total.fits(budget, recurrent):
            break
        chosen, load = chosen | dict.fromkeys(more), total
    return list(chosen)


def _front(queue: list[Branch], budget: int, recurrent: bool) -> list[Branch]:
    """As much from the front as the limits allow, splitting the branch that crosses them."""
    left = sum(len(branch.tokens) for branch in queue)
    passes = -(-left // budget)
    room = -(-left // passes)  # even shares, because a small last pass would waste the device
    taken: list[Branch] = []
    parents = set()
    for branch in queue[: max_branches(budget)]:
        parents.add(branch.parent)
        if not room or (recurrent and len(parents) > MAX_FORKS):
            break
        taken.append(branch if len(branch.tokens) <= room else branch.split(room))
        room -= len(taken[-1].tokens)
    return taken


@dataclass(frozen=True)
class _Load:
    """What some branches ask of a pass."""

    tokens: int
    branches: int
    parents: int
    snapshots: int
    past: int
    resumed: set[Branch]

    @classmethod
    def of(cls, branches: list[Branch], already_resumed: set[Branch]) -> "_Load":
        parents = {branch.parent for branch in branches if branch.parent}
        resumed = {parent for parent in parents if parent.done} - already_resumed
        return cls(
            tokens=sum(len(branch.tokens) for branch in branches),
            branches=len(branches),
            parents=len(parents),
            snapshots=len(resumed) + sum(branch.key is not None for branch in branches),
            past=sum(branch.end for branch in resumed),
            resumed=resumed,
        )

    def __add__(self, other: "_Load") -> "_Load":
        return _Load(
            self.tokens + other.tokens,
            self.branches + other.branches,
            self.parents + other.parents,
            self.snapshots + other.snapshots,
            self.past + other.past,
            self.resumed | other.resumed,
        )

    def fits(self, budget: int, recurrent: bool) -> bool:
        states_fit = not recurrent or (self.parents <= MAX_FORKS and self.snapshots <= MAX_SNAPSHOTS)
        rows_fit = self.tokens <= budget and self.branches <= max_branches(budget)
        return states_fit and rows_fit and self.past <= _MAX_PAST


@dataclass
class Pass:
    """One forward pass: its rows, and what moves between its memory and the branches."""

    runs: list[Run] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    answers: dict[Branch, int] = field(default_factory=dict)  # the row that ends each prompt
    past: list[Tensor] = field(default_factory=list)
    restored: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # snapshots, by slot
    kept: dict[Branch, Run] = field(default_factory=dict)  # to save for later passes
    slots: int = 1


def lay_out(taken: list[Branch], resumable: set[Branch], *, recurrent: bool) -> Pass:
    """Place the branches depth first below their computed ancestors. Later passes resume at `resumable`."""
    children: defaultdict[Branch | None, list[Branch]] = defaultdict(list)
    for branch in _with_ancestors(taken):
        children[branch.parent].append(branch)
    lasting = _with_ancestors(branch for branch in taken if branch in resumable)
    continued = {branch.parent for branch in taken}

    step, past_rows, scratch = Pass(), 0, 0
    stack = [(branch, -1, 0) for branch in reversed(children[None])]
    while stack:
        branch, parent, source = stack.pop()
        slot = 0
        if recurrent and branch in (continued if branch.done else resumable):
            slot, step.slots = step.slots, step.slots + 1
        elif recurrent and branch in continued:
            slot = scratch = scratch - 1

        if branch.done:
            assert branch.kv is not None
            run = Run(past_rows, past_rows + len(branch.tokens), parent, past=True)
            if parent >= 0 and len(children[branch.parent]) == 1:  # however many turns, a chain is one run
                run = step.runs.pop()._replace(stop=run.stop)
            past_rows = run.stop
            step.past.append(branch.kv)
            if slot:
                assert branch.snapshot
                step.restored[slot] = branch.snapshot
        else:
            run = Run(len(step.tokens), len(step.tokens) + len(branch.tokens), parent, False, source, slot)
            step.tokens += branch.tokens
            if branch.prompts:
                step.answers[branch] = run.stop - 1
            if branch in lasting:
                step.kept[branch] = run
        stack += [(child, len(step.runs), slot) for child in reversed(children[branch])]
        step.runs.append(run)
    return step


def _with_ancestors(branches: Iterable[Branch]) -> dict[Branch, None]:
    found: dict[Branch, None] = {}
    for branch in branches:
        for ancestor in branch.lineage():
            if ancestor in found:
                break
            found[ancestor] = None
    return found
