"""forkscore calibrate: fit a calibration and thresholds to labelled cases."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from engine.cli.inputs import casefile, options
from engine.cli.render.text import print_json
from engine.errors import SettingError

log = logging.getLogger(__name__)


def calibrate(
    file: casefile.Cases,
    out: Annotated[Path, Option(metavar="FILE", help="The calibration to write.")] = Path("calibration.json"),
    *,
    reading: casefile.FileOptions,
    max_error: Annotated[
        float, Option(metavar="SHARE", help="The most errors among the answers that a threshold accepts.")
    ] = 0.05,
    confidence: Annotated[float, Option(metavar="SHARE", help="How surely that bound must hold.")] = 0.9,
    across_wordings: Annotated[
        bool,
        Option(
            "--across-wordings",
            help="Also fit a temperature for each type of question. It changes unlabelled questions too.",
        ),
    ] = False,
    setup: Annotated[
        int | None, Option(min=1, metavar="N", help="Which setup to fit, if the receipts hold several.")
    ] = None,
    as_json: casefile.Json = False,
    tune: options.Tune = True,
    model: options.Model = None,
    url: options.Url = None,
    loading: options.Loading,
) -> None:
    """Fit probabilities and thresholds to labelled cases. Receipts need no model."""
    from engine.cli.render.calibrate import print_report, report_of
    from engine.evaluation.cases import holds_receipts, rows_of, with_states
    from engine.evaluation.fitting import fit, uncalibrated
    from engine.evaluation.fitting.thresholds import Bound
    from engine.readout.calibration import Calibration

    spec = options.spec_of(model, url)
    Bound(max_error, confidence)  # checks both, before the long run
    every = reading.read_cases(file)
    inputs = [file, reading.questions, loading.calibration]
    # Receipts need the calibration that they were logged under, even those not yet labelled.
    needed = {case.logged.calibration for case in every if case.logged}
    Calibration.check_save(out, inputs=inputs, needed=needed)
    if not (cases := [case for case in every if case.gold]):
        raise SettingError(
            f"{file} has no labels. Add 'gold' to cases, or use `forkscore label` on receipts."
        )

    if spec is None and holds_receipts(file):
        if loading.given().keys() - {"calibration"}:
            raise SettingError("logged answers take no model options; to ask a model again, give --model")
        old = Calibration.load(loading.calibration) if loading.calibration else None
        answers, source = uncalibrated.logged(cases, setup, old)
    else:
        if loading.calibration:
            raise SettingError("a fit starts from the model's own probabilities, so leave out --calibration")
        if setup is not None:
            raise SettingError("--setup chooses among logged answers, and here a model is asked")
        stated = with_states(cases)
        if len(stated) < len(cases):
            log.warning(f"left out {len(cases) - len(stated):,} labelled receipts, which hold no state")
        with loading.open(spec, tune=tune) as decider:
            answers, source = uncalibrated.asked(decider, stated)

    fitted = fit(rows_of(answers), source, max_error, confidence, across_wordings=across_wordings)
    fitted.calibration.save(out, inputs=inputs, needed=needed)
    report = report_of(fitted, answers[0].model, str(out), across_wordings=across_wordings)
    if as_json:
        print_json(report)
    else:
        print_report(report)
