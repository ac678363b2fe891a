"""An evaluation's report as tables on a terminal."""

from rich.text import Text

from engine.cli.render.tables import print_line, print_table
from engine.evaluation.report import captions
from engine.evaluation.report.summary import EvalReport, Summary


def print_report(report: EvalReport) -> None:
    """Print a table for each section of figures, then the footnotes."""
    print_line(f"{report.file}: {captions.extent(report)}", "bold")
    for source in report.sources:
        print_line(captions.source(source))
    print_line()
    summaries = captions.summaries(report)
    for number, (title, figures) in enumerate(captions.SECTIONS.items()):
        headings = [title, *(figure.title for figure in figures)]
        rows = [_row(summary, figures) for summary in summaries]
        if number == 0:  # only the first table counts the answers
            headings.insert(1, "n")
            for row, summary in zip(rows, summaries, strict=True):
                row.insert(1, f"{summary.answers:,}")
        print_table(headings, rows, names=len(headings))
    for note in captions.footnotes(report):
        print_line(note, "dim")


def _row(summary: Summary, figures: list[captions.Figure]) -> list[str | Text]:
    cells: list[str | Text] = [summary.question or Text("overall", "bold")]
    for figure in figures:
        estimate = summary.figures[figure.key]
        bounds = captions.interval(figure, estimate)
        cells.append(Text.assemble(captions.value(figure, estimate), " ", (bounds, "dim")))
    return cells
