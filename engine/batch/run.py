"""One run, from a file of rows to a file of replies."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from engine.batch.items import Item, read_items, require_a_request
from engine.batch.output import Sources, Tally, open_output
from engine.batch.replies import Line, Origin, origin_of, reply_lines
from engine.digest import digest
from engine.errors import EngineError, SettingError
from engine.evaluation.progress import with_progress
from engine.evaluation.rows import Questions
from engine.harness.decider import Decider
from engine.schema import wording_hash

Rows = Callable[[], Iterator[Item]]  # reads those still to answer; it can be sent to another process
Replier = Callable[[Rows], AbstractContextManager[tuple[Origin, Iterator[Line]]]]


def run_batch(
    source: Path,
    out: Path,
    questions: Questions | None,
    opened: Callable[[], AbstractContextManager[Decider]],
    concurrency: int,
) -> Tally:
    """`run_with` one decider."""

    @contextmanager
    def replier(rows: Rows) -> Iterator[tuple[Origin, Iterator[Line]]]:
        with opened() as decider:
            origin = origin_of(decider)
            with closing(reply_lines(decider, rows(), origin, concurrency)) as lines:
                yield origin, lines

    return run_with(source, out, questions, replier)


def run_with(source: Path, out: Path, questions: Questions | None, replier: Replier) -> Tally:
    """Counts all of `out`, with earlier runs' lines. The files are checked before `replier` is opened."""
    if source.exists() and not source.is_file():
        raise SettingError(f"{source} is not a regular file, and a run reads its input more than once")
    wordings = questions and digest({name: wording_hash(question) for name, question in questions.items()})
    sources = Sources(input=_sha256(source), questions=wordings or None)
    require_a_request(source, read_items(source, questions))
    with open_output(out, sources) as output:
        total, tally = output.recall(read_items(source, questions)), output.tally
        done = tally.rows
        with replier(partial(_rows, source.absolute(), questions, done, total)) as (origin, lines):
            output.begin(origin)
            if done:
                print(f"Resuming: {done:,} of {total:,} rows are done.", file=sys.stderr)
            try:
                for line in with_progress(lines, done, total):
                    output.add(line)
                if tally.rows < total:
                    raise EngineError("the replies ended early")
            except EngineError as error:
                raise EngineError(
                    f"{error}\nStopped after {tally.rows:,} of {total:,} rows. The same command resumes."
                ) from error
    if _sha256(source) != sources.input:
        raise SettingError(f"{source} changed during the run, so {out} may not match it")
    return tally


def _rows(source: Path, questions: Questions | None, start: int, stop: int) -> Iterator[Item]:
    return islice(read_items(source, questions), start, stop)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
