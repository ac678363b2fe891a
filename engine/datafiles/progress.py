"""Progress on stderr: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LINE_EVERY = 30  # seconds

_T = TypeVar("_T")


def with_progress(items: Iterable[_T], done: int, total: int) -> Iterator[_T]:
    """`done` of the `total` requests were answered before the first item."""
    if sys.stderr.isatty():
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("requests"), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total, completed=done)
            for item in items:
                yield item
                bar.advance(task)
        return
    shown = time.monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        if time.monotonic() - shown >= LINE_EVERY:
            print(f"{count:,} of {total:,} requests answered", file=sys.stderr)
            shown = time.monotonic()
