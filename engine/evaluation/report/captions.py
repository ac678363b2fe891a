"""The words and number formats that the terminal and the HTML report share."""

from typing import NamedTuple

from engine.evaluation.intervals import Estimate
from engine.evaluation.report.summary import AnswerSource, EvalReport, Summary


class Figure(NamedTuple):
    """How one of a summary's figures is presented."""

    key: str  # in Summary.figures
    title: str
    meaning: str


SECTIONS = {
    "Answers": [
        Figure("accuracy", "accuracy", "The most likely option is the label."),
        Figure("majority", "majority", "Accuracy of always giving the question's commonest label."),
        Figure("f1", "F1", "Of yes for nouls; otherwise the mean over options."),
        Figure("auroc", "AUROC", "Of yes for nouls; otherwise each option against the rest. Chance is 0.5."),
    ],
    "Probabilities": [
        Figure("log_loss", "log loss", "In nats. Lower is better."),
        Figure("brier", "Brier", "Squared error summed over options, from 0 to 2."),
        Figure("ece", "ECE", "Mean gap between top probability and accuracy, in ten bins."),
        Figure("coverage", "coverage", "The most that one threshold accepts within the error budget."),
    ],
    "Order and speed": [
        Figure("first_option", "first option", "The answer is the first option, yes, or the lowest level."),
        Figure("first_label", "first is label", "The label is the first option. A gap suggests a bias."),
        Figure("flips", "flips", "A choice changes when its options are reordered."),
        Figure("latency_ms", "median ms", "Of the whole requests that asked the question."),
    ],
}


def value(figure: Figure, estimate: Estimate) -> str:
    """The figure's value, or a dash if it is undefined."""
    return "-" if estimate.value is None else _number(figure, estimate.value)


def interval(figure: Figure, estimate: Estimate) -> str:
    """The figure's interval, without leading zeros."""
    if estimate.low is None or estimate.high is None:
        return "too few" if figure.key == "coverage" else ""
    ends = _number(figure, estimate.low), _number(figure, estimate.high)
    return "\N{EN DASH}".join(end[1:] if end.startswith("0.") else end for end in ends)


def percent(share: float) -> str:
    """A share that the user gave, without rounding it: 5%, or 2.5%."""
    return f"{100 * share:g}%"


def summaries(report: EvalReport) -> list[Summary]:
    """A table's rows: the total, unless there is only one question, and then each question."""
    return report.questions if len(report.questions) == 1 else [report.overall, *report.questions]


def extent(report: EvalReport) -> str:
    """How many answers and states the report covers."""
    overall = report.overall
    return f"{_counted(overall.answers, 'labelled answer')} about {_counted(overall.states, 'state')}"


def source(source: AnswerSource) -> str:
    """A line about one model that answered."""
    setup = [f"{name} {value}" for name, value in (source.setup or {}).items()]
    uncalibrated = "not calibrated for some or all questions" if source.calibration else "not calibrated"
    facts = [_counted(source.cases, "case"), *setup, "calibrated" if source.calibrated else uncalibrated]
    return f"{source.model}: {', '.join(facts)}"


def footnotes(report: EvalReport) -> list[str]:
    """The notes under the tables."""
    overall = report.overall
    notes = [
        "Ranges are 95% intervals that take each state as one sample.",
        f"Coverage allows {percent(report.error_budget)} errors at the best threshold for these cases. "
        "For a threshold that holds on new ones, use `calibrate`.",
    ]
    if overall.latency_p95_ms is not None:
        slow = _milliseconds(overall.latency_p95_ms)
        notes.append(
            f"Latency is from {_counted(overall.timed, 'timed request')}; its 95th percentile is {slow} ms."
        )
    return [*notes, *report.notes]


def _number(figure: Figure, number: float) -> str:
    return _milliseconds(number) if figure.key == "latency_ms" else f"{number:.2f}"


def _milliseconds(number: float) -> str:
    return f"{number:.1f}" if number < 10 else f"{number:.0f}"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
