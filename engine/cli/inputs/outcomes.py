"""A file of outcomes for `label`: a table or JSON Lines, with `id`, `label` and optionally `question`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.cli.inputs.casefile import tell
from engine.datafiles.jsonlines import read_objects
from engine.datafiles.rows import read_table
from engine.datafiles.table import HeaderHints, RawRow, cell_text, column_key, is_table
from engine.datafiles.text import BadRow
from engine.errors import SettingError
from engine.receipts.labels import Outcome

_ADVICE = "It needs a header with the columns 'id' and 'label'; --id-column names another column of ids"


def read_outcomes(path: Path, id_column: str | None, encoding: str | None) -> Iterator[Outcome]:
    """Yield each row's outcome. A row with an empty label is skipped: its outcome is not known yet."""
    id_key = id_column or "id"
    for raw in _table(path, id_column, encoding) if is_table(path) else read_objects(path, encoding):
        if raw.fault or "label" not in raw.cells:
            raise BadRow(path, raw.line, raw.fault or f"a line should have an {id_key!r} and a 'label'")
        receipt, label, question = map(raw.cells.get, (id_key, "label", "question"))
        if label in (None, ""):
            continue
        if not isinstance(receipt, str) or not isinstance(question, str | None):
            reason = f"{id_key!r} should be the id of a receipt, and 'question' that of a question"
            raise BadRow(path, raw.line, reason)
        yield Outcome(receipt, label, question, f"{path}, line {raw.line}: ")


def _table(path: Path, id_column: str | None, encoding: str | None) -> Iterator[RawRow[dict[str, Any]]]:
    roles = {"id": id_column or "id", "label": "label", "question": "question"}
    known = set(map(column_key, roles.values()))
    named = [id_column, "label"] if id_column else []
    hints = HeaderHints(named, lambda cell: int(column_key(cell) in known), _ADVICE)
    table = read_table(path, encoding, hints)
    keys = list(map(column_key, table.header))
    if repeated := [name for name in roles.values() if keys.count(column_key(name)) > 1]:
        raise SettingError(f"{table.where}: two columns are named {repeated[0]!r}")
    found = {role: keys.index(key) for role, name in roles.items() if (key := column_key(name)) in keys}
    if not {"id", "label"} <= found.keys():
        raise SettingError(f"{table.where}: a column is missing. {_ADVICE}")
    tell(f"{table.where}: {'; '.join(f'{role} from {table.header[at]!r}' for role, at in found.items())}.")
    for raw in table.rows:
        cells = {roles[role]: cell_text(raw.cells[at]) for role, at in found.items()}
        yield RawRow(raw.line, cells, raw.fault)
