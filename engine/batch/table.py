"""The replies as a table: the input's columns, and then the answers."""

import hashlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from engine.batch.items import Input, sha256_of
from engine.batch.output import Output, record_path
from engine.batch.replies import OPENING
from engine.datafiles.columns import Columns
from engine.datafiles.labels import option_names
from engine.datafiles.output import Inputs, check_output, write_output
from engine.datafiles.rows import Row
from engine.datafiles.spreadsheet import MAX_COLUMNS, table_bytes
from engine.datafiles.table import TEXT_SUFFIXES, listed
from engine.errors import SettingError
from engine.schema import Question, Request, Response, option_keys, probabilities_of, validate

_LINE, _ERROR = "batch.line", "batch.error"
_OTHER_FORMATS = (".parquet", ".xlsx", ".xls", ".gz")


def replies_path(out: Path) -> Path:
    """Where the lines of replies go: to `out`, or beside it if it is to be a table."""
    if out.suffix.lower() in _OTHER_FORMATS:
        raise SettingError(f"batch writes JSON Lines, .csv or .tsv, not {out.suffix}. Choose another --out")
    if out.suffix.lower() not in TEXT_SUFFIXES:
        return out
    if out.is_file() and record_path(out).exists():
        with out.open("rb") as file:
            if file.read(len(OPENING)) == OPENING:  # version 1 wrote JSON Lines under any name
                return out
    return out.with_name(f"{out.name}.jsonl")


class AnswerTable:
    """The CSV or TSV output. Call `add` for every row and `check` before the run, and `write` after it."""

    def __init__(self, path: Path, columns: Columns | None, inputs: Inputs) -> None:
        self._path, self._columns, self._inputs = path, columns, list(inputs)
        self._keys: dict[str, None] = {}  # the keys of a JSON Lines input, in order
        self._answers: dict[str, dict[str, None]] = {}  # each question's columns
        self._width = len(columns.header) if columns else 0

    def add(self, row: Row) -> None:
        if self._columns is None:
            self._extend(self._keys, [key for key in row.cells if key != "questions"])
        if isinstance(row.request, Request):
            for name, question in row.request.questions.items():
                self._extend(self._answers.setdefault(name, {}), _answer_columns(name, question))

    def check(self, output: Output) -> None:
        own, added = self._header()
        if len(set(added)) < len(added) or set(own) & set(added):
            repeated = [name for name in dict.fromkeys(added) if name in own or added.count(name) > 1]
            raise SettingError(
                f"{self._path} would have {listed(repeated)} twice; rename the column or the question"
            )
        check_output(self._path, replaces=lambda old: self._is_own(old, output), inputs=self._inputs)

    def write(self, source: Input, output: Output) -> None:
        own, added = self._header()
        pairs = zip(source.rows(), output.replies(), strict=True)
        rows = (self._cells(row, reply, added) for row, (_, reply) in pairs)

        def content() -> Iterator[bytes]:
            written = hashlib.sha256()
            for data in table_bytes(self._path, chain([[*own, *added]], rows)):
                written.update(data)
                yield data
            # Both count as this run's until the new one is in place, because a kill may come in between.
            earlier = [sha256_of(self._path)] if self._path.exists() else []
            output.note_tables(sorted({*earlier} & {*output.tables} | {written.hexdigest()}))

        write_output(
            self._path, content(), replaces=lambda old: self._is_own(old, output), inputs=self._inputs
        )

    def _is_own(self, old: Path, output: Output) -> bool:
        if (digest := sha256_of(old)) not in output.tables and output.tables:
            raise SettingError(f"{self._path} was changed after batch wrote it. Move it away, or delete it")
        return digest in output.tables

    def _extend(self, names: dict[str, None], more: list[str]) -> None:
        before = len(names)
        names.update(dict.fromkeys(more))
        self._width += len(names) - before
        if self._width > MAX_COLUMNS - 2:
            raise SettingError(
                f"{self._path} would have over {MAX_COLUMNS:,} columns; write JSON Lines instead"
            )

    def _header(self) -> tuple[list[str], list[str]]:
        """The input's columns, and those that are added."""
        own = self._columns.header if self._columns else list(self._keys)
        return own, [*chain.from_iterable(self._answers.values()), _ERROR, _LINE]

    def _cells(self, row: Row, reply: dict[str, Any], added: list[str]) -> list[object]:
        values: dict[str, object] = {_LINE: row.line}
        if "error" in reply:
            error = reply["error"]
            values[_ERROR] = error.get("message", error) if isinstance(error, dict) else error
        else:
            assert isinstance(row.request, Request)
            values |= _answer_cells(row.request, validate(Response, reply))
        own = row.cells if self._columns else map(row.cells.get, self._keys)
        return [*own, *map(values.get, added)]


def _answer_columns(name: str, question: Question) -> list[str]:
    parts = ["answer", *(f"p.{option}" for option in option_keys(question))]
    if question.type == "score":
        parts.append("score")
    return [f"{name}.{part}" for part in (*parts, "calibrated")]


def _answer_cells(request: Request, reply: Response) -> dict[str, object]:
    cells: dict[str, object] = {}
    for name, question in request.questions.items():
        answer = reply.answers[name]
        probabilities = list(map(probabilities_of(answer).__getitem__, option_keys(question)))
        likeliest = option_names(question)[probabilities.index(max(probabilities))]
        values = [answer.choice if answer.type == "choice" else likeliest, *probabilities]
        if answer.type == "score":
            values.append(answer.score)
        cells.update(zip(_answer_columns(name, question), [*values, answer.x_calibrated], strict=True))
    return cells
