"""Answers drawn as probability bars."""

import json
from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from engine.cli.render.text import printable
from engine.schema import Answer, Question, Request, Response, probabilities_of

_BAR_WIDTH = 30
_LABEL_WIDTH = 36
_GAP = 2
_PERCENT_WIDTH = len("100.0%") + _GAP


def print_bars(request: Request, replies: Sequence[tuple[str, Response]]) -> None:
    """Draw each question's probabilities, with a column for each (decider's name, reply)."""
    console, count = Console(), len(replies)
    answers = {name: [reply.answers[name] for _, reply in replies] for name in request.questions}
    labels = {name: _labels(question, answers[name][0]) for name, question in request.questions.items()}
    widest = max(_plain(label).cell_len for each in labels.values() for label in each.values())
    label_width = min(widest, _LABEL_WIDTH, console.width // (count + 1))
    room = (console.width - _GAP - label_width) // count - _GAP
    bar_width = max(1, min(_BAR_WIDTH, room - _PERCENT_WIDTH))

    def show(rows: list[list[RenderableType]]) -> None:
        table = Table.grid(padding=(0, _GAP))
        table.add_column(width=label_width, no_wrap=True)
        for _ in replies:
            table.add_column(width=_PERCENT_WIDTH + bar_width, overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(Padding.indent(table, _GAP))

    if count > 1:
        show([["", *(_plain(name, "bold") for name, _ in replies)]])
    for name, question in request.questions.items():
        console.print(_plain(name, "bold"), _plain(question.instructions or ""), sep="  ")
        show(_rows(labels[name], answers[name], bar_width))
        console.print()
    for _, reply in replies:
        footer = f"{reply.model}, {reply.usage.input_tokens:,} tokens{_calibrated(reply)}"
        console.print(_plain(footer, "dim"))


def _calibrated(reply: Response) -> str:
    if reply.x_calibrated:
        return ", calibrated"
    if names := [name for name, answer in reply.answers.items() if answer.x_calibrated]:
        return f", calibrated only for {', '.join(names)}"
    return ", not calibrated: the calibration has no fit for these wordings" if reply.x_calibration else ""


def _labels(question: Question, answer: Answer) -> dict[str, str]:
    """The text for each option, in the order to show them."""
    if question.type == "score":
        return {str(level): f"{level} {_plain(text)}" for level, text in enumerate(question.criteria)}
    given = probabilities_of(answer)
    ranked = sorted(given, key=given.__getitem__, reverse=True) if question.type == "choice" else given
    return {option: option for option in ranked}


def _rows(labels: dict[str, str], answers: list[Answer], bar_width: int) -> list[list[RenderableType]]:
    columns = [(given, max(given.values())) for given in map(probabilities_of, answers)]
    rows: list[list[RenderableType]] = [
        [_plain(label), *(_bar(given[option], given[option] == top, bar_width) for given, top in columns)]
        for option, label in labels.items()
    ]
    if any(summaries := list(map(_summary, answers))):
        rows.append(["", *(Text(summary, "dim") for summary in summaries)])
    return rows


def _bar(probability: float, is_top: bool, width: int) -> Table:
    colour, cell = "green" if is_top else "blue", Table.grid(padding=(0, _GAP))
    bar = ProgressBar(1, probability, width, complete_style=colour, finished_style=colour)
    cell.add_row(_plain(f"{probability:6.1%}", "bold" if is_top else ""), bar)
    return cell


def _summary(answer: Answer) -> str:
    if answer.type == "noul":
        return ""
    score = f"score {answer.score:.2f}\n" if answer.type == "score" else ""
    return f"{score}confidence {answer.confidence:.2f}"


def _plain(value: object, style: str = "") -> Text:
    """Users' text as a `Text`, which rich never reads as markup or emoji codes."""
    return Text(printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)), style)
