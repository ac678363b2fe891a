"""What `doctor` found, on a terminal."""

from engine.cli.render.text import printable
from engine.evaluation.doctor.diagnosis import DoctorReport

_GENERIC = "generic (transformers' own model, which is slower)"
_VERDICTS = {
    "ok": "ok. The engine and the model work here. To judge them on your own task, use eval.",
    "warning": "warning. The engine works here, but heed the above before acting on this model's answers.",
    "fault": "fault. Do not rely on answers from this setup.",
}


def report_text(report: DoctorReport) -> str:
    """The measurements, then each finding, then the verdict."""
    memory, parity, answers = report.memory, report.parity, report.answers
    rows = {
        "Model": f"{printable(report.model)}, {report.precision}",
        "Device": report.device,
        "Kernel path": _GENERIC if report.kernels == "generic" else report.kernels,
        "Memory": f"weights {_gb(memory.weights)}, process {_gb(memory.process)}, "
        f"device {_gb(memory.device_free)} free of {_gb(memory.device_total)}",
        "Parity": f"forked and unforked differ by up to {parity.logit:.1e} in a logit, "
        f"{parity.probability:.1e} in a probability",
        "Label mass": f"{answers.label_mass:.1%} on average, {answers.least_label_mass:.1%} at least",
        "First-option bias": f"{answers.first_option_bias:+.2f}",
        "Accuracy": f"{answers.accuracy:.0%} of {answers.questions} easy questions "
        f"(chance {answers.chance:.0%}), with {answers.on_right:.0%} on the right option",
    }
    if drift := report.drift:
        rows["Drift"] = f"{drift.mean:.3f} on average, {drift.worst:.3f} at worst, from unquantised"
    table = "\n".join(f"{name:<19}{value}" for name, value in rows.items())
    findings = "".join(f"{finding.level.capitalize()}: {finding.message}\n" for finding in report.findings)
    return f"{table}\n\n{findings}Verdict: {_VERDICTS[report.verdict]}"


def _gb(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
