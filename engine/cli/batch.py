"""forkscore batch: answer every row of a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from engine.cli import cluster, options
from engine.cli.text import printable

if TYPE_CHECKING:
    from engine.batch.replies import Line, Origin
    from engine.batch.run import Rows


@options.with_loading
def batch(
    file: Annotated[Path, Argument(metavar="IN", help="JSON Lines requests, or CSV, TSV or Parquet rows.")],
    out: Annotated[Path, Option("--out", metavar="OUT", help="The JSON Lines file to write, or to resume.")],
    questions: Annotated[
        Path | None, Option(metavar="FILE", help="The questions, as JSON, for rows that have none.")
    ] = None,
    concurrency: Annotated[
        int, Option(min=1, max=100, metavar="N", help="Requests at once to a server.")
    ] = 8,
    ray: cluster.Ray = None,
    replicas: cluster.Replicas = None,
    tune: options.Tune = True,
    model: options.Model = None,
    url: options.Url = None,
    *,
    loading: options.Loading,
) -> None:
    """Answer every row of a file, in order. Run it again to resume."""
    from engine.batch.run import run_batch, run_with
    from engine.evaluation.rows import read_questions
    from engine.harness.spec import local_model

    cluster.check(ray, replicas)
    spec, asked = options.spec_of(model, url), None if questions is None else read_questions(questions)
    if ray is None:
        tally = run_batch(file, out, asked, partial(loading.open, spec, tune=tune), concurrency)
    else:
        load = loading.given() | {"model": local_model(spec, "--ray"), "tune": tune}
        tally = run_with(file, out, asked, partial(_on_ray, ray, replicas, load))
    summary = f"{out}: {tally.rows - tally.errors:,} answered, {tally.errors:,} failed."
    print(printable(summary + ' See the lines with "error".' * bool(tally.errors)), file=sys.stderr)


@contextmanager
def _on_ray(
    address: str, replicas: int | None, load: dict[str, Any], rows: "Rows"
) -> Iterator[tuple["Origin", Iterator["Line"]]]:
    from engine.batch.ray import on_ray

    with cluster.on_cluster(address, replicas, load) as (share, load), on_ray(load, share, rows) as replies:
        yield replies
