"""Answers drawn as probability bars."""

import json

from rich.console import Console
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from engine.cli.text import printable
from engine.schema import Answer, ChoiceAnswer, NoulAnswer, Request, Response, ScoreAnswer

_BAR_WIDTH = 30
_LABEL_WIDTH = 36

Rows = list[tuple[str, float]]


def print_bars(request: Request, reply: Response) -> None:
    console = Console()
    readings = {name: _reading(answer) for name, answer in reply.answers.items()}
    widest = max(_plain(label).cell_len for _, rows in readings.values() for label, _ in rows)
    label_width = min(widest, _LABEL_WIDTH, console.width // 2)
    for name, (summary, rows) in readings.items():
        console.print(_plain(name, "bold"), _plain(request.questions[name].instructions or ""), sep="  ")
        console.print(Padding.indent(_bars(rows, label_width), 2))
        if summary:
            console.print(Padding.indent(_plain(summary, "dim"), 2))
        console.print()
    console.print(_plain(f"{reply.model}, {reply.usage.input_tokens:,} tokens", "dim"))


def _reading(answer: Answer) -> tuple[str, Rows]:
    match answer:
        case NoulAnswer():
            return "", [("yes", answer.noul), ("no", 1 - answer.noul)]
        case ChoiceAnswer():
            ranked = sorted(answer.probabilities.items(), key=lambda row: row[1], reverse=True)
            return f"confidence {answer.confidence:.2f}", ranked
        case ScoreAnswer():
            rows = [(f"{i} {_plain(answer.legend[i])}", p) for i, p in answer.probabilities.items()]
            return f"score {answer.score:.2f}, confidence {answer.confidence:.2f}", rows


def _bars(rows: Rows, label_width: int) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(width=label_width, no_wrap=True)
    table.add_column(width=len("100.0%"), no_wrap=True, justify="right")
    table.add_column(max_width=_BAR_WIDTH)
    top = max(probability for _, probability in rows)
    for label, probability in rows:
        colour = "green" if probability == top else "blue"
        bar = ProgressBar(1, probability, _BAR_WIDTH, complete_style=colour, finished_style=colour)
        table.add_row(_plain(label, "bold" if probability == top else ""), f"{probability:.1%}", bar)
    return table


def _plain(value: object, style: str = "") -> Text:
    """Text objects are never read as markup or emoji codes, as strings are."""
    return Text(printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)), style)
