"""Plots as inline SVG. They hold only numbers and fixed words; the page's style sheet colours them."""

from dataclasses import dataclass

import numpy as np

from engine.evaluation import metrics
from engine.evaluation.metrics import Rows

WIDTH, HEIGHT = 440, 300
LEFT, RIGHT, TOP, BOTTOM = 52, 420, 14, 256
CURVE_POINTS = 300


@dataclass(frozen=True)
class _Axes:
    """x runs from 0 to 1, and y from 0 to `most`."""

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


def reliability_plot(rows: Rows) -> str:
    """Accuracy against top probability, with a dot for each bin."""
    axes, bins = _Axes("top probability", "accuracy"), metrics.reliability(rows)
    fullest = max(each.answers for each in bins)
    marks = [axes.line("guide", [(0, 0), (1, 1)]), axes.line("curve", [(b.top, b.accuracy) for b in bins])]
    for answers, top, accuracy in bins:
        hint = f"{answers:,} answered at {top:.0%}, {accuracy:.0%} right"
        marks.append(axes.dot(top, accuracy, max(10 * (answers / fullest) ** 0.5, 2), hint))
    return axes.svg(marks)


def risk_plot(rows: Rows, budget: float) -> str:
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
