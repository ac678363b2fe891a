"""Showing how far a slow part of loading has come."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("engine")


@contextmanager
def progress(task: str, steps: int) -> Iterator[Callable[[], None]]:
    """A bar if stderr is a terminal, and otherwise a log line at each end. Yields what counts a step."""
    if sys.stderr is None or not sys.stderr.isatty():
        log.info("%s...", task)
        started = time.monotonic()
        yield lambda: None
        log.info("%s took %.0f s.", task, time.monotonic() - started)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = task, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        row = bar.add_task(task, total=steps)
        yield lambda: bar.advance(row)
