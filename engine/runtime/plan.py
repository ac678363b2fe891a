"""Choosing the branches of one forward pass, and giving them rows and state slots."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil

from torch import Tensor

from engine.runtime.branch import Branch, StateSnapshot, count_tokens
from engine_kernels.layout import MAX_FORKS, Run

MAX_SNAPSHOTS = 12
"""Jobs stop joining a pass when it would read and save more recurrent states than this."""

_MAX_PAST = 32768  # jobs also stop joining when the pass would attend to more earlier tokens


def max_branches(budget: int) -> int:
    """The most branches in a pass of `budget` tokens: room for any tree of real questions."""
    return budget // 16 + 8


def choose(queues: list[list[Branch]], budget: int, *, recurrent: bool) -> tuple[list[Branch], int | None]:
    """Fill a pass from jobs' pending branches: as much as fits of the first job, then others that fit whole.

    Returns the branches and, if only part of the last one fits, how many of its tokens do.
    """
    first, *others = queues
    branches, cut = _first_chunk(first, budget, recurrent)
    if cut or len(branches) < len(first) or not others:
        return branches, cut
    chosen, load = dict.fromkeys(first), _PassLoad()
    load.add(first)
    for queue in others:
        more = [branch for branch in queue if branch not in chosen]
        load.add(more)
        if not load.fits(budget, recurrent):
            break
        chosen |= dict.fromkeys(more)
    return list(chosen), None


def _first_chunk(queue: list[Branch], budget: int, recurrent: bool) -> tuple[list[Branch], int | None]:
    """Chunked prefill: as much of one job as the limits allow, in the form that `choose` returns."""
    left = count_tokens(queue)
    room = ceil(left / ceil(left / budget))  # even chunks, because a small last pass would waste the device
    branches, parents = [], set()
    for branch in queue[: max_branches(budget)]:
        parents.add(branch.parent)
        if not room or (recurrent and len(parents) > MAX_FORKS):
            break
        branches.append(branch)
        if len(branch.tokens) > room:
            return branches, room
        room -= len(branch.tokens)
    return branches, None


@dataclass
class _PassLoad:
    """Running totals of what the jobs in a pass need."""

    tokens: int = 0
    branches: int = 0
    parents: int = 0  # in a hybrid, each needs a recurrent state
    snapshots: int = 0  # restored or saved
    past: int = 0  # tokens from earlier passes
    resumed: set[Branch] = field(default_factory=set)  # the computed parents, which count once

    def add(self, branches: list[Branch]) -> None:
        parents = {branch.parent for branch in branches if branch.parent}
        resumed = {parent for parent in parents if parent.done} - self.resumed
        self.tokens += count_tokens(branches)
        self.branches += len(branches)
        self.parents += len(parents)
        self.snapshots += len(resumed) + sum(branch.key is not None for branch in branches)
        self.past += sum(branch.end for branch in resumed)
        self.resumed |= resumed

    def fits(self, budget: int, recurrent: bool) -> bool:
        states_fit = not recurrent or (self.parents <= MAX_FORKS and self.snapshots <= MAX_SNAPSHOTS)
        rows_fit = self.tokens <= budget and self.branches <= max_branches(budget)
        return states_fit and rows_fit and self.past <= _MAX_PAST


@dataclass
class Pass:
    """The plan of one forward pass: its rows, and what is copied in from the branches and out to them."""

    runs: list[Run] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    answers: dict[Branch, int] = field(default_factory=dict)  # the row that ends each prompt
    past: list[Tensor] = field(default_factory=list)  # keys and values from earlier passes
    restored: dict[int, StateSnapshot] = field(default_factory=dict)  # by slot
    kept: dict[Branch, Run] = field(default_factory=dict)  # to save for later passes
    slots: int = 1  # recurrent states, counting the empty one in slot 0


def lay_out(branches: list[Branch], resumable: set[Branch], *, recurrent: bool) -> Pass:
    """Place the branches depth first below their computed ancestors. Later passes resume at `resumable`."""
    children: defaultdict[Branch | None, list[Branch]] = defaultdict(list)
    for branch in _with_ancestors(branches):
        children[branch.parent].append(branch)
    kept = _with_ancestors(branch for branch in branches if branch in resumable)
    continued = {branch.parent for branch in branches}

    plan, past_rows, scratch = Pass(), 0, 0
    stack = [(branch, -1, 0) for branch in reversed(children[None])]
    while stack:
        branch, parent, source = stack.pop()
        slot = 0  # where the recurrent state at the branch's end goes: see `Run`
        if recurrent and branch in (continued if branch.done else resumable):
            slot, plan.slots = plan.slots, plan.slots + 1
        elif recurrent and branch in continued:
            slot = scratch = scratch - 1

        if branch.done:
            assert branch.kv is not None
            run = Run(past_rows, past_rows + len(branch.tokens), parent, past=True)
            if parent >= 0 and len(children[branch.parent]) == 1:  # merge a chain of computed branches
                run = plan.runs.pop()._replace(stop=run.stop)
            past_rows = run.stop
            plan.past.append(branch.kv)
            if slot:
                assert branch.snapshot
                plan.restored[slot] = branch.snapshot
        else:
            run = Run(len(plan.tokens), len(plan.tokens) + len(branch.tokens), parent, False, source, slot)
            plan.tokens += branch.tokens
            if branch.prompts:
                plan.answers[branch] = run.stop - 1
            if branch in kept:
                plan.kept[branch] = run
        stack += [(child, len(plan.runs), slot) for child in reversed(children[branch])]
        plan.runs.append(run)
    return plan


def _with_ancestors(branches: Iterable[Branch]) -> dict[Branch, None]:
    found: dict[Branch, None] = {}
    for branch in branches:
        for ancestor in branch.lineage():
            if ancestor in found:
                break
            found[ancestor] = None
    return found
