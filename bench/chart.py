"""Draw the results of bench.wide as an SVG, with a panel for each file."""

import math
from html import escape
from pathlib import Path

from bench.harness.suite import duration, suite_parser
from bench.wide.results import Matchup, Results

WIDTH, ROW, HEAD, GAP = 860, 20, 66, 22
NAMES, LEFT, RIGHT, OURS, THEIRS, PEER = 16, 200, 500, 630, 720, 730  # the x of each column
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 14px; font-weight: 600 }
.quiet { fill: #59636e }
.end { text-anchor: end }
.middle { text-anchor: middle }
.grid { stroke: #e1e4e8 }
.level { stroke: #59636e }
.ahead { fill: #2f6fb3 }
.behind { fill: #d1571c }
.bound { opacity: 0.5 }
"""


class LogAxis:
    """Places ratios so that half as fast has as long a bar as twice as fast."""

    def __init__(self, ratios: list[float]) -> None:
        powers = [0, 1, *map(math.log2, ratios)]
        self._least, self._most = math.floor(min(powers)), math.ceil(max(powers))
        self.ticks = [2.0**power for power in range(self._least, self._most + 1)]

    def x(self, ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(ratio) - self._least) / (self._most - self._least), 1)


def chart(runs: list[Results]) -> str:
    scale = LogAxis([row.ratio for run in runs for row in run.rows() if row.ratio])
    marks = [_text(NAMES, 24, "How many times as fast as the best peer, worst first", "quiet")]
    top = 32
    for run in runs:
        rows = run.rows()
        bottom = top + HEAD + ROW * len(rows)
        marks += [_text(NAMES, top + 20, run.model, "title"), _text(NAMES, top + 37, run.setting, "quiet")]
        y = top + HEAD - 8
        marks += [_text(OURS, y, "forkscore", "quiet end"), _text(THEIRS, y, "best peer", "quiet end")]
        for tick in scale.ticks:
            x, kind = scale.x(tick), "level" if tick == 1 else "grid"
            marks.append(f'<path class="{kind}" d="M{x} {top + HEAD - 2}V{bottom}"/>')
            marks.append(_text(x, y, f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}", "quiet middle"))
        for at, row in enumerate(rows):
            marks += _bar(row, top + HEAD + ROW * at + 14, scale)
        top = bottom + GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {top}" role="img" '
        f'aria-label="Speed against the best peer">\n<style>{STYLE}</style>\n'
        + "\n".join([f'<rect width="{WIDTH}" height="{top}" fill="#fff"/>', *marks, "</svg>\n"])
    )


def _bar(row: Matchup, y: int, scale: LogAxis) -> list[str]:
    marks = [_text(NAMES, y, row.name if row.interface == "library" else f"{row.name}, {row.interface}")]
    level = scale.x(1)
    if row.ours.median:
        marks.append(_text(OURS, y, duration(row.ours.median), "end"))
    if row.best_peer:
        marks.append(_text(THEIRS, y, str(row.measured.peers[row.best_peer]), "end"))
        marks.append(_text(PEER, y, row.best_peer.partition(", ")[0], "quiet"))
    if not row.ratio:
        why = "no peer answered" if row.ours.median else "forkscore did not answer"
        return [*marks, _text(level + 6, y, why, "quiet")]
    left, right = sorted([level, scale.x(row.ratio)])
    kind = ("ahead" if row.ratio >= 1 else "behind") + (" bound" if row.is_bound else "")
    bar = f'<rect class="{kind}" x="{left}" y="{y - 11}" width="{right - left:.1f}" height="14"/>'
    return [*marks, bar, _text(right + 6, y, row.verdict)]


def _text(x: float, y: float, words: str, kind: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" class="{kind}">{escape(words)}</text>'


def main() -> None:
    parser = suite_parser("bench.chart", __doc__)
    parser.add_argument("files", type=Path, nargs="+", help="what `python -m bench.wide` wrote")
    parser.add_argument("--out", type=Path, default=Path("wide.svg"))
    args = parser.parse_args()
    runs = [Results.model_validate_json(file.read_bytes()) for file in args.files]
    args.out.write_text(chart(runs), "utf-8")


if __name__ == "__main__":
    main()
