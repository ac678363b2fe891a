"""Requests from a JSON Lines, CSV, TSV or Parquet file, one row at a time. The file is never held whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from engine.datafiles.columns import Columns, Questions, Reading, choose_columns, header_hints
from engine.datafiles.delimited import read_delimited
from engine.datafiles.jsonlines import read_objects
from engine.datafiles.table import TEXT_SUFFIXES, HeaderHints, RawRow, TableFile, cell_text, is_table, listed
from engine.datafiles.text import read_whole
from engine.errors import RequestError, SettingError
from engine.schema import Request, parse_request
from engine.schema.decode import decode_json

SAMPLE_ROWS = 100  # the columns are chosen by looking at this many rows
DEFAULT_READING = Reading()


@dataclass(frozen=True)
class Row:
    """One row of a file, as a request."""

    line: int  # where it starts, from 1; in Parquet, the row's number
    id: Any  # as the row has it, or None
    request: Request | RequestError  # the error says why this row alone cannot be used
    cells: Any  # a table's cells, or the line's object


@dataclass(frozen=True)
class Rows:
    """A file's rows, to iterate once. A bad row is yielded with its error; a spoilt file raises."""

    rows: Iterator[Row]
    columns: Columns | None  # None in JSON Lines
    description: str | None  # which columns are used; None for plain requests, which have no columns

    def __iter__(self) -> Iterator[Row]:
        return self.rows


def read_questions(path: Path) -> Questions:
    """The questions of a JSON file that holds either questions by id or a whole request."""
    try:
        questions = decode_json(read_whole(path))
        inner = questions.get("questions") if isinstance(questions, dict) else None
        if isinstance(inner, dict) and not isinstance(inner.get("type"), str):
            questions = inner
        return parse_request({"state": "", "questions": questions}).questions
    except RequestError as error:
        raise SettingError(f"{path}: {str(error).removeprefix('request: ')}") from None


def read_rows(
    path: Path,
    questions: Questions | None = None,
    reading: Reading = DEFAULT_READING,
    *,
    labelled: bool = False,
) -> Rows:
    """Open a file of requests. `questions` is asked of every row, and a table needs it.

    `labelled` says that the caller will use the label columns.
    """
    if not is_table(path):
        rows = (_json_row(raw, questions, reading) for raw in read_objects(path, reading.encoding))
        state, identity = listed(reading.state_columns or ["state"]), reading.id_column or "id"
        keys = f"state from {state}; id from {identity!r}"
        return Rows(rows, None, f"{path}: {keys}." if reading.state_columns or reading.id_column else None)
    if questions is None:
        raise SettingError(f"{path} is a table, so it needs a questions file: add --questions FILE")
    table = read_table(path, reading.encoding, header_hints(questions, reading))
    first = list(islice(table.rows, SAMPLE_ROWS))
    sample = [raw.cells for raw in first if not raw.fault]
    try:
        columns = choose_columns(table.header, sample, questions, reading, labelled=labelled)
    except SettingError as error:
        raise SettingError(f"{table.where}: {error}") from None
    rows = (_table_row(raw, columns, questions) for raw in chain(first, table.rows))
    return Rows(rows, columns, f"{table.where}: {columns.describe(questions, labelled=labelled)}.")


def read_table(path: Path, encoding: str | None, hints: HeaderHints) -> TableFile:
    """Open a CSV, TSV or Parquet file, by its suffix."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        return read_delimited(path, encoding, hints)
    if encoding is not None:
        raise SettingError(f"{path} is Parquet, which takes no --encoding")
    if find_spec("pyarrow") is None:
        raise SettingError("a Parquet file needs an extra: pip install 'forkscore[parquet]'")
    from engine.datafiles.parquet import read_parquet

    return read_parquet(path)


def _json_row(raw: RawRow[dict[str, Any]], questions: Questions | None, reading: Reading) -> Row:
    fields, names, fault = raw.cells, reading.state_columns, raw.fault
    if not fault and questions is not None and "questions" in fields:
        fault = "this line has its own questions, so leave out the questions file"
    if not fault and (missing := [key for key in (*names, reading.id_column) if key and key not in fields]):
        fault = f"this line has no {listed(missing)}"
    request = fields if questions is None else fields | {"questions": questions}
    if names and not fault:
        request = request | {"state": fields[names[0]] if len(names) == 1 else {n: fields[n] for n in names}}
    return Row(raw.line, fields.get(reading.id_column or "id"), _request(request, fault), fields)


def _table_row(raw: RawRow[Sequence[Any]], columns: Columns, questions: Questions) -> Row:
    cells, fault = raw.cells, raw.fault
    values = [cells[at] for at in columns.state_positions]
    if not any(map(cell_text, values)):
        fault = fault or "the state is empty"
    try:
        values = [value if isinstance(value, str) else to_jsonable_python(value) for value in values]
    except ValueError as error:  # Parquet's bytes that are not text
        fault = str(error)
    state = values[0] if isinstance(columns.state, int) else dict(zip(columns.state, values, strict=True))
    identity = None if columns.id is None else cells[columns.id]
    return Row(raw.line, identity, _request({"state": state, "questions": questions}, fault), cells)


def _request(fields: dict[str, Any], fault: str | None) -> Request | RequestError:
    try:
        return RequestError(fault) if fault else parse_request(fields)
    except RequestError as error:
        return RequestError(str(error))
