"""forkscore label: attach outcomes to receipts, and count what each gate did."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from engine.cli.inputs import casefile
from engine.errors import SettingError


def label(
    receipts: Annotated[
        Path, Argument(metavar="RECEIPTS", help="A file of receipts. Labels are added to it.")
    ],
    receipt: Annotated[str | None, Argument(metavar="ID", help="The receipt to label.")] = None,
    outcome: Annotated[
        str | None,
        Argument(metavar="LABEL", help="The right answer: yes or no, an option, or a level from 0."),
    ] = None,
    question: Annotated[
        str | None, Option(metavar="NAME", help="The question to label, if a receipt has several.")
    ] = None,
    source: Annotated[
        Path | None,
        Option(
            "--from", metavar="FILE", help="A table or JSON Lines with id, label and optionally question."
        ),
    ] = None,
    id_column: casefile.IdColumn = None,
    encoding: casefile.Encoding = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Attach outcomes to receipts, and show how often each gate acted or abstained."""
    from engine.cli.inputs.outcomes import read_outcomes
    from engine.receipts.labels import Outcome, add_labels, tally

    if source is not None and receipt is not None:
        raise SettingError("give either ID and LABEL, or --from, not both")
    if source is None and (id_column or encoding):
        raise SettingError("--id-column and --encoding say how to read a file, so give it as --from")
    if source is not None:
        rows = read_outcomes(source, id_column, encoding)
        outcomes = [row._replace(question=row.question or question) for row in rows]
        if not outcomes:
            raise SettingError(f"{source} holds no labels")
    elif receipt is not None and outcome is not None:
        outcomes = [Outcome(receipt, outcome, question)]
    elif receipt is not None or question is not None:
        raise SettingError("to label a receipt, give both its ID and the LABEL")
    else:
        outcomes = []
    if outcomes:
        print(f"Labels added or changed: {add_labels(receipts, outcomes):,}", file=sys.stderr)
    tallies = tally(receipts)
    if as_json:
        print(json.dumps([{"gate": gate, **vars(counts)} for gate, counts in tallies.items()]))
    else:
        from engine.cli.render.label import print_tallies

        print_tallies(tallies)
