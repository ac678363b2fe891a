"""The report as one HTML file, with no script and nothing to fetch. Its plots are inline SVG."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from engine.datafiles.output import Inputs, check_output, write_output
from engine.errors import SettingError
from engine.evaluation import metrics
from engine.evaluation.labelled import Labelled, grouped
from engine.evaluation.metrics import Rows
from engine.evaluation.report import captions
from engine.evaluation.report.summary import EvalReport

PLOTTED_QUESTIONS = 100
WIDTH, HEIGHT = 440, 300
LEFT, RIGHT, TOP, BOTTOM = 52, 420, 14, 256
CURVE_POINTS = 300


def check_destination(path: Path, inputs: Inputs) -> None:
    """Raise SettingError, before a long run, if the page could not be written after it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"the report's name should end in .html, and {path} does not")
    check_output(path, replaces=_is_report, inputs=inputs)


def write_page(path: Path, report: EvalReport, rows: Rows) -> None:
    """Write the page. A new file is readable by its owner only, because it quotes states."""
    rows = Labelled.of(rows)
    groups = grouped(rows, lambda row: (row.question, row.type))
    each = [
        (summary, Labelled(groups[summary.question or "", summary.type or ""]))
        for summary in report.questions[:PLOTTED_QUESTIONS]
    ]
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(captions=captions, reliability_plot=_reliability_plot, risk_plot=_risk_plot)
    page = templates.get_template("page.html").render(report=report, rows=rows, each=each)
    write_output(path, page, replaces=_is_report, private=True)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return " · forkscore eval</title>".encode() in file.read(2**15)


@dataclass(frozen=True)
class _Axes:
    """x runs from 0 to 1, and y from 0 to `most`. The SVG is not escaped, so it takes no user's text."""

    x_title: str
    y_title: str
    most: float = 1.0

    def x(self, value: float) -> float:
        return round(LEFT + value * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - value / self.most * (BOTTOM - TOP), 1)

    def line(self, kind: str, points: list[tuple[float, float]]) -> str:
        path = " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)
        return f'<polyline class="{kind}" points="{path}"/>'

    def dot(self, x: float, y: float, radius: float, hint: str) -> str:
        return f'<circle cx="{self.x(x)}" cy="{self.y(y)}" r="{radius:.1f}"><title>{hint}</title></circle>'

    def svg(self, marks: list[str]) -> str:
        grid = []
        for x in np.linspace(0, 1, 6).tolist():
            y = x * self.most
            grid += [
                self.line("grid", [(0, y), (1, y)]),
                f'<text x="{self.x(x)}" y="{BOTTOM + 17}">{x:.0%}</text>',
                f'<text class="y" x="{LEFT - 7}" y="{self.y(y) + 4}">{y:.0%}</text>',
            ]
        return (
            f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{self.y_title} by {self.x_title}">'
            f'{"".join(grid + marks)}<text x="{self.x(0.5)}" y="{HEIGHT - 6}">{self.x_title}</text>'
            f'<text transform="translate(12 {self.y(self.most / 2)}) rotate(-90)">{self.y_title}</text></svg>'
        )


def _reliability_plot(rows: Rows) -> str:
    """Accuracy against top probability, with a dot for each bin."""
    axes, bins = _Axes("top probability", "accuracy"), metrics.reliability(rows)
    fullest = max(each.answers for each in bins)
    marks = [axes.line("guide", [(0, 0), (1, 1)]), axes.line("curve", [(b.top, b.accuracy) for b in bins])]
    for answers, top, accuracy in bins:
        hint = f"{answers:,} answered at {top:.0%}, {accuracy:.0%} right"
        marks.append(axes.dot(top, accuracy, max(10 * (answers / fullest) ** 0.5, 2), hint))
    return axes.svg(marks)


def _risk_plot(rows: Rows, budget: float) -> str:
    """Error rate against coverage, marking the most that can be accepted within `budget`."""
    threshold, coverage, risk = metrics.risk_coverage(rows)
    most = next((top for top in (0.1, 0.25, 0.5) if max(risk.max(), budget) <= top), 1.0)
    axes = _Axes("share of answers accepted", "errors among them", most)
    best = np.flatnonzero(risk <= budget)[-1:].tolist()
    shown = sorted({*np.linspace(0, len(risk) - 1, CURVE_POINTS, dtype=int).tolist(), *best})
    marks = [
        axes.line("guide", [(0, budget), (1, budget)]),
        axes.line("curve", [(coverage[at], risk[at]) for at in shown]),
    ]
    for at in sorted({*best, len(risk) - 1}):
        hint = f"from {threshold[at]:.3f}: {coverage[at]:.0%} accepted, {risk[at]:.1%} of them wrong"
        marks.append(axes.dot(coverage[at], risk[at], 5 if at in best else 2.5, hint))
    return axes.svg(marks)
