"""The report as one HTML file, with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from engine.datafiles.output import Inputs, check_output, write_output
from engine.errors import SettingError
from engine.evaluation.labelled import Labelled, by_question
from engine.evaluation.metrics import Rows
from engine.evaluation.report import captions, plots
from engine.evaluation.report.summary import EvalReport

PLOTTED_QUESTIONS = 100


def check_destination(path: Path, inputs: Inputs) -> None:
    """Raise SettingError, before a long run, if the page could not be written after it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"the report's name should end in .html, and {path} does not")
    check_output(path, replaces=_is_report, inputs=inputs)


def write_page(path: Path, report: EvalReport, rows: Rows) -> None:
    """Write the page. A new file is readable by its owner only, because it quotes states."""
    write_output(path, _render(report, rows), replaces=_is_report, private=True)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return " · forkscore eval</title>".encode() in file.read(2**15)


def _render(report: EvalReport, rows: Rows) -> str:
    rows = Labelled.of(rows)
    groups = by_question(rows)
    each = [
        (summary, Labelled(rows[at] for at in groups[summary.question or "", summary.type or ""]))
        for summary in report.questions[:PLOTTED_QUESTIONS]
    ]
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        report=report, rows=rows, each=each if len(each) > 1 else [], captions=captions, plots=plots
    )
