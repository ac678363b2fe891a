"""Labelled answers as arrays, each computed once however many metrics and resamples read it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Self, TypeVar

import numpy as np
from scipy.sparse import csc_array

from engine.evaluation.cases import Scored

KEYS_AT_ONCE = 100_000  # bounds the memory of the search in `_slots`

_T = TypeVar("_T")
_KeyT = TypeVar("_KeyT", bound=Hashable)


def labelled(rows: Iterable[Scored]) -> list[Scored]:
    """The rows that have a label."""
    return [row for row in rows if row.gold is not None]


def grouped(items: Iterable[_T], key: Callable[[_T], _KeyT]) -> dict[_KeyT, list[_T]]:
    """The items by key, in order of first appearance. Unlike `itertools.groupby`, it needs no sorting."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class Labelled(tuple[Scored, ...]):
    """The rows that have a label. Each array has one value for each of them."""

    @classmethod
    def of(cls, rows: Iterable[Scored]) -> Self:
        """The labelled ones of `rows`. A `Labelled` is returned as it is, with its arrays."""
        return rows if isinstance(rows, cls) else cls(labelled(rows))

    @cached_property
    def gold(self) -> np.ndarray:
        return np.array([row.gold for row in self], int)

    @cached_property
    def predicted(self) -> np.ndarray:
        return np.array([row.predicted for row in self], int)

    @cached_property
    def top(self) -> np.ndarray:
        return np.array([row.top for row in self], float)

    @cached_property
    def hits(self) -> np.ndarray:
        """Whether the most likely option is the label."""
        return self.predicted == self.gold

    @cached_property
    def gold_probability(self) -> np.ndarray:
        return np.array([row.probabilities[row.gold or 0] for row in self], float)

    @cached_property
    def squared_error(self) -> np.ndarray:
        """The squared error of the probabilities, summed over the options."""
        errors = self.probabilities()
        errors[self.starts + self.gold] -= 1
        return np.add.reduceat(np.square(errors), self.starts)

    @cached_property
    def majority_hits(self) -> np.ndarray:
        """`hits` of always giving a question's commonest label: by name or, if better, by position."""
        result = np.zeros(len(self), bool)
        for members in grouped(range(len(self)), lambda at: (self[at].question, self[at].type)).values():
            rows = [self[at] for at in members]
            names, positions = [row.options[row.gold or 0] for row in rows], [row.gold for row in rows]
            result[members] = max(_is_commonest(names), _is_commonest(positions), key=sum)
        return result

    @cached_property
    def states(self) -> np.ndarray:
        """States numbered from 0, in an order that does not depend on that of the rows."""
        hashes = [row.state_hash for row in self]
        numbers = {state: number for number, state in enumerate(sorted(set(hashes)))}
        return np.array([numbers[state] for state in hashes], int)

    @cached_property
    def surest_first(self) -> np.ndarray:
        """Positions, by falling top probability."""
        return np.argsort(-self.top)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of options."""
        return np.array([len(row.options) for row in self], int)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where a row's options start in `probabilities()`."""
        return self.sizes.cumsum() - self.sizes

    def probabilities(self) -> np.ndarray:
        """Every row's probabilities, concatenated in a new array."""
        return np.fromiter(chain.from_iterable(row.probabilities for row in self), float, self.sizes.sum())

    @cached_property
    def options(self) -> "OneVsRest":
        return OneVsRest(self)


class GroupSums:
    """A sparse scatter-add: group `groups[i]` gets the value at `members[i]`, or by default at `i`."""

    def __init__(self, groups: np.ndarray, count: int, members: np.ndarray | None = None, size: int = 0):
        """`count` is the number of groups, and `size` that of the values if `members` is given."""
        if members is None:
            members, size = np.arange(len(groups)), len(groups)
        self._matrix = csc_array((np.ones(len(groups)), (groups, members)), (count, size))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """From [..., size] to [..., count]."""
        return np.ascontiguousarray((self._matrix @ values.T).T)


