"""Which columns of a table hold the state, the id and the labels. An ambiguous table is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from engine.datafiles.labels import is_label
from engine.datafiles.table import HeaderHints, cell_text, column_key, listed, take_column
from engine.errors import SettingError
from engine.schema import Question

FIELD_PREFIX = "state."
STATUS_CHARS = 30  # the longest average cell that could be a status, such as "Waiting for customer"

_ADVICE = "Name the column that the model should read with --state-column"

Questions = Mapping[str, Question]
Sample = Sequence[Sequence[Any]]  # the first rows


@dataclass(frozen=True)
class Reading:
    """The user's options for reading a file. In JSON Lines, a column is a key of each line's object."""

    state_columns: tuple[str, ...] = ()  # several make an object
    id_column: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if len(set(self.state_columns)) < len(self.state_columns):
            raise SettingError("--state-column names one column twice")


@dataclass(frozen=True)
class Columns:
    """The position of each column in use. Others never reach the model: they could give away the answer."""

    header: list[str]
    state: int | dict[str, int]
    id: int | None
    labels: dict[str, int]  # by question id

    @property
    def state_positions(self) -> list[int]:
        return [self.state] if isinstance(self.state, int) else list(self.state.values())

    def unused(self, *, labelled: bool) -> list[int]:
        used = {*self.state_positions, self.id, *(self.labels.values() if labelled else ())}
        return [at for at, name in enumerate(self.header) if name and at not in used]

    def describe(self, questions: Questions, *, labelled: bool) -> str:
        """A sentence for the user that says what each column is used for."""
        parts = {
            "state from": [self.header[at] for at in self.state_positions],
            "id from": [] if self.id is None else [self.header[self.id]],
            "labels from": [self.header[at] for at in self.labels.values() if labelled],
            "no column of labels for": [name for name in questions if labelled and name not in self.labels],
            "not used:": [self.header[at] for at in self.unused(labelled=labelled)],
        }
        return "; ".join(f"{role} {listed(names)}" for role, names in parts.items() if names)


def header_hints(questions: Questions, reading: Reading) -> HeaderHints:
    """A header is recognised by the state's column, the id's and those named after questions."""
    others = {column_key(name) for name in (reading.id_column or "id", *questions)}

    def weight(cell: str) -> int:
        return 2 if column_key(cell) == "state" or _is_field(cell) else int(column_key(cell) in others)

    return HeaderHints(reading.state_columns, weight, f"{_ADVICE}, and add a header if there is none")


def choose_columns(
    header: list[str], sample: Sample, questions: Questions, reading: Reading, *, labelled: bool
) -> Columns:
    """Give each column its role, by the user's options, then by its name, then by what `sample` holds."""
    free = {at: name for at, name in enumerate(header) if name}

    def require(option: str, name: str) -> int:
        if (at := take_column(free, name)) is None:
            raise SettingError(f"there is no column {name!r} for {option}; the columns are {listed(header)}")
        return at

    named = [require("--state-column", name) for name in reading.state_columns]
    identity = None
    if reading.id_column is not None:  # the id may be one of the state's columns
        identity = take_column({at: header[at] for at in named}, reading.id_column)
        identity = require("--id-column", reading.id_column) if identity is None else identity
    plain = None if named else take_column(free, "state")
    labels = {name: at for name in questions if (at := take_column(free, name)) is not None}
    if identity is None:
        identity = take_column(free | {at: header[at] for at in named}, "id")
        free = {at: name for at, name in free.items() if at != identity}

    state: int | dict[str, int]
    if named:
        state = named[0] if len(named) == 1 else _fields({at: header[at] for at in named})
    elif fields := {at: name for at, name in free.items() if _is_field(name)}:
        if plain is not None:
            raise SettingError(f"there is a 'state' column, and also 'state.NAME' columns. {_ADVICE}")
        state = _fields(fields)
    else:
        # A column named after a question may hold the state instead of labels. One cell that is no label
        # raises that doubt, unless bad labels will be reported anyway or there is a 'state' column.
        least = 0.5 if labelled or plain is not None else 1
        texts = [at for name, at in labels.items() if _label_share(questions[name], sample, at) < least]
        if plain is not None:  # a column of answers, under whatever name, is not the state
            free = {at: name for at, name in free.items() if not _holds_labels(questions, sample, at)}
        state = _only_state(header, sample, plain, list(free), texts)
    columns = Columns(header, state, identity, labels)
    if labelled:
        _refuse_misspelt_labels(columns, sample, questions)
    return columns


def _refuse_misspelt_labels(columns: Columns, sample: Sample, questions: Questions) -> None:
    """Raise if an unused column holds a question's labels, under nearly the question's name."""
    unused = {column_key(columns.header[at]): at for at in columns.unused(labelled=True)}
    for name, question in questions.items():
        if name in columns.labels:
            continue
        for key in get_close_matches(column_key(name), unused, cutoff=0.75):
            if _filled(sample, at := unused[key]) and _label_share(question, sample, at) == 1:
                raise SettingError(
                    f"the column {columns.header[at]!r} seems to hold the labels of the question {name!r}. "
                    f"Rename it to {name!r}, or remove it"
                )


def _only_state(
    header: list[str], sample: Sample, plain: int | None, free: list[int], texts: list[int]
) -> int:
    """The one column that can hold the state. Raises SettingError if there are several, or none.

    `plain` is the column named 'state'. `texts` are named after a question, but do not hold its labels.
    """
    if plain is None:
        # A column with no letters in it may be a ticket number, beside a text that was not exported.
        if len(free) == 1 and not texts and (_has_letters(sample, free[0]) or not _filled(sample, free[0])):
            return free[0]
        candidates = sorted(free + texts)
        candidates = candidates if len(candidates) > 1 else list(range(len(header)))
    else:
        rivals = [at for at in free + texts if _has_letters(sample, at)]
        if not (rivals and _could_be_status(_filled(sample, plain))):
            return plain
        candidates = sorted([plain, *rivals])
    names = listed([header[at] for at in candidates])
    misnamed = listed([header[at] for at in texts])
    note = f" ({misnamed} has a question's name, but not its labels)" if texts else ""
    raise SettingError(f"cannot tell which column of {names} holds the state{note}. {_ADVICE}")


def _fields(names: dict[int, str]) -> dict[str, int]:
    fields = {name[len(FIELD_PREFIX) :] if _is_field(name) else name: at for at, name in names.items()}
    if len(fields) < len(names):
        raise SettingError("two columns of the state have the same name")
    return fields


def _is_field(name: str) -> bool:
    return name.lower().startswith(FIELD_PREFIX)


def _filled(sample: Sample, at: int) -> list[str]:
    return [text for cells in sample if (text := cell_text(cells[at]))]


def _could_be_status(cells: list[str]) -> bool:
    """In an export from a tracker or an address book, "State" is a status or a region: short, or repeated."""
    return sum(map(len, cells)) <= STATUS_CHARS * len(cells) or 2 * len(set(cells)) <= len(cells)


def _has_letters(sample: Sample, at: int) -> bool:
    return any(any(map(str.isalpha, text[:1000])) for text in _filled(sample, at))


def _holds_labels(questions: Questions, sample: Sample, at: int) -> bool:
    return any(_label_share(question, sample, at) == 1 for question in questions.values())


def _label_share(question: Question, sample: Sample, at: int) -> float:
    cells = _filled(sample, at)
    return sum(is_label(question, cell) for cell in cells) / len(cells) if cells else 1
