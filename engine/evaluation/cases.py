"""Labelled cases and answers to them, read from case files or receipts."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import Field

from engine.datafiles.columns import Columns, Reading
from engine.datafiles.labels import cell_label, json_label
from engine.datafiles.rows import DEFAULT_READING, Row, read_questions, read_rows
from engine.datafiles.table import cell_text, is_table
from engine.datafiles.text import BadRow
from engine.digest import digest
from engine.errors import RequestError, SettingError
from engine.evaluation.wordings import Wordings
from engine.receipts.log import LABEL, RECEIPT
from engine.receipts.records import Decision, is_receipts, read_decisions
from engine.schema import (
    MAX_REPORTED_ERRORS,
    Request,
    Response,
    Setup,
    parse_request,
    probabilities_of,
    validate,
)

_NUMBER = int | float


@dataclass(frozen=True, slots=True)
class Scored:
    """One answered question. `probabilities` and `gold` follow the order of `options`."""

    case: str  # its id
    state_hash: str
    question: str  # its id
    wording: str  # the question's `wording_hash`
    type: str
    options: list[str]
    probabilities: list[float]
    gold: int | None  # the index of the label, if there is one
    calibrated: bool = False

    @property
    def top(self) -> float:
        """The highest probability."""
        return max(self.probabilities)

    @property
    def predicted(self) -> int:
        """The index of the most likely option; the first, in a tie."""
        return self.probabilities.index(self.top)


@dataclass(frozen=True, slots=True)
class Case:
    """One request of a file, with its labels and any answers that were logged with it."""

    line: int
    id: str
    state_hash: str
    request: Request | None  # None for a receipt written without its state
    gold: dict[str, int]  # the label's index, for each question that has one
    logged: "Answered | None" = None  # the answers that the file recorded


@dataclass(frozen=True, slots=True)
class Answered:
    """A case with one decider's answers to it."""

    case: Case  # its `logged` may be left out
    rows: list[Scored]
    seconds: float | None  # None unless the request was timed alone
    model: str
    setup: Setup | None
    calibrated: bool
    calibration: str | None = None  # its digest, if the reply gave one


class _LoggedResponse(Response):
    latency_ms: float | None = Field(None, ge=0, allow_inf_nan=False)


def read_cases(
    path: str | Path,
    questions_file: str | Path | None = None,
    reading: Reading = DEFAULT_READING,
    tell: Callable[[str], None] | None = None,
) -> list[Case]:
    """Every case of a JSON Lines, table or receipts file. SettingError names the first bad lines.

    `tell` is given a sentence that says which columns were used.
    """
    path = Path(path)
    cases, faults = [], []
    for line, make_case in _entries(path, questions_file, reading, tell):
        try:
            cases.append(make_case())
        except (SettingError, RequestError) as error:
            faults.append(str(BadRow(path, line, error)))
            if len(faults) == MAX_REPORTED_ERRORS:
                break
    if faults or not cases:
        raise SettingError("\n".join(faults) or f"{path} holds no cases")
    return cases


def holds_receipts(path: Path) -> bool:
    """Whether this is a file of receipts. A pipe can be read only once, so it counts as a case file."""
    return path.is_file() and not is_table(path) and is_receipts(path)


def with_states(cases: Sequence[Case]) -> list[Case]:
    """The cases that hold a state. Raises SettingError if none does, so call it before loading a model."""
    if not (stated := [case for case in cases if case.request]):
        raise SettingError(
            "the receipts hold no state, so no model can be asked again. They store states only on request."
        )
    return stated


def logged_answers(cases: Iterable[Case]) -> list[Answered]:
    """The answers that the file recorded, for the cases that have them."""
    return [case.logged for case in cases if case.logged]


def rows_of(answers: Iterable[Answered]) -> list[Scored]:
    """Every answered question in one list, as the metrics and `fit` take them."""
    return [row for answer in answers for row in answer.rows]


def scored_rows(
    case: Case,
    probabilities: Mapping[str, Mapping[str, float]],
    calibrated: Collection[str],
    wordings: Wordings,
) -> list[Scored]:
    """A row for each question of the case, which must have its request.

    `probabilities` is by question id, then by option key. `calibrated` holds question ids.
    """
    assert case.request is not None
    rows = []
    for name, question in case.request.questions.items():
        _, wording, options = wordings.of(question)
        asked = case.id, case.state_hash, name, wording, question.type
        values = _in_order(name, options, probabilities.get(name, {}))
        rows.append(Scored(*asked, options, values, case.gold.get(name), name in calibrated))
    return rows


def reply_probabilities(reply: Response) -> dict[str, dict[str, float]]:
    """The reply's probabilities by question id, then by option key."""
    return {name: probabilities_of(answer) for name, answer in reply.answers.items()}


def calibrated_questions(reply: Response) -> list[str]:
    """The ids of the questions whose answers were calibrated."""
    return [name for name, answer in reply.answers.items() if answer.x_calibrated]


