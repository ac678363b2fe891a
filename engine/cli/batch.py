"""forkscore batch: answer every row of a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from engine.cli.inputs import casefile, cluster, options

if TYPE_CHECKING:
    from engine.batch.run import Replies, RowReader

ROWS_FAILED = 3  # the exit status; 1 is for a run that stopped, and 2 for wrong usage


def batch(
    file: Annotated[Path, Argument(metavar="IN", help="JSON Lines requests, or CSV, TSV or Parquet rows.")],
    out: Annotated[
        Path, Option("--out", metavar="OUT", help="JSON Lines, .csv or .tsv to write, or to resume.")
    ],
    *,
    reading: casefile.FileOptions,
    concurrency: Annotated[
        int, Option(min=1, max=100, metavar="N", help="Requests at once to a server.")
    ] = 8,
    ray: cluster.Ray = None,
    replicas: cluster.Replicas = None,
    tune: options.Tune = True,
    model: options.Model = None,
    url: options.Url = None,
    loading: options.Loading,
) -> None:
    """Answer every row of a file, in order. Run it again to resume, or to retry failed rows."""
    from engine.batch.items import Input
    from engine.batch.run import one_decider, run_batch
    from engine.datafiles.rows import read_questions
    from engine.deciders.spec import local_model

    cluster.check(ray, replicas)
    spec = options.spec_of(model, url)
    source = Input(file, read_questions(reading.questions) if reading.questions else None, reading.reading())
    if ray is None:
        replier = one_decider(partial(loading.open, spec, tune=tune), concurrency)
    else:
        load = loading.given() | {"model": local_model(spec, "--ray"), "tune": tune}
        replier = partial(_on_ray, ray, replicas, load)
    inputs = [reading.questions, loading.calibration, loading.template]
    counts = run_batch(source, out, replier, inputs=inputs, tell=casefile.tell)
    summary = f"{out}: {counts.rows - counts.errors:,} answered, {counts.errors:,} failed."
    if counts.errors:
        casefile.tell(f'{summary} See the rows with an "error".')
        raise Exit(ROWS_FAILED)
    casefile.tell(summary)


@contextmanager
def _on_ray(
    address: str, replicas: int | None, load: dict[str, Any], rows: "RowReader"
) -> "Iterator[Replies]":
    from engine.batch.ray import on_ray

    with cluster.on_cluster(address, replicas, load) as (share, load), on_ray(load, share, rows) as replies:
        yield replies