class OneVsRest:
    """One-vs-rest counts for F1 and AUROC, for every option of every question at once.

    An option is identified by its question and its name, and is judged on the rows that offer it. All nouls
    form one question, whose only option is yes. `right`, `chosen`, `right_and_chosen` and `pairs` take each
    row's weight, [..., rows], and return [..., options].
    """

    def __init__(self, rows: Labelled) -> None:
        questions: dict[object, int] = {}
        options: dict[tuple[int, str], int] = {}
        known: dict[tuple[int, int], list[int]] = {}  # rows of one wording share their list of options
        asked, offered = [], []
        for row in rows:
            is_noul = row.type == "noul"
            question = questions.setdefault(None if is_noul else (row.question, row.type), len(questions))
            if (numbers := known.get(key := (question, id(row.options)))) is None:
                names = row.options[:1] if is_noul else row.options
                numbers = [options.setdefault((question, name), len(options)) for name in names]
                known[key] = numbers = numbers + [-1] * (len(row.options) - len(names))
            asked.append(question)
            offered.append(numbers)
        self.rows_by_question = GroupSums(np.array(asked, int), len(questions))
        self.by_question = GroupSums(np.array([question for question, _ in options], int), len(questions))

        option, count = np.fromiter(chain.from_iterable(offered), np.int32), len(options)
        gold, chosen = option[rows.starts + rows.gold], option[rows.starts + rows.predicted]

        def count_of(numbers: np.ndarray, members: np.ndarray) -> GroupSums:
            return GroupSums(numbers[members], count, np.flatnonzero(members), len(rows))

        self.right, self.chosen = count_of(gold, gold >= 0), count_of(chosen, chosen >= 0)
        self.right_and_chosen = count_of(gold, rows.hits & (gold >= 0))
        self._rank(rows, option, gold, count)

    def _rank(self, rows: Labelled, option: np.ndarray, gold: np.ndarray, count: int) -> None:
        """Sort once, so that the AUROC of each resample needs only sums.

        An option's cuts are its distinct probabilities in its positive rows, then infinity. Each negative
        row lies just under one cut, or ties with it. A sort key is the complex number option + i *
        probability, because numpy sorts by the real part first.
        """
        positives = np.flatnonzero(gold >= 0)
        own, ends = (gold + 1j * rows.gold_probability)[positives], np.arange(count) + complex(0, np.inf)
        cuts = np.unique(np.concatenate([own, ends]))
        self._ends = cuts.searchsorted(ends)
        self._positives = GroupSums(cuts.searchsorted(own), len(cuts), positives, len(rows))
        self._by_option = GroupSums(cuts.real.astype(int), count)

        others = option >= 0
        others[rows.starts + rows.gold] = False
        slots = _slots(cuts, option[others], rows.probabilities()[others])
        members = np.arange(len(rows), dtype=np.int32).repeat(rows.sizes)[others]
        self._negatives = GroupSums(slots, 2 * len(cuts), members, len(rows))

    def pairs(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numerator and denominator of AUROC: (positive, negative) pairs ranked correctly, and all.

        A tie counts as half.
        """
        under, tied = np.split(self._negatives(counts), 2, -1)
        passed = (under + tied).cumsum(-1)  # includes the negatives of earlier options
        negatives = np.diff(passed[..., self._ends], prepend=0)
        earlier, positives = passed[..., self._ends] - negatives, self.right(counts)
        beaten = self._by_option(self._positives(counts) * (passed - tied / 2))
        return beaten - positives * earlier, positives * negatives


def _slots(cuts: np.ndarray, options: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """For each probability, the index of the cut just above it. A tie gives its cut plus `len(cuts)`."""
    slots = np.empty(len(options), np.int32)
    for start in range(0, len(slots), KEYS_AT_ONCE):
        block = slice(start, start + KEYS_AT_ONCE)
        found = cuts.searchsorted(keys := options[block] + 1j * probabilities[block])
        slots[block] = found + len(cuts) * (cuts[found] == keys)
    return slots


def _is_commonest(values: Sequence[Hashable]) -> list[bool]:
    [(commonest, _)] = Counter(values).most_common(1)
    return [value == commonest for value in values]
