"""Attaching to receipts what the right answer turned out to be, and counting what each gate did."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from engine.datafiles.labels import cell_label, json_label
from engine.datafiles.log import File
from engine.errors import SettingError
from engine.receipts.log import LABEL, append
from engine.receipts.records import LoggedAnswer, read_decisions
from engine.schema import MAX_QUOTED_CHARS, Question, parse_request


class _LabelSpace(NamedTuple):
    """The parts of a question that are needed to read a label for it."""

    type: str
    options: tuple[str, ...]
    levels: tuple[str, ...]  # of a score


_Asked = dict[str, tuple[_LabelSpace, str | None]]  # by question id, with the question's present label


class Outcome(NamedTuple):
    """The right answer to one question of one receipt."""

    receipt: str
    label: object  # an option's name; also a boolean for a noul, or a level's number for a score
    question: str | None = None  # needed if the receipt has several
    where: str = ""  # the prefix of an error message, such as a file and a line


def add_labels(path: File, outcomes: Iterable[tuple]) -> int:
    """Append labels given as (receipt id, label) or (receipt id, label, question id), or none if one is bad.

    Returns how many were new or changed. It reads the whole file, so pass many at once.
    """
    given = [Outcome(*outcome) for outcome in outcomes]
    asked: dict[str, _Asked] = {outcome.receipt: {} for outcome in given}
    spaces: dict[_LabelSpace, _LabelSpace] = {}  # interned, to save memory
    for decision in read_decisions(path):
        if decision.id in asked:
            for name, answer in decision.answers.items():
                space = _label_space(answer, (decision.questions or {}).get(name))
                asked[decision.id][name] = spaces.setdefault(space, space), answer.label
    labels: dict[tuple[str, str], str] = {}
    for outcome in given:
        try:
            name, label = _resolved(outcome, asked[outcome.receipt])
            if labels.setdefault((outcome.receipt, name), label) != label:
                raise SettingError(f"receipt {outcome.receipt} is given two different labels for {name!r}")
        except SettingError as error:
            raise SettingError(f"{outcome.where}{error}") from None
    changes = [
        {"receipt": receipt, "question": name, "label": label}
        for (receipt, name), label in labels.items()
        if asked[receipt][name][1] != label
    ]
    append(path, LABEL, changes)
    return len(changes)


def _resolved(outcome: Outcome, asked: _Asked) -> tuple[str, str]:
    if not asked:
        raise SettingError(f"no receipt with a question has the id {outcome.receipt!r:.{MAX_QUOTED_CHARS}}")
    name = outcome.question or (next(iter(asked)) if len(asked) == 1 else None)
    if name is None or name not in asked:
        raise SettingError(f"name one of this receipt's questions: {', '.join(asked):.{MAX_QUOTED_CHARS}}")
    space, label = asked[name][0], outcome.label
    # A level's number is read as in JSON, which refuses one that could mean two levels.
    if isinstance(label, str) and space.type != "score":
        return name, space.options[cell_label(_question(space), label)]
    return name, space.options[json_label(_question(space), label)]


def _label_space(answer: LoggedAnswer, wording: dict | None) -> _LabelSpace:
    """If the receipt did not keep the wording, a score's levels are known only by their numbers."""
    levels = []
    if answer.type == "score" and wording:
        levels = [
            level if isinstance(level, str) else json.dumps(level) for level in wording.get("criteria") or []
        ]
    elif answer.numbers:
        levels = [f"index:{at}" if own is None else str(own) for at, own in enumerate(answer.numbers)]
    return _LabelSpace(answer.type, tuple(answer.options), tuple(levels or answer.options))


@lru_cache
def _question(space: _LabelSpace) -> Question:
    criteria = {"noul": None, "choice": dict.fromkeys(space.options), "score": space.levels}[space.type]
    wording = {"type": space.type, "instructions": "", "criteria": criteria}
    return parse_request({"state": "", "questions": {"question": wording}}).questions["question"]


@dataclass
class GateCounts:
    """Counts of receipts. `actions` leaves out those taken after an error."""

    decisions: int = 0
    acted: int = 0
    abstained: int = 0
    errors: int = 0
    labelled: int = 0
    actions: Counter[str] = field(default_factory=Counter)


def tally(path: File) -> dict[str | None, GateCounts]:
    """Count receipts by gate. Decisions that passed through no gate are under None."""
    tallies: dict[str | None, GateCounts] = defaultdict(GateCounts)
    for _, group in groupby(read_decisions(path), lambda decision: (decision.line, decision.id)):
        parts = list(group)  # several for a cascade
        decision, counts = parts[0], tallies[parts[0].gate]
        counts.decisions += 1
        counts.labelled += any(answer.label is not None for part in parts for answer in part.answers.values())
        counts.errors += decision.error is not None
        counts.abstained += decision.branch == "abstain"
        if decision.branch == "act":
            counts.acted += 1
            counts.actions[str(decision.action)] += 1
    return dict(tallies)
