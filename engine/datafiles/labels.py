"""From a label, as a file spells it, to the index of its option. An ambiguous label is refused."""

import json
import re

from engine.datafiles.levels import own_numbers
from engine.datafiles.table import folded, listed
from engine.errors import SettingError
from engine.schema import MAX_QUOTED_CHARS, Question, Score, option_keys

_SIDES = {"yes": 0, "y": 0, "true": 0, "t": 0, "no": 1, "n": 1, "false": 1, "f": 1}
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,9})(?:[.,]0)?", re.ASCII)  # data frames write 1 as 1.0
_EXPLICIT_LEVEL = re.compile(r"(index|level): ?([+-]?\d{1,9})", re.ASCII)


def json_label(question: Question, value: object) -> int:
    """The index for a JSON value: an option's name, a boolean, or an index from 0."""
    keys = option_keys(question)
    sides = [_SIDES.get(key.casefold()) for key in keys]
    index = None
    if isinstance(value, bool):
        index = sides.index(int(not value)) if sides.count(int(not value)) == 1 else None
    elif isinstance(value, int | float) and question.type == "score":
        index = _level(question, value)
    elif isinstance(value, int | float) and value in range(len(keys)):
        if value in (0, 1) and {0, 1} <= set(sides):  # a table's 1 is yes, while index 1 is usually no
            raise SettingError(f"{value} could mean yes or no; write true or false")
        index = int(value)
        if str(index) in keys and keys[index] != str(index):
            raise SettingError(f'{index} could be an index or a name; write the name in quotes, as "{index}"')
    elif isinstance(value, str):
        if question.type == "score" and (found := _WHOLE_NUMBER.fullmatch(value.strip())):
            index = _level(question, int(found[1]))
        else:
            index = _named(question, value)
    if index is None:
        raise _unknown(question, value)
    return index


def cell_label(question: Question, cell: str) -> int:
    """The index for a cell: an option's name, a noul's 1 (yes) or 0 (no), or a score's index from 0."""
    index = _named(question, cell)
    if index is None and (found := _WHOLE_NUMBER.fullmatch(cell)):
        number = int(found[1])
        if question.type == "noul":
            index = {1: 0, 0: 1}.get(number)
        elif question.type == "choice" or own_numbers(question.criteria):
            index = _named(question, str(number))
        elif number in range(len(question.criteria)):
            index = number
    if index is None:
        raise _unknown(question, cell)
    return index


def is_label(question: Question, cell: str) -> bool:
    """Whether `cell_label` accepts the cell."""
    try:
        cell_label(question, cell)
    except SettingError:
        return False
    return True


def _level(question: Score, number: float) -> int | None:
    """The index for a bare number, which may be an index or a level's own number."""
    numbers = own_numbers(question.criteria) or []
    index = int(number) if number in range(len(question.criteria)) else None
    own = _with_number(question, number)
    if index is not None and number in numbers and index != own:
        raise SettingError(
            f"{index} could be an index or a level's own number; write 'level:{index}' for the level "
            f"called {index}, or 'index:{index}' to count from 0"
        )
    return own if index is None else index


def _with_number(question: Score, number: float) -> int | None:
    numbers = own_numbers(question.criteria) or []
    return numbers.index(int(number)) if numbers.count(number) == 1 else None  # type: ignore[arg-type]


def option_names(question: Question) -> list[str]:
    """As `option_keys`, but a score's levels by their text."""
    if question.type == "score":
        return [level if isinstance(level, str) else json.dumps(level) for level in question.criteria]
    return option_keys(question)


def _named(question: Question, text: str) -> int | None:
    wanted = folded(text)
    if question.type == "noul":
        return _SIDES.get(wanted)
    names = option_names(question)
    if text in names:
        return names.index(text)
    if question.type == "score" and (found := _EXPLICIT_LEVEL.fullmatch(wanted)):
        if found[1] == "level":
            return _with_number(question, int(found[2]))
        return int(found[2]) if int(found[2]) in range(len(names)) else None
    alike = [at for at, name in enumerate(names) if folded(name) == wanted]
    return alike[0] if len(alike) == 1 else None


def _unknown(question: Question, value: object) -> SettingError:
    names = option_names(question)
    allowed = listed(names)
    if question.type == "score" and not own_numbers(question.criteria):
        allowed += f", or a level from 0 to {len(names) - 1}"
    return SettingError(f"{repr(value)[:MAX_QUOTED_CHARS]} is not one of {allowed}")
