"""One run, from a file of rows to a file of replies."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

from engine.batch.items import Input, sha256_of
from engine.batch.output import Output, RowCounts, RowIndex, record_path
from engine.batch.replies import Line, Origin, origin_of, reply_lines
from engine.batch.table import AnswerTable, replies_path
from engine.datafiles.output import Inputs, check_output
from engine.datafiles.progress import with_progress
from engine.datafiles.rows import Row, Rows
from engine.deciders.decider import Decider
from engine.errors import EngineError, SettingError

RowReader = Callable[[], Iterator[Row]]  # reads the rows still to answer; it can be pickled
Replies = tuple[Origin, Iterator[Line]]
Replier = Callable[[RowReader], AbstractContextManager[Replies]]


def one_decider(opened: Callable[[], AbstractContextManager[Decider]], concurrency: int) -> Replier:
    """A replier that opens one decider in this process."""

    @contextmanager
    def replier(rows: RowReader) -> Iterator[Replies]:
        with opened() as decider:
            origin = origin_of(decider)
            with closing(reply_lines(decider, rows(), origin, concurrency)) as lines:
                yield origin, lines

    return replier


def run_batch(
    source: Input,
    out: Path,
    replier: Replier,
    *,
    inputs: Inputs = (),
    tell: Callable[[str], None] | None = None,
) -> RowCounts:
    """Answer the rows that `out` has no answer for, and count all of its rows, earlier runs' included.

    replier: opened only after the files have been checked.
    inputs: other files that the command reads, which no output may replace.
    tell: is given a sentence that says which columns are used.
    """
    if source.path.exists() and not source.path.is_file():
        raise SettingError(f"{source.path} is not a regular file, and a run reads its input more than once")
    replies, inputs = replies_path(out), [source.path, *inputs]
    for path in replies, record_path(replies):  # what they hold is checked under the lock
        check_output(path, replaces=lambda _: True, inputs=inputs)
    sources, rows = source.sources(), source.rows()
    if tell and rows.description:
        tell(rows.description)
    table = None if replies == out else AnswerTable(out, rows.columns, inputs)
    with Output(replies, _index(source.path, rows, table), sources) as output:
        waiting = output.recall()
        if table:
            table.check(output)
        _answer(source, waiting, replier, output)
        if sha256_of(source.path) != sources.input:
            raise SettingError(f"{source.path} changed during the run, so {replies} may not match it")
        output.finish()
        if table:
            table.write(source, output)
    return output.counts


def _index(path: Path, rows: Rows, table: AnswerTable | None) -> RowIndex:
    """Reads the whole file, so that one which has to be refused costs no answers."""
    index, first = RowIndex(), None
    for row in rows:
        first = first or row
        index.add(row)
        if table:
            table.add(row)
    if first and not any(index.usable):
        raise SettingError(f"{path} has no usable row. Line {first.line}: {first.request}")
    return index


def _answer(source: Input, waiting: bytes, replier: Replier, output: Output) -> None:
    counts, total = output.counts, len(waiting)
    with replier(partial(_rows, replace(source, path=source.path.absolute()), waiting)) as (origin, lines):
        output.begin(origin)
        if counts.rows:
            print(f"Resuming: {counts.rows:,} of {total:,} rows are done.", file=sys.stderr)
        try:
            for line in with_progress(lines, counts.rows, total):
                output.add(line)
            if counts.rows < total:
                raise EngineError("the replies ended early")
        except EngineError as error:
            raise EngineError(
                f"{error}\nStopped after {counts.rows:,} of {total:,} rows. The same command resumes."
            ) from error


def _rows(source: Input, waiting: bytes) -> Iterator[Row]:
    return compress(source.rows(), waiting)
