"""One run, from a file of rows to a file of replies."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from itertools import islice
from pathlib import Path

from engine.batch.items import read_items, require_a_request
from engine.batch.output import Sources, Tally, open_output
from engine.batch.replies import origin_of, reply_lines
from engine.digest import digest
from engine.errors import EngineError, SettingError
from engine.evaluation.progress import with_progress
from engine.evaluation.rows import Questions
from engine.harness.decider import Decider
from engine.schema import wording_hash


def run_batch(
    source: Path,
    out: Path,
    questions: Questions | None,
    opened: Callable[[], AbstractContextManager[Decider]],
    concurrency: int,
) -> Tally:
    """Counts all of `out`, with earlier runs' lines. The files are checked before the decider is opened."""
    if source.exists() and not source.is_file():
        raise SettingError(f"{source} is not a regular file, and a run reads its input more than once")
    wordings = questions and digest({name: wording_hash(question) for name, question in questions.items()})
    sources = Sources(input=_sha256(source), questions=wordings or None)
    require_a_request(source, read_items(source, questions))
    with open_output(out, sources) as output:
        total, tally = output.recall(read_items(source, questions)), output.tally
        with opened() as decider:
            output.begin(origin := origin_of(decider))
            if done := tally.rows:
                print(f"Resuming: {done:,} of {total:,} rows are done.", file=sys.stderr)
            left = islice(read_items(source, questions), done, total)
            try:
                with closing(reply_lines(decider, left, origin, concurrency)) as lines:
                    for line in with_progress(lines, done, total):
                        output.add(line)
            except EngineError as error:
                raise EngineError(
                    f"{error}\nStopped after {tally.rows:,} of {total:,} rows. The same command resumes."
                ) from error
    if _sha256(source) != sources.input:
        raise SettingError(f"{source} changed during the run, so {out} may not match it")
    return tally


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
