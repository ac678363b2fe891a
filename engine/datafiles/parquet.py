"""Parquet files. Cells keep their types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile

from engine.datafiles.table import Record, Table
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
        with _naming(self._path):
            return self._columns[at][self._row].as_py()


def read_parquet(path: Path) -> Table:
    with path.open("rb") as raw:
        if not (start := raw.read(8)).startswith(b"PAR1"):
            refuse_binary(path, start)
    with _naming(path), ParquetFile(path) as file:
        return Table(str(path), [name.strip() for name in file.schema_arrow.names], _records(path))


def _records(path: Path) -> Iterator[Record[_Cells]]:
    number = 0
    with _naming(path), ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            columns = batch.columns
            for row in range(batch.num_rows):
                number += 1
                yield Record(number, _Cells(path, columns, row))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArrowException, ValueError, OverflowError) as error:
        raise SettingError(f"{path}: {error}") from None
