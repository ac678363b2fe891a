"""Progress on stderr: a bar on a terminal, an occasional line in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

LINE_EVERY = 30  # seconds

_T = TypeVar("_T")

log = logging.getLogger("engine")


@contextmanager
def progress(task: str, steps: int) -> Iterator[Callable[[], None]]:
    """Report a slow part of loading, and yield the function that counts one step of it.

    Without a terminal, the start and the end are logged.
    """
    if _on_terminal():
        with _bar(steps, task=task) as advance:
            yield advance
        return
    log.info("%s...", task)
    started = time.monotonic()
    yield lambda: None
    log.info("%s took %.0f s.", task, time.monotonic() - started)


def with_progress(items: Iterable[_T], done: int, total: int) -> Iterator[_T]:
    """Yield `items`, counting each as an answered request. `done` of the `total` were answered earlier."""
    if _on_terminal():
        with _bar(total, done) as advance:
            for item in items:
                yield item
                advance()
        return
    shown = time.monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        if time.monotonic() - shown >= LINE_EVERY:
            print(f"{count:,} of {total:,} requests answered", file=sys.stderr)
            shown = time.monotonic()


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def _bar(total: int, done: int = 0, task: str | None = None) -> Iterator[Callable[[], None]]:
    """Draw a named task with its elapsed time, or else a count of requests with the time remaining."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    count = BarColumn(), MofNCompleteColumn()
    columns = (task, *count, TimeElapsedColumn()) if task else (*count, "requests", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        row = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(row)
