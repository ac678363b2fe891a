"""forkscore doctor: check a model on this machine."""

from typing import Annotated

from typer import Exit, Option

from engine.cli.inputs import casefile, options
from engine.cli.render.text import printable


def doctor(
    model: options.Model = None,
    as_json: casefile.Json = False,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on a warning too.")] = False,
    tune: Annotated[bool, Option(help="Build the fast path first, and check that one.")] = True,
    *,
    loading: options.Loading,
) -> None:
    """Check a model on this machine, and give a verdict."""
    from engine.deciders.spec import local_model

    name = local_model(model, "doctor")
    # These import torch, so they come after the check of the name.
    from engine.cli.render.doctor import report_text
    from engine.evaluation.doctor.measure import check_model

    report = check_model(name, loading.given() | {"tune": tune})
    print(printable(report.model_dump_json() if as_json else report_text(report), keep="\n"))
    if report.verdict == "fault" or (strict and report.verdict == "warning"):
        raise Exit(1)
