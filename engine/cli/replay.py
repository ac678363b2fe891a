"""forkscore replay: compare candidates on logged decisions, and recommend the cheapest."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from engine.cli.inputs import casefile, options
from engine.cli.render.text import print_json
from engine.errors import EngineError, SettingError

if TYPE_CHECKING:
    from engine.evaluation.replay import Candidate, Reference, TaskModel

DEFAULT_AGREEMENT = 0.95


def _share(metavar: str, help: str) -> object:
    return Option(min=0, max=1, metavar=metavar, help=help, callback=_finite)


def _amount(metavar: str, help: str) -> object:
    return Option(min=0, metavar=metavar, help=help, callback=_finite)


def _finite(value: float | list[float] | None) -> float | list[float] | None:
    if not all(map(math.isfinite, value if isinstance(value, list) else [value or 0])):
        raise BadParameter("it should be a finite number")
    return value


def replay(
    file: Annotated[
        Path, Argument(metavar="LOG", help="Receipts with states, or cases with logged answers or labels.")
    ],
    model: Annotated[
        list[str] | None,
        Option(
            "--model", metavar="MODEL", help="A candidate: a model, a URL or another decider. Repeatable."
        ),
    ] = None,
    url: options.Url = None,
    *,
    reading: casefile.FileOptions,
    gold: Annotated[bool, Option("--gold", help="Compare with the labels, not the logged answers.")] = False,
    price: Annotated[
        list[float] | None, _amount("COST", "Per decision, once for each --model. Default: measured seconds.")
    ] = None,
    reference_price: Annotated[
        float | None, _amount("COST", "The reference's, in the same unit. Default: its logged seconds.")
    ] = None,
    agreement: Annotated[
        float | None, _share("SHARE", f"The agreement required. Default: {DEFAULT_AGREEMENT}.")
    ] = None,
    success: Annotated[float | None, _share("RATE", "The task success rate required, in its place.")] = None,
    reference_success: Annotated[float | None, _share("RATE", "Task success with the reference.")] = None,
    decisions: Annotated[float | None, _amount("D", "Decisions in one task.")] = None,
    penalty: Annotated[float | None, _amount("K", "Task success lost for each disagreement.")] = None,
    observed: Annotated[
        list[str] | None,
        Option(metavar="AGREEMENT:SUCCESS", help="A run to fit --penalty to, such as 0.9:0.72. Repeatable."),
    ] = None,
    as_json: casefile.Json = False,
    tune: options.Tune = True,
    loading: options.Loading,
) -> None:
    """Run logged decisions through candidates, and recommend the cheapest that agrees enough."""
    from engine.cli.render.replay import print_report, report_of
    from engine.deciders.spec import resolve_spec
    from engine.evaluation.replay import Reference

    specs = [options.spec_of(spec, url) for spec in model or []] or [options.spec_of(None, url)]
    local = [resolve_spec(spec).kind == "local" for spec in specs]
    if price and len(price) != len(specs):
        raise SettingError(f"give one --price for each of the {len(specs)} candidates, in their order")
    task = _task(reference_success, decisions, penalty, observed or [], wanted=success is not None)
    if task and success is not None:
        agreement = max(agreement or 0, task.agreement_for(success))
    elif agreement is None:
        agreement = DEFAULT_AGREEMENT
    cases = reading.read_cases(file)
    reference = Reference.of(cases, gold=gold)
    if reference_price is None and not price:
        reference_price = reference.seconds

    candidates, prices, failures = [], [], []
    for at, spec in enumerate(specs):
        # Load options are for the local candidates, if there are any.
        own = loading if local[at] or not any(local) else options.Loading()
        try:
            candidates.append(_replayed(own, spec, reference, tune))
            prices.append(price[at] if price else candidates[-1].seconds)
        except EngineError as error:  # go on: the other candidates' answers may have taken hours
            failures.append(f"{resolve_spec(spec)} is left out: {error}")
    if candidates:
        unit = "given" if price else "seconds"
        report = report_of(reference, candidates, prices, reference_price, unit, agreement, task)
        if as_json:
            print_json(report | {"failures": failures})
        else:
            print_report(report)
    if failures:
        raise EngineError("\n".join(failures))


def _replayed(loading: options.Loading, spec: str | None, reference: "Reference", tune: bool) -> "Candidate":
    """A function of its own, so that each decider is freed before the next is loaded."""
    from engine.evaluation.replay import replay

    with loading.open(spec, tune=tune) as decider:
        return replay(decider, reference)


def _task(
    success: float | None, decisions: float | None, penalty: float | None, runs: list[str], *, wanted: bool
) -> "TaskModel | None":
    from engine.evaluation.replay import TaskModel, fit_penalty

    if not (wanted or runs) and success is decisions is penalty is None:
        return None
    if success is None or not decisions or (penalty is None) == (not runs):
        raise SettingError(
            "task success needs --reference-success, --decisions above 0, and either --penalty or --observed"
        )
    if penalty is None:
        penalty = fit_penalty(success, decisions, map(_observed_run, runs))
    return TaskModel(success, decisions, penalty)


def _observed_run(text: str) -> tuple[float, float]:
    try:
        agreement, success = map(float, text.split(":"))
    except ValueError:
        agreement = success = math.nan
    if not (0 <= agreement <= 1 and 0 <= success <= 1):
        raise SettingError(f"--observed takes AGREEMENT:SUCCESS, each from 0 to 1, and {text!r} is not that")
    return agreement, success
