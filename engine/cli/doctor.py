"""forkscore doctor: check a model on this machine."""

import gc
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from engine.cli.inputs import options
from engine.cli.render.text import printable
from engine.errors import EngineError

if TYPE_CHECKING:
    from engine.evaluation.doctor.diagnosis import Report
    from engine.evaluation.doctor.measure import Asked

_VERDICTS = {
    "ok": "ok. The engine and the model work here. To judge them on your own task, use eval.",
    "warning": "warning. The engine works here, but heed the above before acting on this model's answers.",
    "fault": "fault. Do not rely on answers from this setup.",
}


@options.with_loading
def doctor(
    model: options.Model = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on a warning too.")] = False,
    tune: Annotated[bool, Option(help="Build the fast path first, and check that one.")] = True,
    *,
    loading: options.Loading,
) -> None:
    """Check a model on this machine, and give a verdict."""
    from engine.deciders.spec import local_model

    name = local_model(model, "doctor")
    report, asked = _examine(name, loading, tune)
    if loading.quantize:
        _add_drift(report, asked, name, loading)
    print(printable(report.model_dump_json() if as_json else _text(report), keep="\n"))
    if report.verdict == "fault" or (strict and report.verdict == "warning"):
        raise Exit(1)


def _examine(name: str, loading: options.Loading, tune: bool) -> tuple["Report", list["Asked"]]:
    from engine.core import Engine
    from engine.evaluation.doctor.measure import ask_probes, examine

    with Engine.load(name, **loading.given(), tune=tune) as engine:
        asked = ask_probes(engine)
        return examine(engine, asked), asked


def _add_drift(report: "Report", asked: list["Asked"], name: str, loading: options.Loading) -> None:
    import torch

    from engine.core import Engine
    from engine.evaluation.doctor.measure import ask_probes, drift

    gc.collect()  # the two models need not fit together
    try:
        # A calibration holds only for the precision that it was fitted at.
        with Engine.load(
            name, **replace(loading, quantize=None, calibration=None).given(), tune=False
        ) as plain:
            if plain.info.quantized:
                report.drift_skipped = f"the checkpoint itself is in {plain.info.quantized}."
            else:
                report.drift = drift(asked, ask_probes(plain))
    except (EngineError, MemoryError, torch.OutOfMemoryError) as error:
        report.drift_skipped = str(error) or "it does not fit in memory."


def _text(report: "Report") -> str:
    memory, parity, answers = report.memory, report.parity, report.answers
    rows = {
        "Model": f"{printable(report.model)}, {report.precision}",
        "Device": report.device,
        "Kernel path": report.kernels
        + " (transformers' own model, which is slower)" * (report.kernels == "generic"),
        "Memory": f"weights {_gb(memory.weights)}, process {_gb(memory.process)}, "
        f"device {_gb(memory.device_free)} free of {_gb(memory.device_total)}",
        "Parity": f"forked and unforked differ by up to {parity.logit:.1e} in a logit, "
        f"{parity.probability:.1e} in a probability",
        "Label mass": f"{answers.label_mass:.1%} on average, {answers.least_label_mass:.1%} at least",
        "First-option bias": f"{answers.first_option_bias:+.2f}",
        "Accuracy": f"{answers.accuracy:.0%} of {answers.questions} easy questions "
        f"(chance {answers.chance:.0%}), with {answers.on_right:.0%} on the right option",
    }
    if report.drift:
        rows["Drift"] = (
            f"{report.drift.mean:.3f} on average, {report.drift.worst:.3f} at worst, from unquantised"
        )
    table = "\n".join(f"{name:<19}{value}" for name, value in rows.items())
    findings = "".join(f"{finding.level.capitalize()}: {finding.message}\n" for finding in report.findings)
    return f"{table}\n\n{findings}Verdict: {_VERDICTS[report.verdict]}"


def _gb(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
