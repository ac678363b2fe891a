"""What `calibrate` found, as JSON and on a terminal."""

from collections import Counter

from engine.cli.render.tables import print_line, print_table
from engine.cli.render.text import Json
from engine.evaluation import metrics
from engine.evaluation.cases import Scored
from engine.evaluation.fitting import FEWEST_STATES, Fitted, QuestionFit, fewest_for_threshold
from engine.evaluation.fitting.scaling import FOLDS
from engine.evaluation.fitting.thresholds import Bound
from engine.evaluation.labelled import Labelled, grouped
from engine.evaluation.report.captions import percent

VERSION = 1
_FIGURES = {"accuracy": metrics.accuracy, "log_loss": metrics.log_loss, "ece": metrics.ece}


def report_of(fitted: Fitted, model: str, out: str, *, across_wordings: bool) -> Json:
    """The report that --json prints."""
    before = [row for finding in fitted.findings for row in finding.before]
    after = [row for finding in fitted.findings for row in finding.after]
    return {
        "version": VERSION,
        "file": out,
        "model": model,
        **fitted.calibration.model_dump(include={"setup", "max_error", "confidence", "temperatures"}),
        "across_wordings": across_wordings,
        "repeats": fitted.repeats,
        "overall": _change(before, after),
        "questions": [_question(finding) for finding in fitted.findings],
    }


def _question(finding: QuestionFit) -> Json:
    names = ("wordings", "states", "kept", "skill", "threshold", "coverage", "needed")
    return {
        "question": finding.question,
        "wording": finding.before[0].wording if finding.wordings == 1 else None,
        **_change(finding.before, finding.after),
        **{name: getattr(finding, name) for name in names},
    }


def _change(rows_before: list[Scored], rows_after: list[Scored]) -> Json:
    before, after = Labelled(rows_before), Labelled(rows_after)
    return {
        "labels": len(before),
        "majority": float(metrics.majority_accuracy(before)),
        "before": {name: float(figure(before)) for name, figure in _FIGURES.items()},
        "after": {name: float(figure(after)) for name, figure in _FIGURES.items()},
    }


def print_report(report: Json) -> None:
    """Print the report from `report_of` as tables and advice."""
    questions = _named(report["questions"])
    print_line(f"{report['model']}: before and after, on {FOLDS} held-out folds split by state", "bold")
    overall = {"overall": report["overall"] | {"kept": ""}} if len(questions) > 1 else {}
    print_table(
        ["question", "kept", "labels", "majority", "accuracy", "log loss", "ECE"],
        [_row(name, found) for name, found in [*overall.items(), *questions.items()]],
        names=2,
    )
    if unskilled := [name for name, found in questions.items() if _judged(found) and not found["skill"]]:
        print_line(f"No skill shown beyond the labels' base rates: {', '.join(unskilled)}.")
    if report["repeats"]:
        print_line(f"Left out {report['repeats']:,} labels that repeat a state and question.")

    error, confidence = percent(report["max_error"]), percent(report["confidence"])
    print_line(f"Thresholds for at most {error} wrong among accepted, with {confidence} confidence", "bold")
    fewest = fewest_for_threshold(Bound(report["max_error"], report["confidence"]))
    for verdict, names in grouped(questions, lambda name: _verdict(questions[name], fewest)).items():
        print_line(f"  {', '.join(names)}: {verdict}")
    if kinds := ", ".join(report["temperatures"]):
        print_line(
            f"The fit across wordings changes every question of these kinds, labelled or not: {kinds}."
        )
    elif all(found["kept"] == "nothing" for found in questions.values()):
        print_line("Nothing helped, so the file changes no probability.")
    varied = [name for name, found in questions.items() if found["wordings"] > 1]
    if varied and not report["across_wordings"]:
        print_line(
            f"Left alone, as no one wording has {FEWEST_STATES} labels: {', '.join(varied)}. "
            "--across-wordings fits such questions together."
        )
    print_line(f"Wrote {report['file']}. Use it with --calibration, or Engine.load(calibration=...).")


def _named(questions: list[Json]) -> dict[str, Json]:
    """The questions by id, numbered where one id had several fits."""
    named: dict[str, Json] = {}
    counts: Counter[str] = Counter()
    for found in questions:
        name = question = found["question"]
        while name in named:
            counts[question] += 1
            name = f"{question} ({counts[question] + 1})"
        named[name] = found
    return named


def _row(name: str, found: Json) -> list[str]:
    changes = [f"{found['before'][figure]:.2f} → {found['after'][figure]:.2f}" for figure in _FIGURES]
    return [name, found["kept"], f"{found['labels']:,}", f"{found['majority']:.2f}", *changes]


def _judged(found: Json) -> bool:
    """Whether these labels could have shown the model's skill."""
    return found["states"] >= FEWEST_STATES and found["majority"] < 1


def _verdict(found: Json, fewest: int) -> str:
    if found["threshold"] is not None:
        return f"{found['threshold']}, which accepts {found['coverage']:.0%} of answers"
    if _judged(found) and not found["skill"]:
        return "none. The model is the problem: it shows no skill here. Try another model or wording."
    if found["wordings"] > 1:
        return "none. The wording varies, and a threshold needs many labels for one wording."
    if found["states"] < FEWEST_STATES:
        return "none, too few labels to judge the model."
    if not _judged(found):
        return "none. Every label is the same, which cannot show whether the model tells cases apart."
    if found["needed"]:
        return f"none, too few labels. It needs roughly {found['needed']:,}."
    if found["labels"] < fewest:
        return f"none, too few labels. It needs at least {fewest:,}, and surer answers than these."
    return "none. Even its surest answers are wrong too often; try another model, wording or --max-error."