def _in_order(name: str, options: list[str], probabilities: Mapping[str, float]) -> list[float]:
    if probabilities.keys() != set(options):
        raise SettingError(f"the answer to {name!r} should have one probability for each of its options")
    values = [probabilities[option] for option in options]
    if not all(isinstance(value, _NUMBER) and 0 <= value <= 1 for value in values):
        raise SettingError(f"the answer to {name!r} has a probability outside 0 to 1")
    return values


def _entries(
    path: Path, questions_file: str | Path | None, reading: Reading, tell: Callable[[str], None] | None
) -> Iterator[tuple[int, Callable[[], Case]]]:
    """Each entry's line, and a function that makes its case or raises that one entry's fault."""
    wordings = Wordings()
    if holds_receipts(path):
        if questions_file is not None:
            raise SettingError(f"{path} holds receipts, which need no questions file")
        if reading != DEFAULT_READING:
            raise SettingError(f"{path} holds receipts, which have no columns or encoding to choose")
        for decision in read_decisions(path):
            if decision.state_hash is not None:  # None if the request could not be parsed
                yield decision.line, partial(_case_of_receipt, decision, decision.state_hash, wordings)
        return
    questions = None if questions_file is None else read_questions(Path(questions_file))
    rows = read_rows(path, questions, reading, labelled=True)
    if tell and rows.description:
        tell(rows.description)
    for row in rows:
        if rows.columns is None and (RECEIPT in row.cells or LABEL in row.cells):
            reason = "this is a receipt or its label, which needs a UTF-8 file of its own, and not a pipe"
            raise BadRow(path, row.line, reason)
        yield row.line, partial(_case_of_row, row, rows.columns, wordings)


def _case_of_row(row: Row, columns: Columns | None, wordings: Wordings) -> Case:
    if not isinstance(row.request, Request):
        raise row.request
    fields = row.cells
    if columns:
        fields = {"gold": {name: cell_text(row.cells[at]) or None for name, at in columns.labels.items()}}
    labels = fields.get("gold")
    if not isinstance(labels, dict | None):
        raise SettingError("'gold' should be an object that holds a label for each question id")
    gold = {}
    for name, label in (labels or {}).items():
        if (question := row.request.questions.get(name)) is None:
            raise SettingError(f"there is a label for {name!r}, but no such question")
        try:
            if label is not None:
                gold[name] = cell_label(question, label) if columns else json_label(question, label)
        except SettingError as error:
            raise SettingError(f"label of {name!r}: {error}") from None
    name = f"line {row.line}" if row.id in (None, "") else str(row.id)
    case = Case(row.line, name, digest(row.request.state), wordings.shared(row.request), gold)
    recorded = fields.get("logged") or fields.get("jev_responses")
    if isinstance(recorded, list):  # take the first of several runs, so that the case counts once
        recorded = recorded[0] if recorded else None
    return case if recorded is None else replace(case, logged=_logged(case, recorded, wordings))


def _logged(case: Case, recorded: Any, wordings: Wordings) -> Answered:
    try:
        reply = validate(_LoggedResponse, recorded)
    except RequestError as error:
        raise SettingError(f"the logged answer is not a wire response: {error}") from None
    seconds = None if reply.latency_ms is None else reply.latency_ms / 1000
    rows = scored_rows(case, reply_probabilities(reply), calibrated_questions(reply), wordings)
    return Answered(case, rows, seconds, reply.model, reply.x_setup, reply.x_calibrated, reply.x_calibration)


@lru_cache
def _setup(stored: str) -> Setup:
    return validate(Setup, json.loads(stored))


def _case_of_receipt(decision: Decision, state_hash: str, wordings: Wordings) -> Case:
    request = None
    if decision.state is not None and decision.questions:  # a hook's pattern decides with no question
        # A request that was refused as invalid has a receipt too.
        with suppress(RequestError) if decision.error else nullcontext():
            request = wordings.shared(
                parse_request({"state": decision.state, "questions": decision.questions})
            )
    gold, rows = {}, []
    for name, answer in decision.answers.items():
        if {*map(type, (answer.wording, answer.type, *answer.options))} != {str}:
            raise SettingError(f"the answer to {name!r} has a field of the wrong type")
        name, options = sys.intern(name), wordings.options(answer.options)
        if answer.label is not None:
            if answer.label not in options:
                raise SettingError(f"label of {name!r}: {answer.label!r} is not one of its options")
            gold[name] = options.index(answer.label)
        if answer.probabilities is not None:
            asked = decision.id, state_hash, name, sys.intern(answer.wording), sys.intern(answer.type)
            values = _in_order(name, options, answer.probabilities)
            rows.append(Scored(*asked, options, values, gold.get(name), answer.calibrated))
    setup = _setup(json.dumps(decision.setup)) if decision.setup else None
    model = decision.model or decision.decider
    case = Case(decision.line, decision.id, state_hash, request, gold)
    logged = Answered(case, rows, decision.seconds, model, setup, decision.calibrated, decision.calibration)
    return replace(case, logged=logged) if rows else case
