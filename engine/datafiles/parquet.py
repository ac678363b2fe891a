"""Parquet files. Cells keep their types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile

from engine.datafiles.table import RawRow, TableFile
from engine.datafiles.text import refuse_binary
from engine.errors import SettingError

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20  # without a buffer, a whole row group is read at once


class _Cells(Sequence[Any]):
    """One row. A cell is converted only when it is used, because others may be images or embeddings."""

    def __init__(self, path: Path, columns: list[Any], row: int) -> None:
        self._path, self._columns, self._row = path, columns, row

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, at: Any) -> Any:
        with _as_setting_error(self._path):
            return self._columns[at][self._row].as_py()


def read_parquet(path: Path) -> TableFile:
    """Read the column names now, and the rows in small batches as they are asked for."""
    with path.open("rb") as raw:
        if not (start := raw.read(8)).startswith(b"PAR1"):
            refuse_binary(path, start)
    with _as_setting_error(path), ParquetFile(path) as file:
        return TableFile(str(path), [name.strip() for name in file.schema_arrow.names], _raw_rows(path))


def _raw_rows(path: Path) -> Iterator[RawRow[_Cells]]:
    number = 0
    with _as_setting_error(path), ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            columns = batch.columns
            for row in range(batch.num_rows):
                number += 1
                yield RawRow(number, _Cells(path, columns, row))


@contextmanager
def _as_setting_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArrowException, ValueError, OverflowError) as error:
        raise SettingError(f"{path}: {error}") from None
