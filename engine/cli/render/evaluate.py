"""An evaluation's report as tables on a terminal."""

from rich.text import Text

from engine.cli.render.tables import print_line, print_table
from engine.evaluation.report import captions
from engine.evaluation.report.summary import Report, Summary


def print_report(report: Report) -> None:
    print_line(f"{report.file}: {captions.extent(report)}", "bold")
    for source in report.sources:
        print_line(captions.source(source))
    print_line()
    for number, (title, figures) in enumerate(captions.SECTIONS.items()):
        counted = number == 0
        headings = [title, *["n"] * counted, *(figure.title for figure in figures)]
        rows = [_row(summary, figures, counted=counted) for summary in captions.summaries(report)]
        print_table(headings, rows, names=len(headings))
    for note in captions.footnotes(report):
        print_line(note, "dim")


def _row(summary: Summary, figures: list[captions.Figure], *, counted: bool) -> list[str | Text]:
    cells: list[str | Text] = [
        summary.question or Text("overall", "bold"),
        *[f"{summary.answers:,}"] * counted,
    ]
    for figure in figures:
        estimate = summary.figures[figure.key]
        bounds = captions.interval(figure, estimate)
        cells.append(Text.assemble(captions.value(figure, estimate), " ", (bounds, "dim")))
    return cells
