"""forkscore eval: judge a decider by labelled cases."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from engine.cli.inputs import casefile, options
from engine.errors import SettingError

if TYPE_CHECKING:
    from engine.evaluation.cases import Case


def evaluate(
    file: casefile.Cases,
    *,
    reading: casefile.FileOptions,
    as_json: casefile.Json = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with plots and the worst mistakes.")
    ] = None,
    max_error: Annotated[float, Option(metavar="SHARE", help="The error budget for coverage.")] = 0.05,
    logged: Annotated[
        bool, Option("--logged", help="Score the answers in the file. Receipts do so unless given a model.")
    ] = False,
    flips: Annotated[
        bool, Option(help="Ask each choice again with its options reordered, at up to twice the cost.")
    ] = True,
    resume: Annotated[bool, Option(help="Keep answers until the run ends, to take it up if stopped.")] = True,
    tune: options.Tune = True,
    model: options.Model = None,
    url: options.Url = None,
    loading: options.Loading,
) -> None:
    """Measure accuracy, calibration and latency on labelled cases."""
    from engine.cli.render.evaluate import print_report
    from engine.evaluation.cases import holds_receipts, logged_answers, rows_of, with_states
    from engine.evaluation.labelled import labelled
    from engine.evaluation.report.flips import run_with_flips
    from engine.evaluation.report.page import check_destination, write_page
    from engine.evaluation.report.summary import build_report
    from engine.evaluation.run import run_cases

    spec = options.spec_of(model, url)
    if not 0 <= max_error < 1:
        raise SettingError("--max-error is a share from 0 to under 1, such as 0.05")
    if html is not None:
        check_destination(html, [file, reading.questions, loading.calibration, loading.template])
    notes: list[str] = []
    cases = reading.read_cases(file)
    cases = _keep([case for case in cases if case.gold], cases, "no label", notes)
    if not cases:
        raise SettingError(
            f"{file} has no labels. They go under 'gold' in JSON Lines, in a column named after the "
            "question's id in CSV, and onto receipts with `forkscore label`."
        )

    flipped = None
    if logged or (spec is None and holds_receipts(file)):
        if spec is not None or loading.given():
            raise SettingError(
                "logged answers take no model options; to ask a model, give --model and no --logged"
            )
        answered = [case for case in cases if case.logged and labelled(case.logged.rows)]
        if not answered:
            raise SettingError("no labelled case has a logged answer; give --model or --url to ask a decider")
        notes.append("These are the file's logged answers. No model was asked, so flips are unknown.")
        answers = logged_answers(_keep(answered, cases, "no logged answer, as after an error", notes))
    else:
        cases = _keep(with_states(cases), cases, "no stored state", notes)
        with loading.open(spec, tune=tune) as decider:
            if flips:
                answers, flipped = run_with_flips(decider, cases, resume=resume)
            else:
                answers = run_cases(decider, cases, resume=resume)
        del decider  # so that its memory is free while the report is built

    report = build_report(str(file), answers, flipped, max_error, notes)
    try:
        if html is not None:
            write_page(html, report, rows_of(answers))
    finally:  # a full disk should not cost a long run its result
        if as_json:
            print(report.as_json())
        else:
            print_report(report)


def _keep(kept: "list[Case]", cases: "list[Case]", lack: str, notes: list[str]) -> "list[Case]":
    """Return `kept`, and add a note if it leaves out some of `cases`. `lack` says what those lack."""
    if len(kept) < len(cases):
        notes.append(f"Left out: {len(cases) - len(kept):,} of {len(cases):,} cases, with {lack}.")
    return kept
