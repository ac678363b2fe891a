"""forkscore batch: answer every row of a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from engine.cli.inputs import casefile, cluster, options

if TYPE_CHECKING:
    from engine.batch.replies import Line, Origin
    from engine.batch.run import Rows

ROWS_FAILED = 3  # the exit status; 1 is for a run that stopped, and 2 for wrong usage


def batch(
    file: Annotated[Path, Argument(metavar="IN", help="JSON Lines requests, or CSV, TSV or Parquet rows.")],
    out: Annotated[
        Path, Option("--out", metavar="OUT", help="JSON Lines, .csv or .tsv to write, or to resume.")
    ],
    questions: casefile.Questions = None,
    state_column: casefile.StateColumn = None,
    id_column: casefile.IdColumn = None,
    encoding: casefile.Encoding = None,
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
    """Answer every row of a file, in order. Run it again to resume, or to retry failed rows."""
    from engine.batch.items import Input
    from engine.batch.run import one_decider, run_batch
    from engine.datafiles.columns import Reading
    from engine.datafiles.rows import read_questions
    from engine.deciders.spec import local_model

    cluster.check(ray, replicas)
    spec, asked = options.spec_of(model, url), None if questions is None else read_questions(questions)
    source = Input(file, asked, Reading(tuple(state_column or ()), id_column, encoding))
    if ray is None:
        replier = one_decider(partial(loading.open, spec, tune=tune), concurrency)
    else:
        load = loading.given() | {"model": local_model(spec, "--ray"), "tune": tune}
        replier = partial(_on_ray, ray, replicas, load)
    inputs = [questions, loading.calibration, loading.template]
    counts = run_batch(source, out, replier, inputs=inputs, tell=casefile.tell)
    summary = f"{out}: {counts.rows - counts.errors:,} answered, {counts.errors:,} failed."
    if counts.errors:
        casefile.tell(f'{summary} See the rows with an "error".')
        raise Exit(ROWS_FAILED)
    casefile.tell(summary)


@contextmanager
def _on_ray(
    address: str, replicas: int | None, load: dict[str, Any], rows: "Rows"
) -> Iterator[tuple["Origin", Iterator["Line"]]]:
    from engine.batch.ray import on_ray

    with cluster.on_cluster(address, replicas, load) as (share, load), on_ray(load, share, rows) as replies:
        yield replies
