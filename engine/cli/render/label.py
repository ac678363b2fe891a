"""What each gate did, as `label` prints it on a terminal."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from engine.cli.render.text import printable
from engine.receipts.labels import GateCounts


def print_tallies(tallies: dict[str | None, GateCounts]) -> None:
    """Print a row for each gate."""
    headings = ("decisions", "acted", "abstained", "errors", "labelled")
    numbers = (Column(heading, justify="right", no_wrap=True) for heading in headings)
    gates, taken = Column("gate", overflow="fold"), Column("actions", overflow="fold")
    table = Table(gates, *numbers, taken, box=None, pad_edge=False)
    for gate, counts in tallies.items():
        branches = (counts.acted, counts.abstained, counts.errors)
        actions = ", ".join(f"{action} {count:,}" for action, count in counts.actions.most_common())
        table.add_row(
            Text("(none)" if gate is None else printable(gate)),
            f"{counts.decisions:,}",
            *(f"{count:,} ({count / counts.decisions:.0%})" if count else "0" for count in branches),
            f"{counts.labelled:,}",
            Text(printable(actions)),
        )
    Console().print(table)
