"""Labelled answers as arrays. Each array is made once, however many metrics and resamples read it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from scipy.sparse import csc_array

from engine.evaluation.cases import Scored

KEYS_AT_ONCE = 100_000


def labelled(rows: Iterable[Scored]) -> list[Scored]:
    return [row for row in rows if row.gold is not None]


def by_question(rows: Iterable[Scored]) -> dict[tuple[str, str], list[int]]:
    """Positions by id and type. The wording may vary, as when each case has a question of its own."""
    groups = defaultdict(list)
    for at, row in enumerate(rows):
        groups[row.question, row.type].append(at)
    return dict(groups)


class Labelled(tuple[Scored, ...]):
    """The rows that have a label. Each array has one value for each of them."""

    @classmethod
    def of(cls, rows: Iterable[Scored]) -> Self:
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
        return self.predicted == self.gold

    @cached_property
    def gold_probability(self) -> np.ndarray:
        return np.array([row.probabilities[row.gold or 0] for row in self], float)

    @cached_property
    def squared_error(self) -> np.ndarray:
        """Summed over the options."""
        errors = self.probabilities()
        errors[self.starts + self.gold] -= 1
        return np.add.reduceat(np.square(errors), self.starts)

    @cached_property
    def majority_hits(self) -> np.ndarray:
        """`hits` of always giving a question's commonest label: by name or, if better, by position."""
        result = np.zeros(len(self), bool)
        for members in by_question(self).values():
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
        """Those of every row, end to end. The array is the caller's to change."""
        return np.fromiter(chain.from_iterable(row.probabilities for row in self), float, self.sizes.sum())

    @cached_property
    def options(self) -> "Options":
        return Options(self)


class Totals:
    """Sums over groups: `groups[i]` gets the value at `members[i]`. By default, the value at `i`."""

    def __init__(self, groups: np.ndarray, count: int, members: np.ndarray | None = None, size: int = 0):
        """`count` is the number of groups, and `size` that of the values if `members` is given."""
        if members is None:
            members, size = np.arange(len(groups)), len(groups)
        self._matrix = csc_array((np.ones(len(groups)), (groups, members)), (count, size))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """From [..., size] to [..., count]."""
        return np.ascontiguousarray((self._matrix @ values.T).T)


class Options:
    """Each option against the rest, over the rows that offer it, for all options of all questions at once.

    An option is known by its question and its name. All nouls are one question, whose one option is yes.
    The methods take how often each row counts, [..., rows], and give [..., options].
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
        self.rows_by_question = Totals(np.array(asked, int), len(questions))
        self.by_question = Totals(np.array([question for question, _ in options], int), len(questions))

        option, count = np.fromiter(chain.from_iterable(offered), np.int32), len(options)
        gold, chosen = option[rows.starts + rows.gold], option[rows.starts + rows.predicted]
        self.right, self.chosen, self.right_and_chosen = (
            Totals(numbers[members], count, np.flatnonzero(members), len(rows))
            for numbers, members in [
                (gold, gold >= 0),
                (chosen, chosen >= 0),
                (gold, rows.hits & (gold >= 0)),
            ]
        )
        self._rank(rows, option, gold, count)

    def _rank(self, rows: Labelled, option: np.ndarray, gold: np.ndarray, count: int) -> None:
        """Sort once, so that a resample needs only sums.

        An option's marks are its distinct probabilities in the rows where it is right, then infinity. Each
        other row lies just under one mark, or level with it. A key is complex, to sort by option first.
        """
        positives = np.flatnonzero(gold >= 0)
        own, ends = (gold + 1j * rows.gold_probability)[positives], np.arange(count) + complex(0, np.inf)
        marks = np.unique(np.concatenate([own, ends]))
        self._ends = marks.searchsorted(ends)
        self._positives = Totals(marks.searchsorted(own), len(marks), positives, len(rows))
        self._by_option = Totals(marks.real.astype(int), count)

        others = option >= 0
        others[rows.starts + rows.gold] = False
        places = _places(marks, option[others], rows.probabilities()[others])
        members = np.arange(len(rows), dtype=np.int32).repeat(rows.sizes)[others]
        self._negatives = Totals(places, 2 * len(marks), members, len(rows))

    def pairs(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a row where the option is right and one where it is not: those ranked rightly, and all.

        A tie counts as half.
        """
        under, level = np.split(self._negatives(counts), 2, -1)
        passed = (under + level).cumsum(-1)  # runs on through the earlier options
        negatives = np.diff(passed[..., self._ends], prepend=0)
        earlier, positives = passed[..., self._ends] - negatives, self.right(counts)
        beaten = self._by_option(self._positives(counts) * (passed - level / 2))
        return beaten - positives * earlier, positives * negatives


def _places(marks: np.ndarray, options: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The mark that each lies just under. For one that is level with its mark, that plus `len(marks)`."""
    places = np.empty(len(options), np.int32)
    for start in range(0, len(places), KEYS_AT_ONCE):
        block = slice(start, start + KEYS_AT_ONCE)
        found = marks.searchsorted(keys := options[block] + 1j * probabilities[block])
        places[block] = found + len(marks) * (marks[found] == keys)
    return places


def _is_commonest(values: Sequence[Hashable]) -> list[bool]:
    [(commonest, _)] = Counter(values).most_common(1)
    return [value == commonest for value in values]
